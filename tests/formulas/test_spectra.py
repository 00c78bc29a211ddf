"""Spectra in whole models: Whisper's front end, silence, half precision, and long transforms in ONNX."""

import pytest
import torch
from safetensors.torch import save_file

from modelkiln.digests import digest_of
from modelkiln_service.backends.job import Checkpoint
from tests.backends.support import LOADERS, build, eager
from tests.formulas import oracle
from tests.support import analysed, built, planned

LOG_MEL = """
modelkiln: 1
name: log_mel
params: {n_fft: 400, hop_length: 160, n_mels: 80}
inputs:
  audio: {shape: [B, T], dtype: float32}
nodes:
  - {id: filters, type: Buffer, params: {shape: [$n_mels, $(n_fft // 2 + 1)], dtype: float32}}
  - id: spectrum
    expr: stft(audio, n_fft, hop_length, window=hann_window(n_fft, dtype=float32))
  - id: power
    expr: magnitude(spectrum[:, :, :-1], 2)
  - id: levels
    expr: log10(clamp(filters @ power, min=1e-10))
  - id: features
    expr: to((maximum(levels, amax(levels, [1, 2], keepdim=True) - 8) + 4) / 4, model_dtype)
"""


def spec_of(*formulas, shape=("B", "T")):
    nodes = [{"id": f"f{index}", "expr": text} for index, text in enumerate(formulas)]
    outputs = {f"of_{node['id']}": node["id"] for node in nodes}
    return {"modelkiln": 1, "inputs": {"x": {"shape": shape}}, "nodes": nodes, "outputs": outputs}


@pytest.mark.integration
@pytest.mark.parametrize("format_name", ["python", "torchscript", "pt2", "onnx"])
def test_log_mel_features_are_whispers(tmp_path, format_name):
    from transformers import WhisperFeatureExtractor

    extractor, plan = WhisperFeatureExtractor(), planned(LOG_MEL)
    save_file({"filters": torch.tensor(extractor.mel_filters).T.float().contiguous()}, path := tmp_path / "filters")
    checkpoint = Checkpoint(digest_of(path.read_bytes()), path)
    file = model = eager(plan, tmp_path, checkpoint=checkpoint)
    if format_name != "python":
        path, warnings = build(plan, format_name, tmp_path, checkpoint=checkpoint)
        assert not warnings
        file = LOADERS[format_name](path)
    for batch, samples in ((1, 201), (3, 4001), (1, 480_000)):
        # A tone in noise, and then silence.
        audio = torch.sin(torch.arange(samples) * 0.2) + 0.1 * torch.randn(batch, samples)
        audio[:, samples // 2 :] = 0
        expected = extractor(list(audio.numpy()), sampling_rate=16000, max_length=samples, return_tensors="pt")
        torch.testing.assert_close(file(audio), expected.input_features, atol=1e-4, rtol=0)
        if format_name != "onnx":
            spectrum = torch.stft(audio.requires_grad_(), 400, 160, window=torch.hann_window(400), return_complex=True)
            levels = (model.filters @ spectrum[..., :-1].abs() ** 2).clamp_min(1e-10).log10()
            features = torch.maximum(levels, levels.amax([1, 2], keepdim=True) - 8) / 4
            ours, theirs = (torch.autograd.grad(each.sum(), audio)[0] for each in (file(audio), features))
            torch.testing.assert_close(ours, theirs, atol=1e-3 * theirs.abs().max().item(), rtol=0)


@pytest.mark.parametrize("power", [0.3, 1, 2, 3])
def test_silence_has_a_gradient_of_zero(power):
    model = built(spec_of(f"magnitude(stft(x, 8), {power})"))
    x = torch.randn(3, 20) * torch.tensor([[0], [1e-30], [1]])
    (gradient,) = torch.autograd.grad((result := model(x.requires_grad_())).sum(), x)
    assert gradient.isfinite().all()
    assert not result[0].any() and not gradient[0].any() and gradient[2].all()


TRANSFORMS = ["rfft(x)", "irfft(rfft(x), size(x, 1))", "magnitude(stft(x, 50, window=hann_window(50)))"]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_is_computed_in_float32(dtype):
    x = torch.randn(2, 301).to(getattr(torch, dtype))
    exact = built(spec_of(*TRANSFORMS))(x.float())
    for model in (built(spec_of(*TRANSFORMS), dtype=dtype), built(spec_of(*TRANSFORMS))):
        for result, expected in zip(model(x), exact, strict=True):
            error = torch.finfo(x.dtype).eps * expected.abs().max().item()
            torch.testing.assert_close(result, expected.to(x.dtype), atol=error, rtol=0)


def test_autocast_and_the_meta_device_change_nothing():
    model, x = built(spec_of(*TRANSFORMS)), torch.randn(2, 301)
    with torch.autocast("cpu"):
        results = model(x)
    torch.testing.assert_close(results, model(x), atol=0, rtol=0)
    assert [each.shape for each in model(x.to("meta"))] == [each.shape for each in results]


@pytest.mark.integration
def test_onnx_is_exact_at_lengths_that_are_no_power_of_two(tmp_path):
    formulas = ["rfft(x)", "irfft(stack([x, -x], -1))", *(f"rfft(x, {n})" for n in (400, 4000, 4096))]
    file, x = LOADERS["onnx"](build(planned(spec_of(*formulas)), "onnx", tmp_path).path), torch.randn(2, 16001)
    for text, result in zip(formulas, file(x), strict=True):
        expected = oracle.evaluate(text, {"x": x.double()})
        torch.testing.assert_close(result.double(), expected, atol=2e-6 * expected.abs().max().item(), rtol=0)


@pytest.mark.parametrize(
    ("text", "constraints"),
    [("stft(x, 400)", ["T >= 201"]), ("stft(x, 400, center=False)", ["T >= 400"]), ("irfft(rfft(x))", ["T >= 2"])],
)
def test_the_shortest_signal_is_a_constraint(text, constraints):
    assert planned(spec_of(text)).constraints.describe() == constraints


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("abs(stft(x, 8, return_complex=True))", "has return_complex, and formulas have no complex dtype"),
        ("magnitude(x)", "wants a spectrum, with a last axis of 2, and has float32[B, 64]"),
        ("stft(x, 3)", "wants hop_length, which is by default n_fft // 4, to be at least 1, and it is 0"),
        ("stft(x, 8, 2, 9)", "wants n_fft, which must hold the window, to be at least 9, and it is 8"),
        ("stft(x, 8, window=hann_window(6))", "wants a window, of win_length or else n_fft, of shape [8], and has [6]"),
        ("stft(x, 128)", "wants the number of samples to be at least 65, and it is 64"),
    ],
)
def test_mistakes_are_explained(text, message):
    (error,) = analysed(spec_of(text, shape=("B", 64))).diagnostics
    assert error.message.startswith(f"node f0 (formula) {message}, in `")
