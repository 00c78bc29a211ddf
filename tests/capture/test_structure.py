"""What a capture keeps of a module's structure and state, judged against the module itself."""

import copy
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import pytest
import torch
from torch import distributed, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import modelkiln
from modelkiln import torch_compat
from tests.capture.support import Net, assert_same, captured, round_trip
from tests.support import planned, read

pytestmark = pytest.mark.integration

INPUTS = {"x": {"shape": ["B", "T", 4]}}


def linear():
    return nn.Linear(4, 4)


def weight(*shape, trainable=True):
    return nn.Parameter(torch.randn(shape), trainable)


def in_turn(self, x):
    for child in self._modules.values():
        for each in child if isinstance(child, nn.ModuleList) else [child]:
            x = each(x).tanh()
    return x


def block():
    return Net(lambda self, x: x + self.fc(x) * self.gain, fc=linear(), gain=weight(4))


def tied(model, key, other):
    owner, _, name = key.rpartition(".")
    setattr(model.get_submodule(owner), name, model.get_parameter(other))
    return model


def frozen(model, *keys):
    for key in keys:
        model.get_parameter(key).requires_grad_(False)
    return model


def two_names(part):
    return Net(in_turn, first=part, between=linear(), second=part)


def norm():
    return Net(lambda self, x: self.bn(x.mT).mT, bn=nn.BatchNorm1d(4))


class FrozenNorm(Net):
    def train(self, mode=True):
        super().train(mode)
        self.fixed.eval()
        return self


class AlwaysDropping(nn.Dropout):
    def train(self, mode=True):
        return super().train(True)


def without_gradient(self, x):
    with torch.no_grad():
        target = self.teacher(x)
    return self.student(x) * target + self.student.bias.data


def through_views(self, x):
    h = self.fc(x)
    flat, first = h.view(-1, 4), h[..., :2]
    first.mul_(2)
    flat[:, 3] = 1
    h.transpose(1, 2)[:, 2] += x[..., 0]
    return self.act(h[..., 1:]).sum(-1, keepdim=True) + h + flat.sum()


def renaming(model):
    model.register_state_dict_post_hook(lambda module, state, *_: state.update({"old.scale": state.pop("gain")}))
    return model


