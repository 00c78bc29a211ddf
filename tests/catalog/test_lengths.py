"""`lengths` on recurrent layers, judged by running torch's layer on each sequence alone."""

import pytest
import torch

from modelkiln import torch_compat
from tests.backends.support import LOADERS, build, eager
from tests.catalog.judge import flatten
from tests.support import analysed, module_of, planned

STACKS = {
    "lstm": ("LSTM", {"num_layers": 2, "bidirectional": True, "batch_first": True}, False),
    "projected": ("LSTM", {"proj_size": 2, "bias": False}, True),
    "gru": ("GRU", {"bidirectional": True}, True),
    "rnn": ("RNN", {"num_layers": 2, "bidirectional": True, "nonlinearity": "relu", "batch_first": True}, False),
}


def spec_of(kind, params, has_state, steps="T", optional=False):
    states = ["h", "c"] if kind == "LSTM" else ["h"]
    inputs = {"input": {"shape": ["B", steps, 3] if params.get("batch_first") else [steps, "B", 3]}}
    depth = params.get("num_layers", 1) * (1 + params.get("bidirectional", False))
    for state, width in zip(states if has_state else [], [params.get("proj_size", 4), 4], strict=False):
        inputs[f"{state}_0"] = {"shape": [depth, "B", width]}
    inputs["lengths"] = {"shape": ["B"], "dtype": "int64", "optional": optional}
    node = {"id": "rnn", "type": kind, "params": {"hidden_size": 4, **params}, "inputs": {key: key for key in inputs}}
    outputs = {port: f"rnn.{port}" for port in ("output", *(f"{state}_n" for state in states))}
    return {"modelkiln": 1, "inputs": inputs, "nodes": [node], "outputs": outputs}


def padded(plan, layer, lengths, steps):
    """The model's arguments. The padding is NaN, so any use of it shows."""
    *floats, _ = ([{"B": len(lengths), "T": steps}.get(str(n), n) for n in each.shape] for each in plan.inputs.values())
    x, *states = map(torch.randn, floats)
    for sequence, length in zip(x.unbind(1 - layer.batch_first), lengths, strict=True):
        sequence[length:] = torch.nan
    return [each.requires_grad_() for each in (x, *states)] + [torch.tensor(lengths)]


def one_by_one(layer, x, *rest):
    *states, lengths = rest
    rows = []
    for index, (sequence, length) in enumerate(zip(x.unbind(1 - layer.batch_first), lengths.tolist(), strict=True)):
        first = tuple(state[:, index] for state in states)
        output, *last = flatten(layer(sequence[:length], first[0] if len(first) == 1 else first or None))
        rows.append([torch.nn.functional.pad(output, [0, 0, 0, len(sequence) - length]), *last])
    outputs, *states = zip(*rows, strict=True)
    return torch.stack(outputs, 1 - layer.batch_first), *(torch.stack(each, 1) for each in states)


def gradients(results, module, arguments):
    weights = [weight for _, weight in sorted(module.named_parameters())]
    return torch.autograd.grad(sum(each.sin().sum() for each in results), [*arguments[:-1], *weights])


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("name", "format_name"),
    [
        *((name, format_name) for name in STACKS for format_name in ("python", "torchscript")),
        *(pytest.param(name, "pt2", marks=pytest.mark.integration) for name in STACKS),
        *(pytest.param(name, "onnx", marks=pytest.mark.integration) for name in STACKS if name != "projected"),
    ],
)
def test_each_sequence_is_run_to_its_own_end(tmp_path, name, format_name):
    is_exported = format_name in ("pt2", "onnx")
    is_fixed = name == "rnn" and is_exported
    plan = planned(spec_of(*STACKS[name], steps=5 if is_fixed else "T"))
    model = file = eager(plan, tmp_path)
    if format_name != "python":
        path, warnings = build(plan, format_name, tmp_path)
        assert not warnings
        file = LOADERS[format_name](path)
    cases = [([2, 5, 1, 5], 5), ([3], 5), *([] if is_fixed else [([1], 1), ([1, 7], 600 if is_exported else 30)])]
    close = {"atol": 1e-5, "rtol": 1e-4}
    for lengths, steps in cases:
        arguments = padded(plan, model.rnn, lengths, steps)
        expected = one_by_one(model.rnn, *arguments)
        results = file(*(each.detach() if format_name == "onnx" else each for each in arguments))
        torch.testing.assert_close(results, expected, **close)
        if format_name != "onnx":
            torch.testing.assert_close(
                gradients(results, file, arguments), gradients(expected, model, arguments), **close
            )
    *given, _ = (each.detach() for each in padded(plan, model.rnn, [5, 5], 5))
    for wrong in ([0, 5], [-1, 2], [2, 6], [6, 6]):
        with pytest.raises(Exception, match=r"expected 2 lengths from 1 to 5|out of (data )?(bounds|range)"):
            file(*given, torch.tensor(wrong))


def test_lengths_may_be_left_out_at_run_time():
    model = module_of(planned(spec_of("GRU", {}, False, optional=True)))
    x, lengths = torch.randn(4, 2, 3), torch.tensor([1, 3])
    for each in (model, torch_compat.script(model)):
        torch.testing.assert_close(each(x), model.rnn(x))
        torch.testing.assert_close(each(x, lengths), one_by_one(model.rnn, x, lengths))


@pytest.mark.parametrize(("width", "lengths"), [(8, [4, 4]), (3, [4])])
def test_shapes_that_torch_would_let_by_are_refused(width, lengths):
    with pytest.raises(ValueError, match="expected 2 lengths from 1 to 4, and 3 features"):
        module_of(planned(spec_of("LSTM", {}, False)))(torch.randn(4, 2, width), torch.tensor(lengths))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lengths": {"shape": ["B"]}}, "wants int32 or int64 as its lengths, and lengths gives float32"),
        ({"lengths": {"shape": ["B", 1], "dtype": "int64"}}, "wants [B] as its lengths, and lengths gives [B, 1]"),
        ({"input": {"shape": ["T", 3]}}, "wants [L, N, E], and input gives [T, 3]"),
    ],
)
def test_wrong_lengths_are_reported(change, message):
    spec = spec_of("GRU", {}, False)
    (error,) = analysed(spec | {"inputs": spec["inputs"] | change}).diagnostics
    assert error.message == f"node rnn (GRU) {message}"
