import subprocess
import sys

from tests.support import ROOT


def test_the_table_of_functions_is_current():
    written = subprocess.check_output([sys.executable, ROOT / "scripts" / "generate-function-table"])
    assert written == (ROOT / "docs" / "formulas.md").read_bytes(), "save what scripts/generate-function-table prints"
