import io
import subprocess
import sys
import zipfile

import pytest
import torch

from modelkiln import torch_compat
from modelkiln_service.diagnostics import Code, DiagnosticError
from modelkiln_service.limits import Limits
from tests.backends.support import assert_agrees, build, eager, random_inputs, weights
from tests.weights.support import chain, linear, tied


def small(**options):
    return chain(linear("fc", 6), {"id": "norm", "type": "BatchNorm1d"}, {"type": "Dropout"}, **options)


def load(plan, folder, **options):
    return torch_compat.load(build(plan, "torchscript", folder, **options).path)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float64"])
def test_it_holds_the_weights_of_the_safetensors_file(tmp_path, dtype):
    for seed in (3, 4):
        held = load(small(dtype=dtype), tmp_path, seed=seed).state_dict()
        torch.testing.assert_close(dict(held), weights(small(dtype=dtype), tmp_path, seed=seed), rtol=0, atol=0)


def test_it_obeys_train_and_eval(tmp_path):
    model, x = load(small(), tmp_path), torch.randn(50, 8)
    assert model.training and not torch.equal(model(x), model(x))
    assert torch.equal(model.eval()(x), model(x))
    assert not load(small(), tmp_path, mode="eval").training


def test_it_trains_and_its_ties_hold(tmp_path):
    model, tokens = load(tied(), tmp_path), torch.arange(11)[None]
    optimiser, losses = torch.optim.SGD(model.parameters(), 0.1), []
    for _ in range(3):
        optimiser.zero_grad()
        losses.append(torch.nn.functional.cross_entropy(model(tokens)[0], tokens[0].roll(1)))
        losses[-1].backward()
        optimiser.step()
    assert losses[0] > losses[1] > losses[2]
    assert len(list(model.parameters())) == 2
    assert model.head.weight is model.embed.weight


def test_a_recurrent_layer_runs_on_the_weights_that_are_trained(tmp_path):
    plan = chain({"id": "lstm", "type": "LSTM", "params": {"hidden_size": 3}}, shape=("T", "B", 8))
    model, inputs = load(plan, tmp_path), random_inputs(plan, {"T": 4, "B": 2})
    assert_agrees(model, eager(plan, tmp_path), inputs)
    model(*inputs).sum().backward()
    assert all(parameter.grad.any() for parameter in model.parameters())


def test_a_shared_module_stays_one(tmp_path):
    plan = chain(linear("a", 8, share="twin"), linear("b", 8, share="twin"))
    model = load(plan, tmp_path)
    assert model.a.weight is model.b.weight
    assert_agrees(model, eager(plan, tmp_path), [torch.randn(2, 8)])


def test_a_new_seed_is_not_compiled_again(tmp_path, monkeypatch):
    first = load(small(), tmp_path)
    monkeypatch.delattr(torch_compat.jit_recursive, "create_script_module")
    assert not torch.equal(load(small(), tmp_path, seed=1).fc.weight, first.fc.weight)


def test_it_loads_with_torch_alone(tmp_path):
    program = (
        "import sys, torch; from torch.jit._serialization import load;"
        "print(*load(sys.argv[1])(torch.ones(2, 8)).shape, "
        "[name for name in sys.modules if 'modelkiln' in name and 'editable' not in name])"
    )
    path = build(small(), "torchscript", tmp_path).path
    assert subprocess.check_output([sys.executable, "-W", "ignore", "-c", program, path], text=True) == "2 6 []\n"


@pytest.mark.parametrize("format_name", ["torchscript", "pt2", "onnx"])
def test_no_path_of_the_server_is_in_the_file(tmp_path, format_name):
    content = build(small(), format_name, tmp_path).path.read_bytes()
    if format_name != "onnx":
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            content += b"".join(map(archive.read, archive.namelist()))
    assert b"fc" in content
    assert not [part for part in ("site-packages", "modelkiln_service", str(tmp_path)) if part.encode() in content]


def test_a_long_chain_gets_a_warning(tmp_path):
    (warning,) = build(chain({"id": "act", "type": "Tanh", "repeat": 1100}), "torchscript", tmp_path).warnings
    assert warning.code is Code.FORMAT_CAVEAT
    assert warning.message.endswith("nodes as one graph, so the first two calls of model.pt may be slow")


def test_the_node_limit_is_named(tmp_path):
    with pytest.raises(DiagnosticError) as caught:
        build(small(), "torchscript", tmp_path, Limits(max_torchscript_nodes=2))
    (error,) = caught.value.diagnostics
    assert (error.code, error.message, error.hint) == (
        Code.LIMIT_EXCEEDED,
        "torchscript cannot hold this model: it has 4 nodes, and max_torchscript_nodes is 2",
        "formats that can hold it: safetensors, python, recipe",
    )
