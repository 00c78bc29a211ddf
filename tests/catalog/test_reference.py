import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.mark.parametrize("page", ["layers", "diagnostics"])
def test_the_page_is_what_the_code_gives(page):
    command = [sys.executable, str(ROOT / "scripts" / "generate-reference"), page]
    fresh = subprocess.run(command, capture_output=True, check=True, encoding="utf-8").stdout
    advice = f"run scripts/generate-reference {page} > docs/{page}.md"
    assert (ROOT / "docs" / f"{page}.md").read_text("utf-8") == fresh, advice
