"""Parameters that a plugin freezes are reported as frozen, and stay so."""

import json
from pathlib import Path

import pytest
import torch

from modelkiln import Client, torch_compat
from modelkiln.manifest import Manifest
from modelkiln_service.server.jobs.manifests import read_manifest
from tests.backends.support import build
from tests.registry.helpers import direct
from tests.support import module_of, planned

SPEC = direct("tables:HalfFrozen", shape=["B", 8], dtype="floating")
TRAINED = {"n.fixed.weight": False, "n.fixed.bias": False, "n.tuned.weight": True, "n.tuned.bias": True}


def trained(module):
    return {name: parameter.requires_grad for name, parameter in module.named_parameters()}


def test_a_shared_frozen_parameter_counts_once(worker):
    nodes = [SPEC["nodes"][0] | {"id": id, "inputs": "x", "share": "one"} for id in "ab"]
    plan = planned(SPEC | {"nodes": [*nodes, {"expr": "a + b"}]}, registry=worker)
    assert (plan.parameter_count, plan.frozen_parameter_count) == (90, 72)


def test_the_spec_freezes_and_thaws_a_plugins_parameters(worker):
    plan = planned(SPEC, registry=worker, overrides={"n.trainable": {"fixed.bias": True, "tuned": False}})
    assert trained(module_of(plan)) == dict.fromkeys(TRAINED, False) | {"n.fixed.bias": True}
    assert plan.frozen_parameter_count == 82


@pytest.mark.integration
def test_compiled_files_keep_them_frozen(worker, tmp_path):
    plan = planned(SPEC, registry=worker)
    assert trained(torch_compat.load(build(plan, "torchscript", tmp_path).path)) == TRAINED
    assert trained(torch.export.load(build(plan, "pt2", tmp_path).path).module()) == TRAINED


@pytest.mark.integration
def test_a_client_is_told_of_them(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent / "library")
    with Client("", cache_dir=tmp_path, allow_factories=["tables:HalfFrozen"]) as kiln:
        report, manifest = kiln.validate(SPEC), kiln.compile(SPEC, ["python", "safetensors"]).manifest
        hollow = kiln.load(manifest, device="meta")
        kiln.fill(hollow, manifest)
        assert trained(hollow) == trained(kiln.load(SPEC, dtype="bfloat16")) == TRAINED
    assert (report.parameter_count, report.frozen_parameter_count) == (90, 72)
    assert (manifest.parameter_count, manifest.frozen_parameter_count) == (90, 72)
    expected = {name: (True, not is_trained) for name, is_trained in TRAINED.items()} | {"n.steps": (False, False)}
    assert {tensor.name: (tensor.trainable, tensor.frozen) for tensor in manifest.tensors} == expected

    older = manifest.to_dict()
    del older["frozen_parameter_count"]
    for tensor in older["tensors"]:
        del tensor["frozen"]
    for read in (Manifest.parse, read_manifest):
        manifest = read(json.dumps(older).encode())
        assert (manifest.parameter_count, manifest.frozen_parameter_count) == (90, 0)
        assert sum(tensor.trainable and not tensor.frozen for tensor in manifest.tensors) == 4
