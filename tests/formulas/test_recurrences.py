"""Mamba-2's scan and the gated delta rule, against a step-by-step recurrence: values, extremes, costs and errors."""

import math
from itertools import pairwise

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from modelkiln import torch_compat
from modelkiln_service.diagnostics import Problem
from modelkiln_service.shapes import evaluate
from tests.formulas import oracle
from tests.formulas.harness import Block
from tests.support import built

CALLS = {
    "mamba": "mamba2_scan(v, rate, A, k, q, D, initial_state=state, seq_idx=ids, chunk_size={})",
    "delta": "gated_delta_rule(q, k, v, g, rate, initial_state=state, seq_idx=ids, use_qk_l2norm=True, chunk_size={})",
}
ALONG_TIME = ("q", "k", "v", "g", "rate", "ids")
both = pytest.mark.parametrize("kind", CALLS)


def drawn(kind, length, *, batch=2, groups=2, heads=4, dtype=torch.float32):
    generator = torch.Generator().manual_seed(length)

    def normal(*shape):
        return torch.randn(shape, generator=generator).to(dtype)

    tensors = {name: normal(batch, length, groups, 5) for name in "qk"}
    tensors |= {"v": normal(batch, length, heads, 3), "rate": normal(batch, length, heads).sigmoid()}
    if kind == "mamba":
        tensors |= {"A": -normal(heads).exp() / 8, "D": normal(heads), "state": normal(batch, heads, 3, 5)}
    else:
        tensors |= {"g": -normal(batch, length, heads).exp() / 16, "state": normal(batch, heads, 5, 3)}
    return tensors | {"ids": torch.zeros(batch, length, dtype=torch.int64)}


def block_of(tensors):
    block = Block()
    for name, tensor in tensors.items():
        shape = ["B", "T", *tensor.shape[2:]] if name in ALONG_TIME else tensor.shape
        block.tensor(name, *(["B", *shape[1:]] if name == "state" else shape), dtype=str(tensor.dtype)[len("torch.") :])
    return block


def ours(kind, tensors, chunk_size=64, wrap=lambda module: module):
    block = block_of(tensors)
    formula = block.bind(CALLS[kind].format(chunk_size))
    results = wrap(block.module(formula))(*(tensors[name] for name in formula.operands))
    assert [f"torch.{each.dtype}" for each in formula.type.types] == [str(each.dtype) for each in results]
    return results


def with_gradients(results, tensors):
    generator = torch.Generator().manual_seed(0)
    loss = sum((each * torch.randn(each.shape, generator=generator)).sum() for each in results)
    trained = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}
    return {"output": results[0], "final_state": results[1]} | dict(
        zip(trained, torch.autograd.grad(loss, [*trained.values()]), strict=True)
    )


def trainable(tensors):
    return {name: tensor.requires_grad_(tensor.is_floating_point()) for name, tensor in tensors.items()}


def assert_near(actual, expected, tolerance):
    """Each tensor, to within a share of its largest element. NaN is near nothing."""
    for name, wanted in expected.items():
        allowed = tolerance * wanted.abs().max().item() + 1e-15
        torch.testing.assert_close(actual[name], wanted, rtol=0, atol=allowed, msg=lambda text, n=name: f"{n}: {text}")


def check(kind, tensors, chunk_size=64, tolerance=1e-5):
    tensors = trainable(tensors)
    expected = with_gradients(oracle.evaluate(CALLS[kind].format(1), tensors), tensors)
    assert_near(with_gradients(ours(kind, tensors, chunk_size), tensors), expected, tolerance)


def part(tensors, steps):
    return {name: tensor[:, steps] if name in ALONG_TIME else tensor for name, tensor in tensors.items()}


@both
@pytest.mark.parametrize(
    ("length", "chunk_size", "groups", "heads"),
    [(1, 64, 1, 1), (1, 64, 2, 4), (63, 64, 1, 3), (64, 64, 4, 4), (65, 64, 2, 6), (30, 7, 2, 4), (5, 1, 1, 2)],
)
def test_values_and_gradients(kind, length, chunk_size, groups, heads):
    check(kind, drawn(kind, length, groups=groups, heads=heads), chunk_size)


