"""Checkpoints of several files going in, files of any tensors coming out, and the messages for many keys."""

import re
from itertools import product
from random import Random

import pytest
import torch
from safetensors.torch import load_file, save_file

from modelkiln_service.backends.safetensors import write_file
from modelkiln_service.diagnostics import Code, DiagnosticError
from modelkiln_service.spec.key_patterns import key_pattern
from modelkiln_service.spec.key_rules import read_key_rules
from modelkiln_service.weights.checkpoint import Checkpoint, CheckpointFile
from modelkiln_service.weights.folding import folded
from modelkiln_service.weights.saving import saved_tensors
from modelkiln_service.weights.sources import Sources
from tests.backends.support import LOADERS, Folder, build, weights
from tests.weights.support import chain, linear, parameters

STACKED = {"from": "experts.{e}.w", "to": "stacked", "steps": [{"stack": "e"}]}


@pytest.fixture
def sharded(tmp_path):
    def save_in_three_files(tensors, rules=(), ignore=(), **options):
        files = [CheckpointFile(name, path=tmp_path / name) for name in "abc"]
        for number, file in enumerate(files):
            save_file(dict(list(tensors.items())[number::3]), file.path)
        patterns = tuple(map(key_pattern, ignore))
        return Checkpoint(listed=tuple(files), rules=read_key_rules(rules), ignore=patterns, **options)

    return save_in_three_files


def layers(count, width=8):
    return {
        f"layers.{number}.{name}": torch.zeros(shape)
        for number in range(count)
        for name, shape in (("weight", (width, 8)), ("bias", (width,)))
    }


def refusal(checkpoint, plan=None):
    with pytest.raises(DiagnosticError) as caught:
        Sources(plan or chain(linear("layers", 8, repeat=32)), 0, checkpoint)
    return caught.value.diagnostics


@pytest.mark.parametrize("format_name", ["torchscript", pytest.param("pt2", marks=pytest.mark.integration)])
def test_a_compiled_format_holds_tensors_made_from_several_files(tmp_path, sharded, format_name):
    theirs, inputs = torch.nn.Linear(8, 4), torch.randn(3, 8)
    rows = {f"module.rows.{number}": row.clone() for number, row in enumerate(theirs.weight.data)}
    rule = {"from": "rows.{r}", "to": "fc.weight", "steps": [{"stack": "r"}]}
    checkpoint = sharded(rows | {"module.fc.bias": theirs.bias.data}, [rule])
    built = build(chain(linear("fc", 4)), format_name, tmp_path, checkpoint=checkpoint)
    torch.testing.assert_close(LOADERS[format_name](built.path)(inputs), theirs(inputs))


@pytest.mark.parametrize("key", ["module.old", "_layers.old", "dense/kernel"])
def test_a_rule_may_name_what_would_otherwise_be_dropped_from_a_key(tmp_path, sharded, key):
    checkpoint = sharded({key: (trained := torch.randn(3))}, [{"from": key, "to": "new"}])
    assert torch.equal(weights(parameters(new=([3], "zeros")), tmp_path, checkpoint=checkpoint)["new"], trained)


def test_keys_that_renames_join_must_be_equal(tmp_path, sharded):
    plan, trained, renames = parameters(w=([3], "zeros")), torch.randn(3), (("ema.", ""),)
    checkpoint = sharded({"w": trained, "ema.w": trained.clone()}, renames=renames)
    assert torch.equal(weights(plan, tmp_path, checkpoint=checkpoint)["w"], trained)
    (error,) = refusal(sharded({"w": trained, "ema.w": -trained}, renames=renames), plan)
    assert error.message == "w and ema.w are one tensor in the model, and differ in the checkpoint"


def test_several_files_are_written_from_one_match_with_its_overflow_warning(tmp_path, sharded):
    experts = {f"experts.{number}.w": torch.randn(5, 3) * 10**number for number in range(7)}
    plan, output = parameters("float16", stacked=([7, 5, 3], "zeros")), Folder(tmp_path)
    sources, saved = (
        Sources(plan, 0, sharded(experts, [STACKED])),
        saved_tensors(read_key_rules([STACKED]), plan.tensors),
    )
    write_file(output, "first", saved[:2], sources, threads=2)
    assert not sources.warnings
    write_file(output, "second", saved[2:], sources, threads=2)
    written = load_file(tmp_path / "first") | load_file(tmp_path / "second")
    torch.testing.assert_close(written, {key: each.half() for key, each in experts.items()}, rtol=0, atol=0)
    assert [each.code for each in sources.warnings] == [Code.CHECKPOINT_OVERFLOW]


