"""Runs the commands and examples in the README and docs/, a page at a time, against a real server.

A fence may say `title="file"`, to be saved under that name, or `tested-by="tests/..."`, where another test runs it.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^( *)```(\w*)([^\n]*)\n(.*?)^\1```$", re.DOTALL | re.MULTILINE)


def blocks(page):
    for indent, language, attributes, body in FENCE.findall(page.read_text()):
        yield language, dict(re.findall(r'([\w-]+)="([^"]*)"', attributes)), re.sub(f"(?m)^{indent}", "", body)


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", FENCE.sub("", page.read_text()))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def program_for(page):
    """One Python program, so that a page's blocks run in order and its Python blocks share their names."""
    lines = ["import pathlib as _pathlib, subprocess as _subprocess"]
    for number, (language, attributes, body) in enumerate(blocks(page)):
        is_spec = language == "yaml" and re.search(r"(?m)^modelkiln:", body) and re.search(r"(?m)^nodes:", body)
        name = attributes.get("title") or (f"example-{number}.yaml" if is_spec else None)
        if name:
            lines.append(f"_pathlib.Path({name!r}).parent.mkdir(parents=True, exist_ok=True)")
            lines.append(f"_pathlib.Path({name!r}).write_text({body!r})")
        if "tested-by" in attributes:
            continue
        if is_spec:
            body, language = f"modelkiln validate {name}", "sh"
        if language == "sh":
            lines.append(f"_subprocess.run(['bash', '-euo', 'pipefail', '-c', {body!r}], check=True)")
        elif language == "python" and not name:
            lines.append(body)
    return "\n".join(lines) if len(lines) > 1 else None


@pytest.mark.integration
@pytest.mark.parametrize("page", [page for page in PAGES if program_for(page)], ids=lambda page: page.name)
def test_the_examples_run(page, server_address, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples", ignore=shutil.ignore_patterns("node_modules"))
    (tmp_path / "page.py").write_text(program_for(page))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"MODELKILN_SERVER": server_address, "PATH": path, "XDG_CONFIG_HOME": str(tmp_path)}
    result = subprocess.run(
        [sys.executable, "page.py"], cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_points_only_at_what_exists(page):
    for language, attributes, body in blocks(page):
        assert language, "every fence names its language, so that none escapes being run"
        assert (ROOT / attributes.get("tested-by", ".").partition("::")[0]).exists()
        if language == "yaml":
            assert list(yaml.compose_all(body))
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", FENCE.sub("", page.read_text())):
        assert (target := page.parent / name if name else page).exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_the_readme_shows_a_real_diagnostic(kiln, tmp_path, monkeypatch):
    found = {language: body for language, _, body in blocks(ROOT / "README.md")}
    monkeypatch.chdir(tmp_path)
    Path("cnn.yaml").write_text(found["yaml"].replace("{out_features", "{in_features: 64, out_features"))
    assert [f"{error}\n" for error in kiln.validate("cnn.yaml").errors] == [found["text"]]


@pytest.mark.parametrize("page", ["docs/architecture.md", "CONTRIBUTING.md"])
def test_the_files_that_a_guide_to_the_code_names_exist(page):
    paths = re.findall(r"`(\w[\w.-]*(?:/[a-z_][\w.-]*)+)/?`", FENCE.sub("", (ROOT / page).read_text()))
    folders = [ROOT, ROOT / "service/modelkiln_service", ROOT / "tests/release"]
    assert len(paths) > 10
    assert [path for path in paths if not any((folder / path).exists() for folder in folders)] == []
