import json
import runpy

import jsonschema
import pytest

from modelkiln_service.limits import Limits
from modelkiln_service.spec.findings import Findings
from modelkiln_service.spec.syntax import parse
from tests.spec.helpers import SEEDS
from tests.support import EXAMPLES, ROOT, document

SCHEMA = ROOT / "docs" / "modelkiln.schema.json"
LIBRARY = ROOT / "service" / "modelkiln_service" / "catalog" / "library"


def mistakes(source):
    data, _ = parse(document(source), Findings(Limits()))
    return [error.json_path for error in jsonschema.Draft7Validator(json.loads(SCHEMA.read_text())).iter_errors(data)]


def test_the_schema_is_fresh(capsys):
    runpy.run_path(str(ROOT / "scripts" / "generate-spec-schema"))
    assert capsys.readouterr().out == SCHEMA.read_text(), (
        "run scripts/generate-spec-schema > docs/modelkiln.schema.json"
    )
    jsonschema.Draft7Validator.check_schema(json.loads(SCHEMA.read_text()))


@pytest.mark.parametrize(
    "path", [SEEDS / "everything.yaml", *EXAMPLES.glob("*.yaml"), *LIBRARY.rglob("*.yaml")], ids=lambda path: path.name
)
def test_our_own_files_meet_the_schema(path):
    assert mistakes(path) == []


def test_the_schema_catches_slips():
    nodes = [{"type": "Linear", "params": {"out_feature": 1}}, {"expr": "x", "input": "x"}, {"id": "a"}]
    assert mistakes({"modelkiln": 1, "nodes": nodes}) == ["$.nodes[0].params", "$.nodes[1]", "$.nodes[2]"]
