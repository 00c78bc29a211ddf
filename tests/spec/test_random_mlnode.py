"""Random MLnode files, judged by mlnode. MODELKILN_TEST_CASES sets how many."""

import json
import os
import random

import pytest
from mlnode import MLnodeModel
from mlnode.blocks import BlockRegistry
from mlnode.schema.models import BlockDefinition

from modelkiln_service.plan.digest import plan_digest
from modelkiln_service.plan.flatten import flatten
from modelkiln_service.spec.writing import write_spec
from tests.spec.helpers import read
from tests.spec.peer import assert_same_as_mlnode
from tests.spec.random_mlnode import RandomFile
from tests.support import document, planned

SEEDS = range(int(os.environ.get("MODELKILN_TEST_CASES", "20")))


def drawn(seed):
    """A random file, its blocks for mlnode, our reading of it, and whether mlnode can be its judge."""
    file, registry = RandomFile(random.Random(seed)), BlockRegistry()
    for name, body in file.blocks.items():
        registry.register(name, BlockDefinition(**body))
    reading = read(file.model, *(document(body, f"{name}.json") for name, body in file.blocks.items()))
    # mlnode refuses a block that opens with labelled attention.
    judged = not reading.diagnostics and MLnodeModel.from_dict(file.model, block_registry=registry).validate().valid
    return file, registry, reading, judged


def test_mlnode_judges_most_random_files():
    assert sum(drawn(seed)[-1] for seed in SEEDS) >= len(SEEDS) // 2


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_file_is_read_and_written_as_mlnode_runs_it(seed):
    file, registry, reading, judged = drawn(seed)
    assert {diagnostic.code for diagnostic in reading.diagnostics} <= {"operand-order"}
    plan = planned(reading.spec)
    if judged:
        assert_same_as_mlnode(plan, file.model, block_registry=registry)
    written = json.loads(write_spec(flatten(plan, with_shapes=True), "mlnode", regroup=True).content)
    assert_same_as_mlnode(plan, written)
    assert plan_digest(planned(written)) == plan_digest(plan)
