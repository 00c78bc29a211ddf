"""Idioms that a trace sees through: sizes kept in tensors, checks of data, vmap, and a backward of its own."""

import math

import pytest
import torch
from torch import nn

import modelkiln
from tests.capture.support import assert_same, captured

INPUTS = {"x": {"shape": ["B", "H", "W"]}}


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def levels(x):
    shapes = torch.as_tensor([x.shape[1:], [1, x.shape[2]]])
    joined = torch.cat([x.flatten(1), x[:, 0]], 1)
    torch._check_tensor_all((shapes[:, 0] * shapes[:, 1]).sum() == joined.shape[1])
    starts = torch.cat([shapes.new_zeros((1,)), shapes.prod(1).cumsum(0)[:-1]])
    parts = [joined[:, start : start + h * w].view(-1, h, w) for start, (h, w) in zip(starts, shapes, strict=True)]
    return parts[0] * parts[1]


def first_column(x):
    y = x.clone()
    y[:, 0, 0] = x.mean((1, 2), keepdim=True).squeeze()
    return y


@pytest.mark.parametrize(
    "function",
    [
        levels,
        lambda x: x.reshape(-1, torch.tensor(x.shape[1:]).prod().item()),
        lambda x: x[:, : int(torch.tensor(x.shape[1:]).min())],
        lambda x: x.reshape(-1, *torch.tensor(x.shape[1:]).flip(0).tolist()),
        lambda x: x[:, : torch.div(x.shape[1], 2, rounding_mode="trunc") + 1],
        lambda x: x[:, : math.ceil((x.shape[1] - 1) / 2 + 1)],
        lambda x: x[..., None].expand(-1, -1, -1, 3).cumsum(-1)[..., torch.arange(3) != 1],
        lambda x: x[..., None] * (torch.arange(3) != 1).nonzero()[:, 0],
        first_column,
        lambda x: torch.cat([x, x[..., :0].reshape(x.shape[0], x.shape[1], 0)], -1),
        lambda x: x + torch.arange(torch.tensor(x.shape[2])),
    ],
)
def test_sizes_that_are_read_back_from_a_tensor_stay_free(function):
    model = Calls(function)
    assert_same(model, captured(model, INPUTS).text, {"x": torch.randn(1, 5, 3)}, {"x": torch.randn(3, 2, 7)})


def test_a_check_of_sizes_in_a_tensor_is_a_constraint():
    def checked(x):
        torch._check_tensor_all(torch.tensor(x.shape[1:]) % 4 == 0)
        return x + 1

    assert captured(Calls(checked), INPUTS).spec.require == ("H % 4 == 0", "W % 4 == 0")


def swish(change):
    class Swish(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x * x.sigmoid()

        @staticmethod
        def backward(context, gradient):
            (x,) = context.saved_tensors
            return change(gradient * x.sigmoid() * (1 + x * (1 - x.sigmoid())))

    return Calls(lambda x: Swish.apply(x))


def test_a_backward_that_is_the_derivative_is_left_to_autograd():
    model = swish(lambda gradient: gradient)
    assert_same(model, captured(model, INPUTS).text, {"x": torch.randn(1, 5, 3)})


@pytest.mark.parametrize("change", [torch.neg, lambda gradient: gradient.clamp(-100, 100)])
def test_any_other_backward_is_refused(change):
    with pytest.raises(modelkiln.CaptureError, match="has a backward of its own"):
        modelkiln.capture(swish(change), INPUTS)


def test_an_assertion_on_a_number_from_data_is_a_check():
    def checked(x):
        assert x.abs().max().item() < 1e6
        return x + 1

    assert_same(Calls(checked), captured(Calls(checked), INPUTS).text, {"x": torch.randn(1, 5, 3)})


def test_a_module_whose_path_for_export_is_broken_is_traced_on_its_ordinary_one():
    model = Calls(lambda x: x * (None if torch.compiler.is_compiling() else 2))
    assert_same(model, captured(model, INPUTS).text, {"x": torch.randn(1, 5, 3)})


def test_a_remainder_that_is_not_zero_is_one_short_condition():
    model = Calls(lambda x: x + 1 if x.shape[1] % 512 > 0 else x)
    assert captured(model, INPUTS).spec.require == ("1 <= H % 512 <= 511",)


def test_vmap_of_a_function_of_indices_is_broadcast():
    def windowed(x):
        def element(batch, row, column):
            return (row - column).abs().lt(2) | (batch == 1)

        for dims in ((None, None, 0), (None, 0, None), (0, None, None)):
            element = torch.vmap(element, in_dims=dims)
        return x * element(*map(torch.arange, x.shape))

    model = Calls(windowed)
    assert_same(model, captured(model, INPUTS).text, {"x": torch.randn(1, 5, 3)}, {"x": torch.randn(3, 2, 7)})


@pytest.mark.parametrize("function", [torch.sum, lambda each: each * torch.ones(2)])
def test_any_other_vmap_is_refused(function):
    with pytest.raises(modelkiln.CaptureError, match="uses vmap on a function that is not of scalars"):
        modelkiln.capture(Calls(lambda x: torch.vmap(function)(x[:, 0, 0])), INPUTS)


def test_a_guard_against_overflow_is_left_out_with_a_warning():
    model = Calls(lambda x: x + 1 if torch.isfinite(x).all() and not x.isnan().any() else x.nan_to_num())
    assert "looks for infinities or NaN" in modelkiln.capture(model, INPUTS).content
    assert_same(model, captured(model, INPUTS).text, {"x": torch.randn(1, 5, 3)})
