"""Frozen parameters, float32 parameters in a half-precision model, and non-persistent buffers, in every format."""

import copy
import pickle
import runpy

import pytest
import torch
from safetensors.torch import load_file, save_file

from modelkiln import torch_compat
from modelkiln_service.plan.digest import plan_digest
from modelkiln_service.weights.checkpoint import Checkpoint
from tests.backends.support import LOADERS, assert_agrees, build, eager, weights
from tests.support import EXAMPLES, document, module_of, planned
from tests.weights.support import holding, told

SPEC = """
    modelkiln: 1
    inputs: {x: [B, T, 4]}
    blocks:
      Step:
        inputs: {x: [B, T, D]}
        nodes:
          - id: rope/inv_freq
            type: Buffer
            params: {shape: [$D], dtype: float32, persistent: false}
            init: {name: formula, expr: 1 / 10000 ** (arange(D) / D)}
          - {id: class, type: Buffer, params: {shape: [$D, $D], persistent: false}, init: eye}
          - {id: scale, type: Parameter, params: {shape: [$D], dtype: float32}, init: {name: uniform, a: 1, b: 2}}
          - {id: fc, type: Linear, inputs: x, params: {out_features: $D}, trainable: {weight: false}}
          - expr: fc @ mix + to(sin(outer(arange(T, dtype=float32), float(frequencies))) * scale, model_dtype)
            inputs: {frequencies: rope/inv_freq, mix: class}
    nodes:
      - {id: layers, type: Step, repeat: 2}
      - {id: offset, type: Buffer, params: {shape: [4], persistent: false}, init: 0.1}
      - {id: same, type: Buffer, params: {shape: [4], persistent: false}, tie: {weight: offset}}
      - expr: layers + offset * same
"""
KEYS = {f"layers.{n}.{key}" for n in (0, 1) for key in ("scale", "fc.weight", "fc.bias")}
FROZEN = {"layers.0.fc.weight", "layers.1.fc.weight"}


def assert_buffers_are_right(model, dtype, own_dtype=torch.float32):
    expected = {"offset": torch.full([4], 0.1, dtype=dtype), "same": torch.full([4], 0.1, dtype=dtype)}
    for n in (0, 1):
        expected[f"layers.{n}.rope.inv_freq"] = (1 / 10000 ** (torch.arange(4) / 4)).to(own_dtype)
        expected[f"layers.{n}.class_"] = torch.eye(4, dtype=dtype)
    torch.testing.assert_close(dict(model.named_buffers(remove_duplicate=False)), expected, rtol=0, atol=0)


def assert_parameters_are_right(parameters, dtype):
    expected = {key: (torch.float32 if "scale" in key else dtype, key not in FROZEN) for key in KEYS}
    assert {key: (each.dtype, each.requires_grad) for key, each in parameters} == expected


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float64"])
def test_the_constructor_and_the_file(tmp_path, dtype):
    plan = planned(SPEC, dtype=dtype)
    model, stored = eager(plan, tmp_path), weights(plan, tmp_path)
    assert set(model.state_dict()) == set(stored) == KEYS
    assert plan.portable
    assert_buffers_are_right(model, getattr(torch, dtype))
    assert_parameters_are_right(model.named_parameters(), getattr(torch, dtype))
    assert torch.equal(stored["layers.0.scale"], weights(planned(SPEC), tmp_path)["layers.0.scale"])
    model(torch.ones(1, 3, 4, dtype=getattr(torch, dtype))).sum().backward()
    assert {key for key, each in model.named_parameters() if each.grad is None} == FROZEN


def test_a_buffer_is_computed_alike_on_meta_under_autocast_and_in_another_default_dtype():
    plan, product = planned(SPEC), {"name": "formula", "expr": "full([1, 1], 1.001) @ ones([1, 1])"}
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("meta"), torch.autocast("cpu"):
            model, other = (
                module_of(plan),
                module_of(planned(holding("Buffer", product, shape=[1, 1], persistent=False))),
            )
        assert torch.get_default_dtype() is torch.bfloat16
    finally:
        torch.set_default_dtype(torch.float32)
    assert all(each.is_meta for each in model.parameters())
    assert_buffers_are_right(model, torch.float32)
    assert torch.equal(other.t, torch.tensor([[1.001]]))
    assert_buffers_are_right(model.bfloat16(), torch.bfloat16, torch.bfloat16)


def test_a_checkpoint_may_have_the_buffers_or_lack_them(tmp_path):
    trained = {key: each + 1 for key, each in weights(planned(SPEC), tmp_path).items()}
    for more in ({}, {"offset": torch.ones(4), "layers.0.class": torch.ones(9), "same": torch.zeros(4)}):
        save_file(trained | more, tmp_path / "trained.safetensors")
        checkpoint = Checkpoint("sha256:0", tmp_path / "trained.safetensors")
        built = build(planned(SPEC), "safetensors", tmp_path, checkpoint=checkpoint)
        assert built.warnings == []
        torch.testing.assert_close(load_file(built.path), trained, rtol=0, atol=0)


def test_the_digest_covers_an_unstored_buffers_values():
    specs = [holding("Buffer", init, shape=[2], persistent=flag) for init in (1, 2) for flag in (True, False)]
    assert len({plan_digest(planned(each)) for each in specs}) == 4