MODULES = {
    "a tie": lambda: tied(Net(in_turn, a=linear(), b=linear()), "b.weight", "a.weight"),
    "a tie across blocks": lambda: tied(Net(in_turn, a=block(), b=block()), "a.fc.bias", "b.gain"),
    "a tie in a list": lambda: tied(
        Net(in_turn, layers=nn.ModuleList(block() for _ in range(3))), "layers.2.gain", "layers.0.gain"
    ),
    "a tie of the root's own": lambda: tied(
        Net(lambda self, x: self.fc(x) @ self.w, w=weight(4, 4), fc=linear()), "fc.weight", "w"
    ),
    "a layer under two names": lambda: two_names(linear()),
    "a block under two names": lambda: two_names(block()),
    "a norm under two names": lambda: two_names(norm()),
    "a layer in two blocks": lambda: (lambda fc: Net(in_turn, a=Net(in_turn, fc=fc), b=Net(in_turn, fc=fc)))(linear()),
    "a second name that is not called": lambda: (lambda fc: Net(lambda self, x: self.b(x), a=fc, b=fc))(linear()),
    "a layer called twice": lambda: Net(lambda self, x: self.fc(self.fc(x).tanh()), fc=linear()),
    "a norm called twice": lambda: Net(lambda self, x: self.n(self.n(x).tanh()), n=norm()),
    "a block called at two ranks": lambda: Net(lambda self, x: self.b(x) + self.b(x[0]), b=block()),
    "a block called in two ways": lambda: Net(
        lambda self, x: self.b(x) + self.b(x, x * 2), b=Net(lambda self, *xs: self.fc(sum(xs)), fc=linear())
    ),
    "a block listed three times": lambda: Net(in_turn, layers=nn.ModuleList([block()] * 3)),
    "a list run backwards": lambda: Net(
        lambda self, x: self.layers[0](self.layers[1](self.layers[2](x))),
        layers=nn.ModuleList(block() for _ in range(3)),
    ),
    "a list run twice": lambda: Net(
        lambda self, x: in_turn(self, in_turn(self, x)), layers=nn.ModuleList(block() for _ in range(2))
    ),
    "a weight read from outside": lambda: Net(lambda self, x: F.linear(self.b(x), self.b.fc.weight.T), b=block()),
    "a child called from outside": lambda: Net(lambda self, x: self.b.fc(self.b(x)), b=block()),
    "frozen parameters": lambda: frozen(
        Net(in_turn, layers=nn.ModuleList(block() for _ in range(3))),
        *("layers.0.gain", "layers.1.fc.bias", "layers.2.fc.weight", "layers.2.fc.bias"),
    ),
    "buffers": lambda: Net(
        lambda self, x: (x * self.saved + self.unsaved + self.plain)[..., self.order],
        saved=nn.Buffer(torch.randn(4)),
        unsaved=nn.Buffer(torch.randn(4), persistent=False),
        plain=torch.randn(4),
        order=nn.Buffer(torch.tensor([2, 0, 1])),
        flag=nn.Buffer(torch.tensor(True)),
    ),
    "unused parts": lambda: Net(lambda self, x: self.a(x), a=linear(), b=block(), c=norm(), d=weight(2), e=nn.ReLU()),
    "an unused result": lambda: Net(lambda self, x: (self.b(x), self.a(x))[1], a=linear(), b=block()),
    "awkward names": lambda: Net(
        in_turn,
        **{name: linear() for name in ("_conv", "code", "B", "x", "output", "index", "class", "sin", "é", "a b")},
    ),
    "awkward names of tensors": lambda: Net(
        lambda self, x: x * self._scale + self.T + self.x, _scale=weight(4), T=weight(4), x=weight(4)
    ),
    "a ModuleDict": lambda: Net(
        lambda self, x: sum(each(x) for each in self.heads.values()),
        heads=nn.ModuleDict({"left": linear(), "2": block(), "a-b": linear()}),
    ),
    "lists of parameters": lambda: Net(
        lambda self, x: x * self.scales[0] + self.scales[2] * self.named["k"],
        scales=nn.ParameterList(weight(4) for _ in range(3)),
        named=nn.ParameterDict({"k": weight(4)}),
    ),
    "dropout and batch norm": lambda: Net(in_turn, fc=linear(), drop=nn.Dropout(0.3), n=norm()),
    "a branch on the mode": lambda: Net(
        lambda self, x: F.dropout(self.a(x), 0.2) if self.training else self.b(x) * 2, a=linear(), b=linear()
    ),
    "a frozen batch norm": lambda: FrozenNorm(in_turn, fixed=norm(), free=norm()),
    "a frozen encoder": lambda: FrozenNorm(in_turn, fixed=nn.TransformerEncoderLayer(4, 2, 8)),
    "a frozen LSTM": lambda: FrozenNorm(lambda self, x: self.fixed(x), fixed=nn.LSTM(4, 3)),
    "dropout that stays on": lambda: Net(in_turn, drop=AlwaysDropping(0.4)),
    "no_grad and data": lambda: Net(without_gradient, teacher=block(), student=linear()),
    "changes through views": lambda: Net(through_views, fc=linear(), act=nn.ReLU(inplace=True)),
    "checkpointing": lambda: Net(lambda self, x: checkpoint(self.b, x, use_reentrant=False), b=block()),
    "a checkpoint wrapper": lambda: Net(in_turn, b=checkpoint_wrapper(block())),
    "a compiled part": lambda: Net(in_turn, b=torch.compile(block(), backend="eager")),
    "a compiled whole": lambda: torch.compile(block(), backend="eager"),
    "a parallel wrapper": lambda: nn.DataParallel(block()),
    "a checkpointed whole": lambda: checkpoint_wrapper(block()),
    "keys that a hook renames": lambda: renaming(block()),
}


@pytest.mark.parametrize("name", MODULES)
def test_keys_results_gradients_and_buffers_are_the_modules(name):
    torch.manual_seed(0)
    round_trip(MODULES[name]())


def test_a_module_under_ddp_keeps_its_keys_and_the_names_of_its_inputs():
    inner = Net(lambda self, x, z: self.fc(x) - z, fc=linear())
    distributed.init_process_group("fake", store=torch_compat.FakeStore(), rank=0, world_size=1)
    try:
        result = captured(nn.parallel.DistributedDataParallel(inner), {"z": {"shape": [4]}, **INPUTS})
    finally:
        distributed.destroy_process_group()
    assert_same(nn.DataParallel(inner), result.text, {"x": torch.randn(1, 3, 4), "z": torch.randn(4)})


