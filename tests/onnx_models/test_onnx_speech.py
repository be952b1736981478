"""Published text-to-speech models, against ONNX Runtime."""

import onnx
import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from support import assert_same

from torch_singa.onnx import load

KOKORO_INPUTS = {
    "input_ids": torch.tensor([[0, 50, 83, 54, 156, 57, 135, 0]]),
    "style": torch.randn(1, 256, generator=torch.Generator().manual_seed(0)) / 10,
    "speed": torch.ones(1),
}
SPECTRUM = "/decoder/decoder/generator/STFT_output_0"


def by_runtime(path, inputs):
    arrays = onnxruntime.InferenceSession(path).run(None, {name: x.numpy() for name, x in inputs.items()})
    return list(map(torch.from_numpy, arrays))


@torch.no_grad()
def by_singa(path, inputs, outputs):
    model = load(path).to("singa")
    return [y.cpu() for y in model(**{name: x.to("singa") for name, x in inputs.items()}, outputs=outputs)]


def error(actual, expected):
    assert actual.shape == expected.shape
    return (actual - expected).norm() / expected.norm()


def test_a_piper_voice():
    path = hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    without_noise = torch.tensor([0.0, 1, 0])
    inputs = {"input": torch.randint(3, 120, (1, 21)), "input_lengths": torch.tensor([21]), "scales": without_noise}
    assert_same(by_singa(path, inputs, ["output"]), by_runtime(path, inputs), atol=1e-3)


def test_kokoro_on_each_side_of_its_phases(tmp_path):
    """It takes the phases of bins that hold only rounding errors, so even the runtime's own optimization levels give
    different waveforms. The graph is therefore compared up to that spectrum, and again from the runtime's spectrum on.
    """
    path = hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")
    model = onnx.load(path)
    model.graph.output.append(onnx.helper.make_tensor_value_info(SPECTRUM, onnx.TensorProto.FLOAT, None))
    waveform, spectrum = by_runtime(model.SerializeToString(), KOKORO_INPUTS)
    own_waveform, own_spectrum = by_singa(path, KOKORO_INPUTS, ["waveform", SPECTRUM])
    assert error(own_spectrum, spectrum) < 5e-3
    assert own_waveform.shape == waveform.shape and own_waveform.isfinite().all()

    model.graph.node.remove(next(node for node in model.graph.node if SPECTRUM in node.output))
    model.graph.input.append(model.graph.output.pop())
    onnx.save(model, path := tmp_path / "from_spectrum.onnx")
    assert error(*by_singa(path, KOKORO_INPUTS | {SPECTRUM: spectrum}, ["waveform"]), waveform) < 1e-4
