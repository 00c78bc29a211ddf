import json
import subprocess
import sys
from pathlib import Path

import pytest

from modelkiln_service.backends import FORMATS
from modelkiln_service.backends.job import BuildJob, Checkpoint
from modelkiln_service.limits import Limits
from tests.support import planned
from tests.weights.support import chain, linear

COMPILED = {"torchscript", "pt2", "onnx"}
WITH_WEIGHTS = {"safetensors", "sharded_safetensors", "huggingface", "recipe", *COMPILED}


def keys(plan=None, **options):
    job = BuildJob(plan or chain(linear("fc", 4)), Limits(), **options)
    return {name: json.dumps(each.key(job), sort_keys=True) for name, each in FORMATS.items()}


@pytest.mark.parametrize(
    ("change", "affected"),
    [
        (lambda: keys(threads=7), set()),
        (lambda: keys(seed=2**63), WITH_WEIGHTS),
        (lambda: keys(mode="train"), COMPILED),
        (lambda: keys(checkpoint=Checkpoint("sha256:1", Path())), WITH_WEIGHTS),
        (lambda: keys(chain(linear("fc", 5))), set(FORMATS)),
        (lambda: keys(chain(linear("fc", 4), dtype="bfloat16")), set(FORMATS)),
    ],
)
def test_a_key_changes_with_what_its_files_depend_on(change, affected):
    assert {name for name, key in change().items() if key != keys()[name]} == affected


def formulas(**texts):
    nodes = [{"id": name, "expr": text} for name, text in texts.items()]
    return planned({"modelkiln": 1, "inputs": {"x": {"shape": ["B", "T"]}}, "nodes": nodes})


def differing(one, other):
    return {name for name, key in keys(one).items() if key != keys(other)[name]}


def test_constraints_are_in_the_key_of_an_export():
    choice = "x * 3 if T > 8 else -x"
    long, longer = formulas(check="x[:, 3]", y=choice), formulas(check="x[:, 15]", y=choice)
    assert differing(long, longer) >= COMPILED
    assert differing(longer, formulas(y=choice)) >= COMPILED


def test_the_names_that_warnings_use_are_in_the_key_of_an_export():
    assert differing(formulas(**{"a-b": "-x", "y": "x"}), formulas(a_b="-x", y="x")) >= COMPILED


def test_a_checkpoint_counts_by_content_and_options_and_not_by_place():
    def key(*arguments):
        return keys(checkpoint=Checkpoint(*arguments))["safetensors"]

    plain = key("sha256:1", Path("a"))
    assert plain == key("sha256:1", Path("b"))
    others = key("sha256:2", Path("a")), key("sha256:1", Path("a"), (("a", "b"),)), key("sha256:1", Path("a"), (), True)
    assert len({plain, *others}) == 4


def test_the_front_process_can_use_the_table_without_torch_or_numpy():
    program = (
        "import sys, modelkiln_service.backends as backends, modelkiln_service.weights.header;"
        "print(sorted(backends.versions(['onnx'])), {'torch', 'numpy'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output == "['modelkiln', 'numpy', 'onnx', 'onnxruntime', 'onnxscript', 'torch'] set()\n"
