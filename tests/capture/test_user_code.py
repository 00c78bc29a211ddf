"""Ways of writing a forward that a trace could miss. Each is captured rightly, warned of or refused."""

from collections import deque
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import modelkiln
from tests.capture.support import Net, captured, round_trip
from tests.support import read

pytestmark = pytest.mark.integration

INPUTS = {"x": {"shape": ["B", "T", 4]}}


def net(run, **parts):
    return Net(run, linear=nn.Linear(4, 4), **parts)


def caveats(model):
    _, diagnostics = read(modelkiln.capture(lambda: model, INPUTS).content)
    return " ".join(each.message for each in diagnostics)


def assert_refused(model, message):
    with pytest.raises(modelkiln.CaptureError, match=message):
        modelkiln.capture(model, INPUTS)


@pytest.mark.parametrize(
    "is_special",
    [lambda x: x.shape[:2] == (1, 5), lambda x: all(a == b for a, b in zip(x.shape, (1, 5, 4), strict=True))],
)
def test_sizes_that_one_instruction_compares_in_turn_stay_a_constraint(is_special):
    assert captured(net(lambda _, x: x * 2 if is_special(x) else x * 3), INPUTS).spec.require


def resized(_, x):
    small = F.interpolate(F.avg_pool1d(x.mT, 2), scale_factor=2.0)
    return x.mT + (small if small.shape == x.mT.shape else F.interpolate(small, x.shape[1]))


def test_a_resize_for_unlike_shapes_needs_no_constraint():
    round_trip(net(resized))


def binarised(self, x):
    y = self.linear(x)
    y.data = y.data.sign()
    return y


def test_a_gradient_that_goes_past_new_data_is_refused():
    assert_refused(net(binarised), r"sets a tensor's \.data")


def view_read_under_no_grad(self, x):
    y = self.linear(x)
    first = y[..., 0]
    y += 1
    with torch.no_grad():
        scale = first.max()
    return first * scale


def view_made_under_no_grad(self, x):
    with torch.no_grad():
        target = self.linear(x)
        first, second = target[..., :1], target[..., 1:2]
        target *= 2
    second += 1
    return x * first + x * target


def given_back_under_no_grad(self, x):
    y = self.linear(x)
    with torch.no_grad():
        same, copied = y.contiguous(), y.mT.contiguous()
    return same * copied.mT


@pytest.mark.parametrize("run", [view_read_under_no_grad, view_made_under_no_grad, given_back_under_no_grad])
def test_gradients_stop_where_torch_stops_them(run):
    round_trip(net(run), sizes=[{"B": 3, "T": 2}])


@pytest.mark.parametrize(
    "freeze", [lambda weight: weight.requires_grad_(False), lambda weight: setattr(weight, "requires_grad", False)]
)
def test_freezing_in_forward_is_refused_and_leaves_the_module_as_it_was(freeze):
    model = net(lambda self, x: (freeze(self.linear.weight), self.linear(x))[1])
    assert_refused(model, "freezes or unfreezes a parameter")
    assert model.linear.weight.requires_grad
    freeze(model.linear.weight)
    round_trip(model)


def streaming(self, x):
    self.state = x if self.state is None else torch.cat([self.state, x], 1)
    return self.state.mean(1)


def queued(self, x):
    self.state.append(x.detach().mean())
    return x - sum(self.state)


def decaying(self, x):
    self.state = self.state * 0.9
    return x * self.state


@pytest.mark.parametrize(
    ("run", "first"), [(streaming, None), (queued, []), (queued, deque(maxlen=3)), (decaying, torch.ones(4))]
)
def test_state_for_the_next_call_is_warned_of(run, first):
    model = net(run, state=first)
    assert "changes its attribute state" in caveats(model)
    assert model.state is first
    assert run is not queued or not first


def inspected(self, x):
    self.state = self.linear(x)
    self.table = torch.arange(4) * self.linear.bias if self.table is None else self.table
    self.scale = self.scale.to(x.device, x.dtype)
    return self.state * self.table * self.scale


def test_a_cache_or_a_tensor_that_is_only_kept_is_not_state():
    assert "changes its attribute" not in caveats(net(inspected, state=None, table=None, scale=torch.ones(4)))


@pytest.mark.parametrize(
    ("run", "differs"),
    [
        (lambda _, x: x if x.dtype == torch.float32 else x.clamp(-100, 100), True),
        (lambda _, x: x + (1e-5 if x.dtype == torch.float32 else 1e-3), True),
        (lambda _, x: x + torch.finfo(x.dtype).eps, False),
        (lambda _, x: x.exp() if x.dtype == torch.float32 else x.float().exp().to(x.dtype), False),
    ],
)
def test_a_branch_on_the_dtype_is_warned_of(run, differs):
    assert ("computes otherwise in bfloat16" in caveats(net(run))) == differs


@pytest.mark.parametrize(
    "run",
    [
        lambda _, x: x * x.nbytes,
        lambda _, x: x + x.new(x.size(0), 1, 4).fill_(2) + x.new(x.shape).zero_() + x.new([1, 2, 3, 4]),
    ],
)
def test_other_ways_to_a_size_keep_it_free(run):
    round_trip(net(run))


