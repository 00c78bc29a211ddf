import json
import os
import runpy
import sys
from dataclasses import replace

import pytest
import torch
from torch import nn

from modelkiln_service.diagnostics import Code
from modelkiln_service.registry import Registry, RegistrySettings
from modelkiln_service.registry.python.allowed_factories import TORCH_CLASSES
from tests.registry.helpers import direct, error_of, in_slot, one_node, shapes_of, write
from tests.support import REGISTRY, ROOT, built, module_of, planned


@pytest.mark.parametrize("factory", ["torch.nn:Linear", "torch.nn.modules.linear:Linear", "torch.nn.Linear"])
def test_a_torch_layer_is_the_catalogs_own(factory):
    plan = planned(direct(factory, 4, 10, bias=False))
    assert (plan.parameter_count, plan.portable, plan.plugins) == (40, True, ())
    assert error_of(direct(factory, 5, 10), REGISTRY).message.endswith("wants 5 input features, and x gives 4")


def test_the_table_of_torchs_classes_is_up_to_date():
    generator = runpy.run_path(str(ROOT / "scripts" / "generate-torch-classes"))
    assert json.loads(TORCH_CLASSES.read_bytes()) == generator["table"](), "run scripts/generate-torch-classes"


@pytest.mark.parametrize(
    ("name", "args", "shape"),
    [
        ("Dropout", [0.25], [2, 4]),
        ("Conv1d", [4, 6, 3, 2, 1, 1, 2, False, "reflect", None], [2, 4, 9]),
        ("RNN", [4, 3, 2, "relu", False, True], [2, 5, 4]),
        ("GRU", [4, 3, 2, False, True], [2, 5, 4]),
    ],
)
def test_positional_arguments_mean_what_they_do_in_torch(name, args, shape):
    assert repr(built(direct(f"torch.nn:{name}", *args, shape=shape)).n) == repr(getattr(nn, name)(*args))


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ([4, 2, True, "cuda"], {}, "has no param device"),
        ([1] * 6, {}, "has 6 positional arguments, and its class takes at most 5"),
        ([4], {"in_features": 4}, "is given in_features both by position and by name"),
    ],
)
def test_wrong_arguments_to_a_torch_layer(args, kwargs, message):
    assert error_of(direct("torch.nn:Linear", *args, **kwargs), REGISTRY).message.endswith(message)


@pytest.fixture
def tripwire(tmp_path, monkeypatch):
    """A module on the path that leaves a file behind when it is imported."""
    source = f"""
        from pathlib import Path
        from torch import nn
        Path({str(tmp_path / "imported")!r}).touch()
        class Allowed(nn.Tanh): pass
        class Neighbour(nn.Tanh): pass
        def number(): return 1
    """
    monkeypatch.syspath_prepend(write(tmp_path / "path" / "tripwire.py", source))
    yield tmp_path / "imported"
    sys.modules.pop("tripwire", None)


@pytest.mark.parametrize("kind", ["NnModule", "torch_module"])
@pytest.mark.parametrize(
    "factory",
    [
        "os:system",
        "torch:load",
        "torch.nn.modules.module.torch:load",
        "torch.nn.modules.module:torch.load",
        "torch.nn.modules.activation:Linear",
        "torch.nn:Module",
        "tripwire:Neighbour",
        "tripwire.Neighbour",
        "tripwire:Allowed.__init__",
        "specimens:Reexported",
        "specimens:FUNCTIONS",
        "",
    ],
)
def test_a_factory_outside_the_table_is_neither_imported_nor_called(settings, tripwire, monkeypatch, kind, factory):
    registry = Registry(replace(settings, allowed_factories=("tripwire:Allowed",)), may_import=True)
    calls = []
    monkeypatch.setattr(os, "system", calls.append)
    monkeypatch.setattr(torch, "load", calls.append)
    params = {"factory" if kind == "NnModule" else "target": factory, "args": ["true"]}
    assert error_of(one_node(kind, params), registry).code is Code.FACTORY_NOT_ALLOWED
    assert (calls, tripwire.exists(), "tripwire" in sys.modules) == ([], False, False)