def test_a_norm_that_no_output_needs_is_noted():
    model = Net(lambda self, x: (self.n(x), x + 1)[1], n=norm())
    _, notes = read(modelkiln.capture(model, INPUTS).content)
    assert any("module n.bn (BatchNorm1d) gives a result that no output needs" in each.message for each in notes)


def test_state_that_is_kept_for_the_next_call_is_noted():
    def run(self, x):
        self.last = self.last + x.sum()
        return x * self.last

    _, notes = read(modelkiln.capture(Net(run, last=torch.zeros(())), INPUTS).content)
    assert any("changes its attribute last as it runs" in each.message for each in notes)


def test_a_state_dict_that_a_hook_computes_is_refused():
    model = block()
    model.register_state_dict_post_hook(lambda module, state, *_: state.update(gain=state["gain"] * 2))
    with pytest.raises(modelkiln.CaptureError, match="has a hook on its state dict that drops or computes gain"):
        modelkiln.capture(model, INPUTS)


def test_reentrant_checkpointing_is_left_out():
    model = Net(lambda self, x: checkpoint(self.b, x, use_reentrant=True), b=block())
    plain = Net(lambda self, x: self.b(x), b=model.b)
    assert_same(plain, captured(model, INPUTS).text, {"x": torch.randn(1, 3, 4)})


@dataclass
class Fields:
    hidden: torch.Tensor
    missing: None
    logits: torch.Tensor


class Pair(NamedTuple):
    hidden: torch.Tensor
    logits: torch.Tensor


@pytest.mark.parametrize(
    ("pack", "names"),
    [
        (lambda a, b: (a, b), ["output_0", "output_1"]),
        (lambda a, b: {"hidden": a, "logits": b}, ["hidden", "logits"]),
        (lambda a, b: Fields(a, None, b), ["hidden", "logits"]),
        (Pair, ["hidden", "logits"]),
        (lambda a, b: {"x": a, "all": [a, b], "fc": b}, ["x", "all_0", "all_1", "fc"]),
    ],
)
def test_several_inputs_and_outputs_go_by_their_names(pack, names):
    model = Net(lambda self, x, y: pack(x, self.fc(x) + y[:, None]), fc=linear())
    plan = planned(round_trip(model, ["B", "T", 4], ["B", 4]).text)
    assert (list(plan.inputs), list(plan.outputs)) == (["x", "y"], names)


def widening():
    def run(self, x):
        wide = self.fc(x).float()
        hidden = (wide * wide.pow(2).mean(-1, keepdim=True).rsqrt()).to(x.dtype) * self.gain
        return hidden.masked_fill(x > 1, torch.finfo(x.dtype).min), wide + torch.ones(4)

    return Net(run, fc=linear(), gain=weight(4))


@pytest.mark.parametrize(
    ("captured_in", "compiled_in"), [("bfloat16",) * 2, ("float32", "float16"), ("bfloat16", "float32")]
)
def test_a_spec_follows_the_dtype_that_it_is_compiled_in(captured_in, compiled_in):
    text = captured(widening().to(getattr(torch, captured_in)), INPUTS).text
    dtype = getattr(torch, compiled_in)
    assert_same(widening().to(dtype), text, {"x": torch.randn(2, 3, 4).to(dtype)}, dtype=compiled_in, tolerance=1e-2)


@lru_cache
def positions(length):
    return torch.arange(length)


def test_the_module_and_its_caches_are_left_untouched():
    def run(self, x):
        if self.table is None:
            self.table = torch.arange(4.0)
        self.seen.append(x)
        self.memo["last"] = x
        return self.drop(self.n(x)) + self.table + positions(4)

    model = Net(run, n=norm(), drop=nn.Dropout().eval(), table=None, seen=[], memo={})
    state, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    modelkiln.capture(model, INPUTS)
    assert (model.table, model.seen, model.memo, model.training, model.drop.training) == (None, [], {}, True, False)
    assert torch.equal(generator, torch.get_rng_state())
    torch.testing.assert_close(model.state_dict(), state)
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())
    assert type(model(torch.randn(2, 3, 4))) is torch.Tensor
