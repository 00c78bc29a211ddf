"""Compiling with trained weights: files as torch and safetensors really write them, and files that are wrong."""

import json
import pickle
import random
import struct
from itertools import pairwise

import pytest
import safetensors.torch
import torch
from mlnode import MLnodeModel
from safetensors.torch import save, save_file, save_model

from modelkiln_service.diagnostics import Code, DiagnosticError
from modelkiln_service.weights.checkpoint import Checkpoint
from modelkiln_service.weights.header import read_header
from tests.backends.support import build, eager, weights
from tests.support import planned
from tests.weights.support import chain, linear, parameters, tied

FLOATS = ["float32", "bfloat16", "float16", "float64"]


@pytest.fixture
def saved(tmp_path):
    def save_as_checkpoint(tensors, **options):
        save_file(tensors, tmp_path / "trained.safetensors")
        return Checkpoint("sha256:0", tmp_path / "trained.safetensors", **options)

    return save_as_checkpoint


def told(diagnostics):
    return [(each.message, each.hint) for each in diagnostics]


def refusal(plan, folder, checkpoint):
    with pytest.raises(DiagnosticError) as caught:
        build(plan, "safetensors", folder, checkpoint=checkpoint)
    assert {each.code for each in caught.value.diagnostics} == {Code.CHECKPOINT_MISMATCH}
    return told(caught.value.diagnostics)


@pytest.mark.parametrize("target", FLOATS)
@pytest.mark.parametrize("source", FLOATS)
def test_values_are_converted_as_torch_converts_them(tmp_path, saved, source, target):
    trained = {"p": (torch.randn(300_001, dtype=torch.float64) * 30_000).to(getattr(torch, source))}
    loaded = weights(parameters(target, p=([300_001], "normal")), tmp_path, checkpoint=saved(trained), threads=2)
    # From float64 to 16 bits we round by way of float32, as torch 2.13 does, so that the bytes never change.
    exact = trained["p"] if target == "float64" else trained["p"].float()
    assert torch.equal(loaded["p"], exact.to(getattr(torch, target)))


@pytest.mark.parametrize("format_name", ["safetensors", "torchscript"])
def test_a_value_that_overflows_the_dtype_gets_a_warning(tmp_path, saved, format_name):
    plan = parameters("float16", large=([2], "zeros"), mask=([2], "zeros"))
    trained = {"large": torch.tensor([1.0, -70_000]), "mask": torch.tensor([65_504, -torch.inf])}
    (warning,) = build(plan, format_name, tmp_path, checkpoint=saved(trained)).warnings
    assert (
        warning.message == "the checkpoint has values too large for float16, which became infinite, in 1 tensor: large"
    )


def test_every_mismatch_is_listed(tmp_path, saved):
    trained = {
        "a.weight": torch.zeros(8, 4),
        "a.bias": torch.zeros(4, dtype=torch.int64),
        "b.weight": torch.zeros(2, 4),
        "step": torch.zeros(()),
        "ema": torch.zeros(9),
    }
    assert refusal(chain(linear("a", 4), linear("b", 2), linear("c", 1)), tmp_path, saved(trained)) == [
        (
            "a.weight is float32[4, 8] in the model, and float32[8, 4] in the checkpoint",
            "the checkpoint has it transposed",
        ),
        ("a.bias is float32[4] in the model, and int64[4] in the checkpoint", ""),
        (
            "the checkpoint lacks 3 tensors: b.bias, c.weight, c.bias",
            "only for layers that are meant to be new, use --partial, which leaves them random",
        ),
        ("the model has no place for 2 tensors: ema, step", "if they are not needed, use --ignore ema --ignore step"),
    ]


def test_a_wrong_prefix_is_pointed_out_and_can_be_renamed(tmp_path, saved):
    plan = chain(linear("fc", 4))
    trained = {"module.head.weight": torch.randn(4, 8), "module.head.bias": torch.randn(4)}
    hint = "if module.head.bias is fc.bias, rename the prefix 'module.head.' to 'fc.'"
    assert refusal(plan, tmp_path, saved(trained))[-1][1] == hint
    loaded = weights(plan, tmp_path, checkpoint=saved(trained, renames=(("module.head.", "fc."), ("module.", ""))))
    assert torch.equal(loaded["fc.weight"], trained["module.head.weight"])


@pytest.mark.parametrize(
    "prefix", ["module.fc.", "_orig_mod.fc.", "_orig_mod.module.fc.", "module.fc._checkpoint_wrapped_module._orig_mod."]
)
def test_what_torchs_wrappers_add_to_keys_is_dropped(tmp_path, saved, prefix):
    trained = {f"{prefix}weight": torch.randn(4, 8), f"{prefix}bias": torch.randn(4)}
    loaded = weights(chain(linear("fc", 4)), tmp_path, checkpoint=saved(trained))
    assert torch.equal(loaded["fc.weight"], trained[f"{prefix}weight"])


