"""Importing this package adds the `singa` device to PyTorch. Its functions are in `torch.singa`."""

from torch_singa import _launcher

_launcher.launch_if_asked()

from torch_singa import _registration, onnx  # noqa: E402

__all__ = ["onnx"]
__version__ = "0.1.0"

_registration.register()
