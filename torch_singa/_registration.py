"""Makes singa the process's PrivateUse1 device."""

import torch


def register() -> None:
    taken = torch._C._get_privateuse1_backend_name()
    if taken not in ("privateuseone", "singa"):
        raise ImportError(
            f"PyTorch has room for one outside device, and `{taken}` has taken it; singa cannot be added."
        )

    # Not before the check: loading the extension already registers its kernels.
    from torch_singa import _device, _optimizers, _settings
    from torch_singa._extension import native

    _settings.apply(_settings.from_environment())
    native.register_device(native.instruction_sets().index(_settings.instruction_set()))
    torch.utils.rename_privateuse1_backend("singa")
    torch._register_device_module("singa", _device)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    _optimizers.install_hooks()
    if torch.distributed.is_available():
        import torch_singa_distributed  # noqa: F401

        torch.distributed.Backend.default_device_backend_map["singa"] = "singa"