def test_the_rename_that_suits_most_keys_is_suggested(tmp_path, saved):
    trained = {"aux.bias": torch.zeros(4), "model.fc.weight": torch.zeros(4, 8), "model.fc.bias": torch.zeros(4)}
    hint = refusal(chain(linear("fc", 4)), tmp_path, saved(trained | {"a_step": torch.zeros(())}))[-1][1]
    assert hint == "if model.fc.bias is fc.bias, rename the prefix 'model.' to ''"


def test_a_second_copy_under_module_is_not_taken_for_the_model(tmp_path, saved):
    trained = {"fc.weight": torch.randn(4, 8), "module.fc.weight": torch.randn(4, 8)}
    loaded = weights(chain(linear("fc", 4)), tmp_path, checkpoint=saved(trained, partial=True))
    assert torch.equal(loaded["fc.weight"], trained["fc.weight"])


@pytest.mark.parametrize(("count", "expected"), [(None, 0), (torch.tensor(7.0).half(), 7), (torch.tensor([7]), 7)])
def test_a_batch_norms_count_of_steps_may_be_absent_or_cast(tmp_path, saved, count, expected):
    trained = {f"norm.{name}": torch.rand(8) for name in ("weight", "bias", "running_mean", "running_var")}
    trained |= {} if count is None else {"norm.num_batches_tracked": count}
    loaded = weights(chain({"id": "norm", "type": "BatchNorm1d"}), tmp_path, checkpoint=saved(trained))
    assert loaded["norm.num_batches_tracked"].tolist() == expected


def test_a_partial_load_seeds_the_rest_and_says_so(tmp_path, saved):
    plan = chain(linear("body", 4), linear("head", 2))
    trained = {"body.weight": torch.randn(4, 8), "head.weight": torch.randn(9, 4), "other": torch.zeros(1)}
    options = {"checkpoint": saved(trained, partial=True), "seed": 7}
    expected = weights(plan, tmp_path, seed=7) | {"body.weight": trained["body.weight"]}
    torch.testing.assert_close(weights(plan, tmp_path, **options), expected, rtol=0, atol=0)
    warnings = build(plan, "safetensors", tmp_path, **options).warnings
    assert {each.code for each in warnings} == {Code.CHECKPOINT_PARTIAL}
    untrained = "not loaded: the model has untrained values there, as in a new random layer"
    assert told(warnings) == [
        ("head.weight is float32[2, 4] in the model, and float32[9, 4] in the checkpoint", untrained),
        ("the checkpoint lacks 2 tensors: body.bias, head.bias", untrained),
        ("the model has no place for 1 tensor: other", "they were ignored"),
    ]


def test_a_partial_load_of_nothing_is_refused(tmp_path, saved):
    assert refusal(chain(linear("fc", 4)), tmp_path, saved({"other": torch.zeros(1)}, partial=True))


@pytest.mark.parametrize("keys", [["embed.weight"], ["head.weight"], ["embed.weight", "head.weight"]])
def test_a_tied_tensor_is_found_under_any_of_its_keys(tmp_path, saved, keys):
    table = torch.randn(11, 4)
    checkpoint = saved({key: table.clone() for key in keys} | {"head.bias": torch.zeros(11)})
    assert torch.equal(weights(tied(), tmp_path, checkpoint=checkpoint)["embed.weight"], table)


def test_a_partial_load_ignores_a_misshapen_copy_of_a_tied_tensor(tmp_path, saved):
    trained = {"embed.weight": torch.randn(11, 4), "head.weight": torch.randn(9, 4), "head.bias": torch.zeros(11)}
    assert refusal(tied(), tmp_path, saved(trained))
    checkpoint = saved(trained, partial=True)
    assert torch.equal(weights(tied(), tmp_path, checkpoint=checkpoint)["embed.weight"], trained["embed.weight"])
    warnings = build(tied(), "safetensors", tmp_path, checkpoint=checkpoint).warnings
    assert told(warnings) == [("the model has no place for 1 tensor: head.weight", "they were ignored")]


def test_tensors_that_the_model_ties_must_be_equal(tmp_path, saved):
    trained = {"embed.weight": torch.randn(11, 4), "head.weight": torch.randn(11, 4), "head.bias": torch.zeros(11)}
    ((message, _),) = refusal(tied(), tmp_path, saved(trained))
    assert message == "embed.weight and head.weight are one tensor in the model, and differ in the checkpoint"


@pytest.mark.parametrize("writer", ["modelkiln", "save_model"])
def test_aliases_in_the_file_fill_a_model_without_the_tie(tmp_path, writer):
    path = build(tied(), "safetensors", tmp_path).path
    if writer == "save_model":
        save_model(eager(tied(), tmp_path), path)
    embed = {"id": "embed", "type": "Embedding", "params": {"num_embeddings": 11, "embedding_dim": 4}}
    untied = chain(embed, linear("head", 11), input_dtype="int64")
    loaded = weights(untied, tmp_path, checkpoint=Checkpoint("sha256:0", path), seed=1)
    assert torch.equal(loaded["head.weight"], weights(tied(), tmp_path)["embed.weight"])