def test_a_misspelt_factory_is_matched_within_its_own_package():
    assert error_of(direct("torch.nn:Liner"), REGISTRY).hint.startswith("did you mean torch.nn:Linear? If not, ")
    assert error_of(direct("os:system"), REGISTRY).hint.startswith("an operator")


def test_the_refusal_says_how_to_allow_it_and_that_works(tripwire):
    error = error_of(direct("tripwire:Allowed"), REGISTRY)
    assert error.message == "node n (NnModule) names tripwire:Allowed, which this server does not allow"
    assert error.hint == "an operator who trusts it can start the server with --allow-factory tripwire:Allowed"
    allowed = ("tripwire:Allowed", "tripwire:number", "tripwire:Absent", "no_such_module:Layer")
    registry = Registry(RegistrySettings(allowed_factories=allowed), may_import=True)
    assert built(direct("tripwire:Allowed"), registry=registry)(torch.zeros(1, 4)).tolist() == [[0, 0, 0, 0]]
    assert tripwire.exists()
    assert error_of(direct("tripwire:number"), registry).message.endswith("made a int, where an nn.Module is needed")
    assert "could not be imported: AttributeError" in error_of(direct("tripwire:Absent"), registry).message
    assert "is not installed on the server" in error_of(direct("no_such_module:Layer"), registry).message


@pytest.mark.parametrize(
    ("options", "choice"),
    [
        ({"device": 0}, "a device"),
        ("cuda:1", "a device"),
        (["a", "../secrets"], "a file or an address"),
        ("model.pt", "a file or an address"),
        ({"inner": {"vocab_file": "words"}}, "a file or an address"),
        ({"trust_remote_code": True}, "code or weights to fetch"),
        ({"pretrained": True}, "code or weights to fetch"),
    ],
)
def test_an_allowed_class_is_not_given_paths_devices_or_code(worker, options, choice):
    error = error_of(direct("specimens:Projection", 4, options=options), worker)
    assert error.message.endswith(f"and a request may not choose {choice}")


def test_ordinary_arguments_are_not_mistaken_for_paths(worker):
    options = {"drop_path": 0.1, "weights": [1, 2], "pretrained": False, "kernel_size": 3, "mode": "reflect"}
    assert planned(direct("specimens:Projection", 4, options=options), registry=worker).parameter_count == 15


def test_argument_names_are_checked_against_the_constructor(worker):
    error = error_of(direct("specimens:Projection", 4, out_dims=2), worker)
    assert (error.code, error.hint) == (Code.UNKNOWN_PARAM, "did you mean out_dim?")
    assert error_of(direct("specimens:Does"), worker).message.endswith("needs the param what")
    assert error_of(direct("specimens:Projection", 4, **{"a b": 1}), worker).code is Code.INVALID_PARAM


def test_an_mlnode_files_custom_node_takes_the_same_route(worker):
    def file(path):
        custom = {"id": "c", "type": "custom", "path": path, "params": {"in_dim": 4}}
        return {
            "mlnode_schema_version": "1.0",
            "metadata": {"name": "custom"},
            "input_shape": ["B", 4],
            "output_node": "c",
            "nodes": [{"id": "x", "type": "Input"}, custom],
            "edges": [{"source": "x", "target": "c"}],
        }

    assert list(shapes_of(planned(file("specimens.Projection"), registry=worker)).values()) == ["float32[B, 3]"]
    assert error_of(file("os.system"), worker).code is Code.FACTORY_NOT_ALLOWED


def test_a_slot_passes_only_the_sizes_that_the_constructor_names(worker):
    value = {"name": "torch_module", "target": "specimens:Projection", "bias": False}
    plan = planned(in_slot("mlp", value, {"out_dim": 7}), registry=worker)
    assert (shapes_of(plan), plan.parameter_count) == ({"output": "float32[B, 7]"}, 28)
    plan = planned(in_slot("norm", {"name": "torch_module", "target": "specimens:Doubled"}), registry=worker)
    assert module_of(plan)(torch.ones(1, 4)).tolist() == [[2, 2, 2, 2]]
    assert planned(in_slot("norm", {"name": "torch_module", "target": "torch.nn:LayerNorm"})).parameter_count == 8