def test_mistakes():
    assert told(holding("Parameter", shape=[2], dtype="int64")) == [
        "invalid-param: node t (Parameter) has dtype 'int64', which cannot be trained"
    ]
    assert told(SPEC, overrides={"same.persistent": True}) == [
        "invalid-sharing: node same (Buffer) ties weight, a [4] buffer, to offset, a [4] non-persistent buffer"
    ]


@pytest.mark.integration
@pytest.mark.parametrize(
    ("format_name", "dtype"),
    [("torchscript", "bfloat16"), ("pt2", "bfloat16"), ("onnx", "float16"), ("onnx", "float32")],
)
def test_compiled_formats(tmp_path, format_name, dtype):
    plan, torch_dtype = planned(SPEC, dtype=dtype), getattr(torch, dtype)
    path = build(plan, format_name, tmp_path).path
    loaded, model = LOADERS[format_name](path), eager(plan, tmp_path)
    for shape in ((1, 1, 4), (3, 300, 4)):
        assert_agrees(loaded, model, [torch.randn(shape, dtype=torch_dtype)], 1e-2 if dtype == "float16" else 1e-4)
    if format_name != "onnx":
        assert_parameters_are_right(loaded.named_parameters(), torch_dtype)
    if format_name == "pt2":
        assert set(torch.export.load(path).state_dict) == KEYS


@pytest.mark.integration
def test_load_and_fill(kiln, tmp_path):
    spec, formats = document(SPEC).content, ["python", "recipe", "torchscript"]
    (tmp_path / "spec.yaml").write_bytes(spec)
    manifest = kiln.compile(tmp_path / "spec.yaml", formats=formats, dtype="bfloat16", output=tmp_path / "out").manifest
    assert (manifest.portable, manifest.frozen_parameter_count) == (True, 32)
    assert manifest.computed_tensors == ["layers.0.rope.inv_freq", "layers.1.rope.inv_freq"]
    assert {each.name: each.frozen for each in manifest.tensors} == {key: key in FROZEN for key in KEYS}
    stored = weights(planned(SPEC, dtype="bfloat16"), tmp_path)
    constructor = runpy.run_path(str(tmp_path / "out/model.py"))["Model"]

    def on_meta():
        with torch.device("meta"):
            return constructor()

    def wiped(model):
        for each in model.to_empty(device="cpu").buffers():
            each.fill_(7)
        return model

    lazy = kiln.load(manifest, device="meta")
    empty = [copy.deepcopy(lazy), wiped(pickle.loads(pickle.dumps(lazy))), lazy.to("meta"), on_meta(), wiped(on_meta())]
    for model in empty:
        kiln.fill(model, manifest)
    for model in (kiln.load(manifest), *empty):
        assert_buffers_are_right(model, torch.bfloat16)
        assert_parameters_are_right(model.named_parameters(), torch.bfloat16)
        torch.testing.assert_close(model.state_dict(), stored, rtol=0, atol=0)
    scripted, x = torch_compat.load(tmp_path / "out/model.pt"), torch.randn(2, 5, 4).bfloat16()
    for each in scripted.parameters():
        each.data.zero_()
    kiln.fill(scripted, manifest)
    assert_agrees(scripted, empty[0], [x])


@pytest.mark.integration
@pytest.mark.parametrize("formats", [["python", "recipe"], ["python", "safetensors"]])
def test_a_client_gets_computed_and_literal_weights(kiln, tmp_path, formats):
    example = EXAMPLES / "computed_weights.yaml"
    manifest = kiln.compile(example, formats=formats, dtype="bfloat16", seed=3, output=tmp_path / "out").manifest
    assert not manifest.portable
    assert manifest.computed_tensors == ["mel_filters", "project.weight", "positions", "dt_bias", "A_log"]
    model, expected = kiln.load(manifest), weights(planned(example, dtype="bfloat16"), tmp_path, seed=3)
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)
    features, decay = model(torch.rand(2, 7, 201).bfloat16())
    assert (features.dtype, decay.dtype, features.isfinite().all()) == (torch.bfloat16, torch.float32, True)


@pytest.mark.integration
def test_a_client_that_does_not_know_an_initialiser_reads_it_from_the_server(kiln, tmp_path, monkeypatch):
    manifest = kiln.compile(EXAMPLES / "computed_weights.yaml", formats=["recipe"], output=tmp_path).manifest
    monkeypatch.setattr("modelkiln.weights.recipe._read_initialiser", lambda message: None)
    read = kiln.read_tensors(manifest, {"mix.weight": (slice(2, 5), slice(1, 9)), "limits": None})
    assert torch.equal(read["mix.weight"], torch.eye(64)[2:5, 1:9])
    assert torch.equal(read["limits"], torch.tensor([0.001, 0.999]))


def test_a_parameter_is_empty_only_on_purpose(tmp_path):
    assert "should be at least 1" in told(holding("Parameter", shape=[3, 0]))[0]
    assert "too large" in told(holding("Parameter", shape=[2**40, 0, 2**40], allow_empty=True))[0]
    plan = planned(holding("Parameter", "kaiming_normal", shape=[3, 0], allow_empty=True))
    assert weights(plan, tmp_path)["t"].shape == module_of(plan).t.shape == (3, 0)
