"""Calls as a user writes them, through the tracer and the reader, against the module itself at other sizes."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import fft, nn

import modelkiln
from modelkiln_service.spec.writing import write_spec
from tests.capture.architectures import Architecture
from tests.capture.round_trip import CAPTURED, analysed_with_report, round_trip
from tests.support import module_of

pytestmark = pytest.mark.integration


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.linspace(-1, 2, 8))

    def forward(self, x):
        return self.function(x * self.weight)


def trip(function):
    inputs, others = {"x": {"shape": ["B", "T", 8], "dtype": "float32"}}, [{"B": 1, "T": 9}]
    return round_trip(Architecture(Calling(function), inputs, {"B": 2, "T": 6}, others))


def rotations(x):
    z = torch.view_as_complex(x.float().reshape(*x.shape[:-1], 4, 2))
    turn = torch.polar(x[0, :, :4].float().abs(), x[0, :, 4:].float())
    w = torch.complex(x[..., :4].float(), x[..., 4:].float())
    results = [
        z * turn.unsqueeze(-3).expand(x.size(0), -1, -1),
        (2 * z.conj() - w / 3 + x[..., :4].float() * -w).transpose(-1, 1).permute(2, 0, -2).contiguous(),
        torch.cat([z, w.detach()], -1)[..., 1::2].flatten(-2),
        torch.stack([z, w], dim=-1).sum(-2, keepdim=True).view(x.size(0), -1)[:, None] / x[:, :1, :1].float().exp(),
    ]
    return [*(torch.view_as_real(each) for each in results), z.real * w.imag, z.mean([0, -1]).abs()]


def transforms(x):
    x = x.float()
    plane = fft.rfft2(x, norm="ortho")
    return [
        fft.irfft(fft.rfft(x, n=2 * x.size(1), dim=1) * x[:, :1], dim=1),
        fft.irfft2(plane * plane, s=x.shape[-2:], norm="ortho"),
        fft.fftn(x, dim=(1, 2)).real,
        fft.ifft(fft.fft2(x), 5, 0).imag,
        fft.irfftn(fft.rfftn(x, s=(4, 5)), dim=(2, 1), s=(3, 4)),
        torch.stft(x.flatten(1), 8, 2, window=torch.hann_window(8), return_complex=True).abs(),
    ]


def writes(x):
    y = x.new_zeros(x.shape)
    y[:, 1:] = x[:, :-1]
    y[..., ::2] += x[..., 1::2]
    y[x > 1] = torch.finfo(x.dtype).eps
    y[x[..., 0] < 0] = x[0, 0]
    y[torch.arange(x.size(0)), x[..., 0].argmax(1)] = -1
    y.index_fill_(2, torch.tensor([0, 3]), 2).masked_scatter_(x < -1, x.flip(1))
    return y, x * torch.tensor([x.size(0), x.size(1)]).sum()


def windows(x):
    image = x[:, None]
    columns = F.unfold(image, 3, padding=1)
    return [
        F.fold(columns * 2, image.shape[-2:], 3, padding=1),
        F.instance_norm(x),
        torch.arange(0.5, x.size(1), dtype=x.dtype),
        F.max_pool1d(x.mT, x.size(1)),
        F.avg_pool2d(image, image.shape[2:]),
        torch.broadcast_tensors(x[:, :1], x[0, :, :1])[0] * (x.argmax(-1, True) << 2),
        F.cross_entropy(x.flatten(0, 1), x.argmin(-1).flatten(), label_smoothing=0.1),
        torch.baddbmm(x.new_empty(1, 1, 1), x, x.mT, beta=0, alpha=0.5),
        *torch.tensor_split(x, [1, 5], dim=-1),
        x.cummax(1).values + torch.bucketize(x, torch.tensor([-1.0, 0.0, 1.0])),
    ]


@pytest.mark.parametrize("function", [rotations, transforms, writes, windows])
def test_calls_are_captured(function):
    found = trip(function)
    assert (found.outcome, found.details) == (CAPTURED, [])


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: fft.rfft(x), "gives a complex tensor as its output"),
        (lambda x: fft.rfft(x).exp().real, "no formula on complex numbers"),
        (lambda x: (fft.rfft(x) + 1).real, "no formula on complex numbers"),
        (lambda x: (1 / fft.rfft(x)).real, "no formula on complex numbers"),
    ],
)
def test_other_uses_of_complex_numbers_are_refused(function, words):
    found = trip(function)
    assert found.outcome == "refused by the server"
    assert words in found.details[0]


def test_the_rows_of_experts_follow_the_models_dtype():
    """transformers calls another kernel, from another line, in bfloat16."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    model = transformers.MixtralModel(transformers.MixtralConfig(vocab_size=20, num_hidden_layers=1, **sizes))
    analysed, _ = analysed_with_report(modelkiln.capture(model, {"input_ids": {"shape": ["B", "T"], "dtype": "int64"}}))
    products = [
        line for line in write_spec(analysed.spec, "yaml").content.decode().splitlines() if "grouped_mm(" in line
    ]
    assert products
    assert not any("float32" in line for line in products)


class Rotary(nn.Module):
    def __init__(self, is_buffer):
        super().__init__()
        self.project = nn.Linear(8, 8)
        angles = torch.outer(torch.arange(64.0), 0.1 ** torch.arange(4.0))
        turns = torch.polar(torch.ones_like(angles), angles)
        self.turns = nn.Buffer(turns, persistent=False) if is_buffer else turns

    def forward(self, x):
        pairs = torch.view_as_complex(self.project(x).float().unflatten(-1, (4, 2)))
        return torch.view_as_real(pairs * self.turns[: x.size(1)].view(1, -1, 4)).flatten(2).type_as(x)


@pytest.mark.parametrize("is_buffer", [False, True])
@pytest.mark.parametrize("from_builder", [False, True])
def test_a_complex_table_that_is_not_saved_is_held_as_its_parts(is_buffer, from_builder):
    original, x = Rotary(is_buffer), torch.randn(3, 11, 8)
    source = (lambda: Rotary(is_buffer)) if from_builder else original
    analysed, report = analysed_with_report(modelkiln.capture(source, {"x": {"shape": ["B", "T", 8]}}))
    assert list(report.constraints) == ["T <= 64"]
    compiled = module_of(analysed.plan)
    compiled.load_state_dict(original.state_dict())
    torch.testing.assert_close(compiled(x), original(x))