def test_mlnodes_keys_are_recognised_with_ids_that_were_renamed(tmp_path, saved):
    def graph(*nodes):
        edges = [{"source": a["id"], "target": b["id"]} for a, b in pairwise(nodes)]
        return {"nodes": list(nodes), "edges": edges, "output_node": nodes[-1]["id"]}

    x, square = {"id": "x", "type": "Input"}, {"type": "Linear", "params": {"in_features": 4, "out_features": 4}}
    block = {"input_node": "x"} | graph(x, {"id": "my fc", **square})
    nodes = ({"id": "class", **square}, {"id": "b", "type": "Block", "block": block})
    document = graph(x, *nodes, {"id": "c", "type": "custom", "layer": "Inner"}) | {
        "mlnode_schema_version": "1.1",
        "input_shape": ["B", 4],
        "custom_layers": {"Inner": graph(x, {"id": "fc", **square})},
    }
    theirs, inputs = MLnodeModel.from_dict(document).build(), torch.randn(3, 4)
    ours = eager(planned(document), tmp_path, checkpoint=saved(theirs.state_dict()))
    torch.testing.assert_close(ours(inputs), theirs(inputs))


def with_header(fields, data=b""):
    text = json.dumps(fields).encode()
    return struct.pack("<Q", len(text)) + text + data


def entry(shape, offsets):
    return {"dtype": "U8", "shape": shape, "data_offsets": offsets}


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "it is empty"),
        (b"weights", "it has no header"),
        (pickle.dumps({"w": [1.0]}), "it is a pickle, as torch.save writes, and pickles are never loaded"),
        (b"version https://git-lfs.github.com/spec/v1\n", "it is a Git LFS pointer"),
        (b'{\n  "metadata": {}}', "it is JSON"),
        (save({"w": torch.zeros(4)})[:20], "it ends within its header"),
        (save({"w": torch.zeros(4)})[:-1], "its header describes 80 bytes, and it has 79"),
        (struct.pack("<Q", 2) + b"{\xff", "its header is not JSON"),
        (with_header({"w": entry([-1], [0, 1])}), "the entry of tensor 'w' is malformed"),
        (with_header({"w": entry([2**40], [0, 1])}, b"1"), "the offsets of tensor 'w' do not fit its shape"),
        (
            with_header({"a": entry([1], [0, 1]), "b": entry([1], [0, 1])}, b"1"),
            "tensor 'b' does not start where the one before it ends",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_refused_with_the_reason(tmp_path, content, reason):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(DiagnosticError) as caught:
        read_header(tmp_path / "file")
    assert str(caught.value) == f"the checkpoint is not a safetensors file: {reason}"


def test_the_hint_for_a_pickle_converts_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save(eager(tied(), tmp_path).state_dict(), "model.pt")
    with pytest.raises(DiagnosticError) as caught:
        read_header(tmp_path / "model.pt")
    _, _, program = caught.value.diagnostics[0].hint.partition(": ")
    exec(program, {"torch": torch, "safetensors": safetensors, "FILE": "model.pt"})
    assert read_header(tmp_path / "model.safetensors").tensors.keys() == {"embed.weight", "head.weight", "head.bias"}


def test_a_dtype_that_cannot_be_read_matters_only_where_it_is_needed(tmp_path, saved):
    plan, odd = parameters("float32", w=([2], "zeros")), torch.zeros(2, dtype=torch.complex64)
    with pytest.raises(DiagnosticError, match="tensor 'w' has the dtype 'C64', which cannot be read"):
        build(plan, "safetensors", tmp_path, checkpoint=saved({"w": odd}))
    trained = {"w": torch.randn(2), "rotations": odd}
    assert refusal(plan, tmp_path, saved(trained))[0][0] == "the model has no place for 1 tensor: rotations"
    assert torch.equal(weights(plan, tmp_path, checkpoint=saved(trained, partial=True))["w"], trained["w"])


def test_a_damaged_header_is_refused_or_stays_within_the_file(tmp_path):
    whole = save({"a": torch.zeros(2, 3), "b": torch.zeros(5)}, {"modelkiln": '{"aliases":{"c":"a"}}'})
    path, dice, accepted = tmp_path / "damaged.safetensors", random.Random(0), 0
    for position in range(len(whole)):
        content = whole[:position] + dice.randbytes(dice.randint(1, 2)) + whole[position + 1 :]
        path.write_bytes(content)
        try:
            tensors = read_header(path).tensors
        except DiagnosticError as error:
            assert error.diagnostics[0].code is Code.INVALID_CHECKPOINT
        else:
            assert max(stored.offset_bytes + stored.size_bytes for stored in tensors.values()) == len(content)
            accepted += 1
    assert accepted >= 10