def test_a_tensor_that_torch_makes_is_the_same_in_every_file_that_has_a_part(tmp_path):
    plan, output = parameters(stacked=([2, 4, 4], "orthogonal")), Folder(tmp_path)
    sources = Sources(plan, 0)
    for tensor in saved_tensors(read_key_rules([STACKED]), plan.tensors):
        write_file(output, tensor.name, [tensor], sources, threads=1)
    parts = [load_file(path)[path.name] for path in output.files]
    assert torch.equal(torch.stack(parts), weights(plan, tmp_path)["stacked"])


def test_mismatches_are_folded_by_pattern(sharded):
    assert [each.message for each in refusal(sharded(layers(30, width=4)))] == [
        "layers.{0..29}.weight is float32[8, 8] in the model, and float32[4, 8] in the checkpoint",
        "layers.{0..29}.bias is float32[8] in the model, and float32[4] in the checkpoint",
        "the checkpoint lacks 4 tensors: layers.{30,31}.weight, layers.{30,31}.bias",
    ]


@pytest.mark.parametrize(
    ("extra", "patterns"),
    [
        (["layers.32.weight", "layers.32.bias"], ["layers.32.*"]),
        ([f"layers.{number}.ema.weight" for number in range(32)], ["layers.*.ema.*"]),
        ([f"optimizer.state.{number}.step" for number in range(9)], ["optimizer.*"]),
    ],
)
def test_the_hint_for_extra_keys_gives_patterns_that_drop_them(sharded, extra, patterns):
    trained = layers(32) | {key: torch.zeros(1) for key in extra}
    (error,) = refusal(sharded(trained))
    assert re.findall("--ignore '(.*?)'", error.hint) == patterns
    assert not Sources(chain(linear("layers", 8, repeat=32)), 0, sharded(trained, ignore=patterns)).warnings


def test_what_rules_make_and_the_model_lacks_is_named_by_the_files_keys(sharded):
    trained = layers(32) | {f"experts.{number}.w": torch.zeros(2) for number in range(4)}
    (error,) = refusal(sharded(trained, [STACKED], ignore=["experts"]))
    assert error.message == "the model has no place for 4 tensors: experts.{0..3}.w"
    (wider,) = re.findall("'([^']*)' matches experts", error.notes[0])
    Sources(chain(linear("layers", 8, repeat=32)), 0, sharded(trained, ignore=[wider]))


def expanded(pattern):
    def values(part):
        runs = (run.split("..") for run in part.strip("{}").split(","))
        return [str(number) for run in runs for number in range(int(run[0]), int(run[-1]) + 1)]

    pieces = [values(each) if each.startswith("{") else [each] for each in re.split(r"(\{.*?\})", pattern)]
    return ["".join(each) for each in product(*pieces)]


def test_folded_patterns_stand_for_exactly_their_keys():
    dice = Random(0)
    every = [f"h.{layer}.e.{expert}.{name}" for layer in range(5) for expert in range(12) for name in ("w1", "07")]
    for count in (1, 5, 60, 118, 120):
        keys = dice.sample(every, count)
        assert sorted(key for pattern in folded(keys).split(", ") for key in expanded(pattern)) == sorted(keys)


def test_keys_that_do_not_fold_are_cut_short():
    assert folded([f"w{number}" for number in range(5000)]).endswith("w15, and 4,984 more")


def test_legacy_keys_and_scales_in_another_file_need_no_rule(tmp_path, sharded):
    plan, gamma = chain(linear("fc", 4), {"id": "LayerNorm", "type": "LayerNorm"}), torch.randn(4)
    values = torch.randn(4, 8).to(torch.float8_e4m3fn)
    trained = {"fc.weight": values, "fc.weight_scale_inv": torch.full((1, 1), 3.0), "fc.bias": torch.zeros(4)}
    trained |= {"LayerNorm.gamma": gamma, "LayerNorm.beta": -gamma, "embeddings.position_ids": torch.arange(4)[None]}
    loaded = weights(plan, tmp_path, checkpoint=sharded(trained))
    assert torch.equal(loaded["fc.weight"], values.float() * 3)
    assert torch.equal(loaded["LayerNorm.weight"], gamma)