@both
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-13), (torch.bfloat16, 8e-3), (torch.half, 1e-3)])
def test_only_the_results_are_rounded_to_the_dtype(kind, dtype, tolerance):
    tensors = drawn(kind, 70, dtype=dtype)
    check(kind, tensors, 32, tolerance)
    expected = oracle.evaluate(CALLS[kind].format(1), tensors)[1]
    torch.testing.assert_close(ours(kind, tensors)[1], expected, rtol=1e-5, atol=1e-5)


@both
@pytest.mark.parametrize("wrap", [lambda module: module, torch_compat.script], ids=["eager", "scripted"])
def test_autocast_changes_nothing(kind, wrap):
    tensors = trainable(drawn(kind, 40))
    with torch.autocast("cpu", torch.bfloat16):
        results = ours(kind, tensors, 16, wrap)
    assert_near(with_gradients(results, tensors), with_gradients(ours(kind, tensors, 16), tensors), 1e-6)


@both
@pytest.mark.parametrize("log_decay", [0, -30, -1e4, -1e30])
def test_a_strong_decay_does_not_blur_the_weak_ones_after_it(kind, log_decay):
    tensors = drawn(kind, 70)
    if kind == "mamba":
        tensors["rate"][:, 3::40], tensors["v"][:, 3::40] = -log_decay, 0
    else:
        tensors["g"][:, 3::40] = log_decay
    check(kind, tensors)


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [("mamba", "A", -1e30), ("mamba", "A", 0), ("mamba", "rate", 0), ("delta", "g", -math.inf), ("delta", "rate", 0)],
)
def test_extreme_gates(kind, name, value):
    tensors = drawn(kind, 20)
    tensors[name].fill_(value)
    check(kind, tensors, 8)


@pytest.mark.parametrize("key", [0, 1])
def test_keys_that_are_all_alike(key):
    tensors = drawn("delta", 70)
    for name, value in {"k": key, "rate": 1, "g": 0}.items():
        tensors[name].fill_(value)
    check("delta", tensors, tolerance=1e-4)


@both
def test_the_end_of_a_long_sequence_is_as_exact_as_a_short_one(kind):
    tensors = trainable(drawn(kind, 16384, batch=1, groups=1, heads=1))
    found = with_gradients(ours(kind, tensors), tensors)
    assert all(each.isfinite().all() for each in found.values())
    with torch.no_grad():  # What came before these steps has decayed to nothing.
        output, state = oracle.evaluate(CALLS[kind].format(1), part(tensors, slice(-800, None)))
    torch.testing.assert_close((found["output"][:, -64:], found["final_state"]), (output[:, -64:], state))


@both
def test_packed_documents_give_what_each_gives_alone(kind):
    tensors, bounds = drawn(kind, 30), [0, 1, 8, 13, 14, 29, 30]
    tensors["ids"][0] = torch.bucketize(torch.arange(30), torch.tensor(bounds), right=True) % 2
    output, state = ours(kind, tensors, 8)
    alone = tensors | {"ids": torch.zeros_like(tensors["ids"])}
    torch.testing.assert_close(output[1], ours(kind, alone, 8)[0][1])
    for start, end in pairwise(bounds):
        wanted, last_state = ours(kind, part(alone, slice(start, end)) | {"state": alone["state"] * (start == 0)})
        torch.testing.assert_close(output[0, start:end], wanted[0])
    torch.testing.assert_close(state[0], last_state[0])
    (slope,) = torch.autograd.grad(ours(kind, trainable(tensors), 8)[0][0, 13:].sum(), tensors["v"])
    assert not slope[0, :13].any()
    check(kind, tensors, 8)


def backward_costs(kind, length):
    """The bytes that autograd saves, and the elements of all the gradients that backward makes on its way."""
    saved, made = {}, []

    def save(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor):
        loss = sum(each.sum() for each in ours(kind, trainable(drawn(kind, length)), 4))
    seen, pending = set(), [loss.grad_fn]
    while pending:
        if (node := pending.pop()) and node not in seen:
            seen.add(node)
            node.register_hook(lambda gradients, _: made.extend(g.numel() for g in gradients if g is not None))
            pending += [each for each, _ in node.next_functions]
    loss.backward()
    return torch.tensor([sum(saved.values()), sum(made)])