def test_a_comparison_of_sizes_by_torch_is_a_constraint():
    assert captured(net(lambda _, x: x * 2 if x.is_same_size(x[:, :20]) else x * 3), INPUTS).spec.require


@pytest.mark.parametrize(
    "run", [lambda _, x: torch.FloatTensor(x.size(0), 1, 4).zero_() + x, lambda _, x: x * torch.Tensor([x.size(1)])]
)
def test_an_old_constructor_is_refused_with_the_way_out(run):
    assert_refused(net(run), "use torch.empty or torch.tensor")


def renormalised(self, x):
    before = self.norm.running_mean * 2
    return self.norm(x.mT).mT + before


def test_statistics_that_are_read_before_their_update_are_refused():
    assert_refused(net(renormalised, norm=nn.BatchNorm1d(4)), "reads norm.running_mean before a batch norm updates it")
    round_trip(net(lambda self, x: self.norm(x.mT).mT + self.norm.running_mean * 2, norm=nn.BatchNorm1d(4)))


def changed_through_views(self, x):
    y = self.linear(x)
    y[..., :2] *= 2
    y[..., [0, 3]] += 1
    y.permute(2, 0, -2)[1] = 5
    torch.permute(y, (1, 2, 0))[:, 2:].neg_()
    return y


def test_changes_through_a_slice_or_a_permutation():
    assert round_trip(net(changed_through_views)).text.count("assign(") == 4


def test_a_layer_whose_forward_is_replaced_by_a_partial_is_not_the_catalogs():
    model = net(lambda self, x: self.linear(x))
    model.linear.forward = partial(lambda layer, x: 2 * F.linear(x, layer.weight, layer.bias), model.linear)
    round_trip(model)


def hooked():
    model = net(lambda self, x: self.linear(x))
    model.linear.weight.register_hook(torch.tril)
    return model


def test_a_hook_on_a_weights_gradient_is_refused_unless_only_weights_are_captured():
    assert_refused(hooked(), "has a backward hook")
    assert_refused(hooked, "registers a hook")
    assert "linear.weight" in modelkiln.capture(hooked).content


def test_results_whose_names_would_be_one_are_all_kept():
    found = captured(net(lambda _, x: {"loss": {"aux": x + 1}, "loss_aux": x + 2}), INPUTS)
    assert "outputs: {loss_aux:" in found.text
    assert "loss_aux_2:" in found.text


def forgiving(_, x):
    try:
        return x.view(len(x), -1, 20).sum(-1)
    except RuntimeError:
        return x.sum(-1)


def test_an_error_that_forward_catches_ties_the_sizes():
    assert "ties the spec to T == 12" in caveats(net(forgiving))


class ByType(nn.Module):
    def forward(self, x):
        return x if type(x) is not torch.Tensor else x[:, : int(x.shape[1] / 2) + 1] * scale_of(x)


def scale_of(x):
    return 2 if type(x.shape[1]) is int and type(x.dim()) is int else 1


def test_type_gives_what_it_gives_in_a_real_run():
    round_trip(ByType())
    assert "type" not in globals()


class Merging(nn.Linear):
    is_merged = False

    def train(self, mode=True):
        if mode == self.is_merged:
            self.weight.data += -1 if mode else 1
            self.is_merged = not mode
        return super().train(mode)


def test_an_eval_that_changes_weights_is_refused_and_changes_none():
    model = nn.Sequential(Merging(4, 4))
    before = model[0].weight.detach().clone()
    assert_refused(model, r"changes 0\.weight in place")
    assert torch.equal(model[0].weight, before)


TABLES = {}


class Caching(nn.Module):
    def __init__(self):
        super().__init__()
        self.helper = SimpleNamespace(table=None)

    def forward(self, x):
        if x.device not in TABLES:
            TABLES[x.device] = torch.arange(4.0)
        if self.helper.table is None:
            self.helper.table = torch.arange(4.0).cos()
        return x * TABLES[x.device] + self.helper.table


def test_a_cache_outside_the_module_is_left_with_no_fake_tensor():
    model = Caching()
    modelkiln.capture(model, INPUTS)
    assert (TABLES, model.helper.table) == ({}, None)
    round_trip(model)


def test_a_log_probability_runs_at_batch_1():
    round_trip(net(lambda self, x: torch.distributions.Normal(self.linear(x), x.exp()).log_prob(x)))


def test_a_seed_in_forward_is_warned_of_and_not_set():
    state = torch.get_rng_state()
    model = Net(lambda _, x: (torch.manual_seed(3), x + torch.randn(4))[1])
    assert "seeds torch's generator" in caveats(model)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "run",
    [
        lambda _, x: x[:, x.shape[1] - 8 :] * 2 if x.shape[1] > 8 else x * 2,
        lambda _, x: x.roll(4, 1) * 2 if x.shape[1] > 4 else x * 2,
        lambda _, x: x.roll(7, 1) * 2 if x.shape[1] >= 8 else x * 2,
    ],
)
def test_a_side_that_is_harmless_only_at_the_edge_and_at_1_keeps_its_constraint(run):
    assert captured(net(run), INPUTS).spec.require
