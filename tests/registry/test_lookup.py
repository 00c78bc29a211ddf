import json
import subprocess
import sys

import pytest

from modelkiln_service.diagnostics import Problem
from modelkiln_service.registry import ROLES
from tests.support import REGISTRY


@pytest.mark.parametrize(
    ("name", "role", "identity"),
    [
        ("Linear", None, "Linear@1"),
        ("Linear@1", None, "Linear@1"),
        ("Linear", "mlp", "Linear@1"),
        ("linear", None, "mlp/linear@1"),
        ("identity", "norm", "norm/identity@1"),
        ("activation/identity", "norm", "activation/identity@1"),
        ("swiglu", "norm", "feedforward/swiglu@1"),
        ("torch_module", "norm", "norm/torch_module@1"),
        ("nexuml.TokenPool", None, "nexuml.TokenPool@1"),
        ("tiny_gpt", None, "tiny_gpt@1"),
    ],
)
def test_what_a_name_means(name, role, identity):
    assert REGISTRY.find(name, role).identity == identity


@pytest.mark.parametrize("name", ["", "@", "/", "norm/swiglu", "nowhere/relu", "../presets/llama", "Linear\0"])
def test_what_means_nothing(name):
    assert REGISTRY.find(name) is None


def test_a_name_that_two_roles_have_must_be_qualified():
    with pytest.raises(Problem) as caught:
        REGISTRY.find("identity")
    assert caught.value.hint == "write activation/identity or norm/identity"


def test_every_record_is_found_by_its_identity_and_has_a_schema():
    records = REGISTRY.records()
    assert {record.role for record in records} == {None, *ROLES}
    for record in records:
        assert REGISTRY.find(record.identity) is record
        assert json.loads(json.dumps(record.schema()))["type"] == "object"


def test_plain_layers_need_no_library_file_no_entry_point_and_no_torch():
    script = """
import sys
from modelkiln_service.registry import Registry
opened = []
sys.addaudithook(lambda event, details: opened.append(str(details[0])) if event == "open" else None)
registry = Registry()
registry.refresh()
assert registry.find("Linear")
print([name for name in opened if name.endswith((".yaml", "entry_points.txt"))])
registry.records()
print([name for name in ("torch", "transformers", "torch_geometric") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["[]", "[]"]