@both
def test_memory_and_backward_are_linear_in_the_length(kind):
    short, middle, long = (backward_costs(kind, length) for length in (40, 80, 160))
    assert (short < middle).all()
    assert torch.equal(long - middle, 2 * (middle - short))


@both
def test_multiply_accumulates_are_half_of_torchs_flops_and_one_step_pays_for_one(kind):
    block = block_of(drawn(kind, 1))
    block.bind(CALLS[kind].format(16))
    macs = {length: evaluate(block.checker.macs, {"B": 2, "T": length}) for length in (1, 5, 16, 17, 50)}
    for length, count in macs.items():
        with FlopCounterMode(display=False) as counter:
            ours(kind, drawn(kind, length), 16)
        assert counter.get_total_flops() == 2 * count
    assert 16 * macs[1] < macs[16]


@both
def test_on_the_meta_device(kind):
    tensors = {name: tensor.to("meta") for name, tensor in drawn(kind, 70).items()}
    assert [each.shape for each in ours(kind, tensors)] == [tensors["v"].shape, tensors["state"].shape]


def test_the_state_is_not_taken_for_the_dtype_of_a_module_that_is_cast():
    nodes = [
        {"id": "scan", "expr": "gated_delta_rule(x, x, x, -abs(x[..., 0]), x[..., 0])"},
        {"expr": "ones(size(scan.final_state, 1))"},
    ]
    model = built({"modelkiln": 1, "inputs": {"x": {"shape": ["B", "T", 2, 3]}}, "nodes": nodes})
    assert model(torch.rand(1, 4, 2, 3, dtype=torch.bfloat16)).dtype is torch.bfloat16


MISTAKES = {
    "mamba2_scan(v[0], rate, A, k, q)": "wants x of shape [batch, length, heads, width], and has float32[T, 4, 3]",
    "mamba2_scan(v[:, :, :3], rate, A, k, q)": "cannot share the 2 heads of B among the 3 heads of x",
    "mamba2_scan(v, rate[..., :2], A, k, q)": "wants dt of shape [B, T, 4], and has [B, T, 2]",
    "mamba2_scan(v, rate, A[None], k, q)": "wants A of shape [4], and has [1, 4]",
    "mamba2_scan(v, rate, A, k, q[..., 1:])": "wants C of shape [B, T, 2, 5], and has [B, T, 2, 4]",
    "mamba2_scan(v, rate, A, k[:, 1:], q)": "wants B of shape [B, T, 2, 5], and has [B, T - 1, 2, 5]",
    "mamba2_scan(v, rate, double(A), k, q)": "wants float32 as A, and has float64",
    "mamba2_scan(long(v), rate, A, k, q)": "wants a floating-point tensor, and has int64",
    "mamba2_scan(v, rate, A, k, q, seq_idx=rate[..., 0])": "wants int64 or int32 as seq_idx, and has float32",
    "mamba2_scan(v, rate, A, k, q, chunk_size=0)": "has chunk_size 0, which is not from 1 to 4096",
    "gated_delta_rule(q, k, v, rate, rate, chunk_size=4097)": "has chunk_size 4097, which is not from 1 to 4096",
    "gated_delta_rule(q, k, v, rate, rate, seq_idx=ids[0])": "wants seq_idx of shape [B, T], and has [T]",
    "gated_delta_rule(v, k, v, rate, rate)": "wants q of shape [B, T, 2, 5], and has [B, T, 4, 3]",
    "gated_delta_rule(q, k, v, rate, rate, initial_state=state)": "wants initial_state of shape [B, 4, 5, 3], "
    "and has [B, 4, 3, 5]",
}


@pytest.mark.parametrize("text", MISTAKES)
def test_mistakes(text):
    with pytest.raises(Problem) as raised:
        block_of(drawn("mamba", 1)).bind(text)
    assert raised.value.message.partition(", in `")[0] == MISTAKES[text]


@pytest.mark.integration
@both
def test_torch_compile_takes_it_whole(kind):
    tensors = trainable(drawn(kind, 11))
    compiled = ours(kind, tensors, 8, lambda module: torch.compile(module, fullgraph=True, backend="aot_eager"))
    assert_near(with_gradients(compiled, tensors), with_gradients(ours(kind, tensors, 8), tensors), 1e-5)
