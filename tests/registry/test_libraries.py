"""Finding libraries, keeping their indexes, and noticing when they change or break."""

import json
import os
import site
import subprocess
import sys
import time

import pytest

from modelkiln_service.catalog.component import NeedsTorch
from modelkiln_service.diagnostics import Code, DiagnosticError, Problem
from modelkiln_service.registry import Registry, RegistrySettings
from modelkiln_service.weights.sources import Sources
from tests.registry.helpers import definition, error_of, in_slot, one_node, write
from tests.support import ROOT, analysed, planned

BLOCKS = """
    modelkiln: 1
    blocks:
      _Square: {nodes: [{expr: x * x}]}
      fourth: {role: activation, doc: The fourth power., nodes: [{type: _Square}, {type: _Square}]}
"""


def indexed(tmp_path, *folders, **options):
    registry = Registry(RegistrySettings(tmp_path / "cache", folders, **options))
    registry.index()
    return registry


def until_it_notices(registry):
    generation = registry.generation
    for _ in range(500):
        registry.refresh()
        if registry.generation != generation:
            return registry.index()
        time.sleep(0.01)
    raise AssertionError("the change was never noticed")


def counting_imports(log):
    return f"with open({str(log)!r}, 'a') as log: log.write('.')\n"


def test_a_library_is_imported_once_and_never_by_the_process_that_lists_it(tmp_path):
    folder = write(tmp_path / "a" / "counted.py", counting_imports(tmp_path / "log") + definition("counted"))
    settings = RegistrySettings(tmp_path / "cache", (folder,))
    assert Registry(settings).find("Linear").origin == "built-in"
    with pytest.raises(NeedsTorch):
        Registry(settings).find("counted")
    assert not Registry(settings).is_indexed()
    Registry(settings).index()
    assert Registry(settings).is_indexed()
    restarted = Registry(settings)
    restarted.index()
    assert restarted.find("counted").origin == str(folder)
    assert ((tmp_path / "log").read_text(), "counted" in sys.modules) == (".", False)


def test_a_damaged_index_is_made_again(tmp_path):
    folder = write(tmp_path / "a" / "one.py", definition("one"))
    indexed(tmp_path, folder)
    (record,) = (tmp_path / "cache").rglob("*.json")
    record.write_text(record.read_text().replace('"name": "one"', '"name": "two"'))
    assert indexed(tmp_path, folder).find("one")


def test_a_cache_that_cannot_be_written_costs_only_time(tmp_path):
    (tmp_path / "cache").touch()
    assert indexed(tmp_path, write(tmp_path / "a" / "one.py", definition("one"))).find("one")


def test_an_edit_changes_the_fingerprint_of_its_own_library_only(tmp_path):
    edited = write(tmp_path / "a" / "first.py", definition("old"))
    registry = indexed(tmp_path, edited, write(tmp_path / "b" / "second.py", definition("other")))
    before, stamp = registry.libraries(), (edited / "first.py").stat()
    # The same size and time, which would deceive Python's bytecode cache.
    subprocess.run([sys.executable, "-m", "compileall", "-q", str(edited)], check=True)
    write(edited / "first.py", definition("new"))
    os.utime(edited / "first.py", ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    until_it_notices(registry)
    assert (registry.find("old"), registry.find("new").name) == (None, "new")
    assert [now == then for now, then in zip(registry.libraries(), before, strict=True)] == [False, True]


def test_a_fingerprint_is_of_content_and_not_of_place_or_time(tmp_path):
    here, there = (indexed(tmp_path, write(tmp_path / name / "b.yaml", BLOCKS)) for name in ("here", "there"))
    assert here.libraries()[0].fingerprint == there.libraries()[0].fingerprint


def test_a_worker_that_imported_a_plugin_is_stale_once_it_changes(tmp_path):
    used = write(tmp_path / "a" / "goes_stale.py", definition("used"))
    unused = write(tmp_path / "b" / "never_used.py", definition("unused"))
    worker = Registry(RegistrySettings(tmp_path / "cache", (used, unused)), may_import=True)
    planned(one_node("used"), registry=worker)
    write(unused / "never_used.py", definition("unused", factor=2))
    worker.refresh()
    assert not worker.stale
    write(used / "goes_stale.py", definition("used", factor=2))
    worker.refresh()
    assert worker.stale


def test_a_worker_is_stale_once_another_folder_takes_the_place_of_one_that_it_imported(tmp_path):
    old, new = (write(tmp_path / f"v{n}" / "swapped.py", definition("swapped", factor=n)) for n in (1, 2))
    listing = tmp_path / "libraries.json"
    listing.write_text(json.dumps({"version": 1, "folders": [str(old)]}))
    worker = Registry(RegistrySettings(tmp_path / "cache", library_list=listing), may_import=True)
    planned(one_node("swapped"), registry=worker)
    write(old / "a_model.yaml", "modelkiln: 1")
    worker.refresh()
    assert not worker.stale
    listing.write_text(json.dumps({"version": 1, "folders": [str(new)]}))
    worker.refresh()
    assert worker.stale


def test_a_layer_that_cannot_be_made_when_its_weights_are_built_is_named(tmp_path, monkeypatch):
    source = definition("fickle").replace("return nn", "import os; return None if 'FICKLE' in os.environ else nn")
    worker = Registry(RegistrySettings(None, (write(tmp_path / "fickle.py", source),)), may_import=True)
    plan = planned(one_node("fickle"), registry=worker)
    monkeypatch.setenv("FICKLE", "1")
    with pytest.raises(DiagnosticError) as raised:
        list(Sources(plan, seed=0).parts(plan.tensors))
    (error,) = raised.value.diagnostics
    assert (error.code, error.message) == (Code.PLUGIN_FAILED, "node n made a NoneType, where an nn.Module is needed")


@pytest.mark.parametrize(
    ("source", "error"),
    [
        ("import absent_package", "ModuleNotFoundError: No module named 'absent_package' (bad.py:1)"),
        ("raise SystemExit('no GPU')", "SystemExit: no GPU (bad.py:1)"),
        ("import os; os.kill(os.getpid(), 9)", "importing it ended the process (Killed)"),
        (definition("twice") + definition("twice").replace("Layer1", "Again"), "it defines twice@1 more than once"),
        (definition("Linear"), "it defines Linear, which is the name of a built-in"),
    ],
)
def test_a_library_that_fails_is_set_aside_and_the_rest_work(tmp_path, source, error):
    bad = write(tmp_path / "bad" / "bad.py", source + "\n" + definition("wanted", version="7"))
    registry = indexed(tmp_path, bad, write(tmp_path / "good" / "good.yaml", BLOCKS))
    assert [(status.error, status.component_count) for status in registry.libraries()] == [(error, 0), ("", 1)]
    assert analysed(one_node("fourth"), registry=registry).valid
    assert error_of(one_node("wanted"), registry).message.endswith(f"the library {bad}, which is set aside: {error}")
    assert error_of(one_node("unheard_of"), registry).code is Code.UNKNOWN_TYPE


def test_a_library_that_hangs_is_set_aside_until_it_is_given_more_time(tmp_path):
    folder = write(tmp_path / "a" / "slow.py", "import time; time.sleep(0.6)" + definition("slow"))
    indexed(tmp_path, folder, import_timeout_seconds=0.5)
    remembered = indexed(tmp_path, folder, import_timeout_seconds=0.4)
    assert remembered.libraries()[0].error == "importing it took more than 0.5 seconds"
    assert indexed(tmp_path, folder).find("slow")


def test_a_library_that_was_set_aside_is_picked_up_once_it_is_mended(tmp_path):
    registry = indexed(tmp_path, folder := write(tmp_path / "a" / "broken.py", "def ("))
    assert registry.libraries()[0].error.startswith("SyntaxError")
    write(folder / "broken.py", definition("mended"))
    until_it_notices(registry)
    assert registry.find("mended")


def test_a_failed_library_is_tried_again_when_a_package_is_installed(tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    monkeypatch.syspath_prepend(tmp_path / "site")
    registry = indexed(tmp_path, write(tmp_path / "a" / "needy.py", "import needed\n" + definition("needy")))
    assert "No module named 'needed'" in registry.libraries()[0].error
    write(tmp_path / "site" / "needed.py", "")
    until_it_notices(registry)
    assert registry.find("needy")


def test_a_package_that_is_installed_for_editing_is_found_without_a_restart(tmp_path, monkeypatch):
    packages = tmp_path / "site"
    packages.mkdir()
    monkeypatch.syspath_prepend(packages)
    monkeypatch.setattr(site, "getsitepackages", lambda: [str(packages)])
    registry = indexed(tmp_path)
    checkout = write(tmp_path / "checkout" / "editable.py", definition("editable"))
    write(packages / "editable.pth", str(checkout))
    record = write(packages / "editable-1.dist-info" / "METADATA", "Name: editable\nVersion: 1")
    # A request comes while the installer is at work, and its last file leaves no mark on the folder of packages.
    registry.refresh()
    assert registry.find("editable") is None
    write(record / "entry_points.txt", "[modelkiln.libraries]\neditable = editable")
    until_it_notices(registry)
    assert registry.find("editable").origin == "editable"


def test_a_layer_may_have_the_name_of_a_preset(tmp_path):
    registry = indexed(tmp_path, write(tmp_path / "a" / "experts.py", definition("moe")))
    assert (registry.find("moe").kind, registry.preset("moe").name) == ("layer", Registry().preset("moe").name)


def test_two_libraries_cannot_claim_one_identity(tmp_path):
    first = write(tmp_path / "a" / "a.yaml", BLOCKS)
    second = write(tmp_path / "b" / "b.py", definition("fourth", role="activation"))
    with pytest.raises(Problem, match=f"names activation/fourth@1, which is defined by both {first} and {second}"):
        indexed(tmp_path, first, second).find("fourth")


def test_a_folder_cannot_hide_a_module(tmp_path):
    folders = [write(tmp_path / name / f"{module}.py", "") for name, module in (("a", "json"), ("b", "json"))]
    assert [status.error for status in indexed(tmp_path, *folders).libraries()] == [
        "its module json has the name of one that is installed: rename it",
        f"its module json has the same name as one in {folders[0]}",
    ]


def test_a_folder_may_hold_blocks_and_presets_beside_other_files(tmp_path):
    folder = write(tmp_path / "a" / "blocks.yaml", BLOCKS)
    write(folder / "presets" / "house.yaml", (ROOT / "examples" / "mish.yaml").read_text())
    write(folder / "compose.yaml", "services: {modelkiln: {}}")
    write(folder / "setup.py", "raise SystemExit")
    registry = indexed(tmp_path, folder)
    assert analysed(in_slot("activation", "fourth"), registry=registry).valid
    assert planned(registry.preset("house"), registry=registry).parameter_count == 178
    assert (registry.find("_Square"), registry.find("fourth").doc) == (None, "The fourth power.")
    with pytest.raises(DiagnosticError) as caught:
        registry.preset("hose")
    assert caught.value.diagnostics[0].hint == "did you mean house?"
    write(folder / "llama.yaml", "modelkiln: 1\nblocks: {}\nnodes: [unfinished")
    assert indexed(tmp_path, folder).libraries() == registry.libraries()


def test_a_mistake_in_a_folders_spec_is_shown_with_its_line(tmp_path):
    folder = write(tmp_path / "a" / "blocks.yaml", "modelkiln: 1\nblocks:\n  one: {nodse: []}\n")
    assert indexed(tmp_path, folder).libraries()[0].error.startswith("blocks.yaml:3: ")


def test_the_library_command_edits_the_list_that_a_running_registry_reads(tmp_path):
    def library(*arguments):
        command = [sys.executable, "-m", "modelkiln_service.registry", *map(str, arguments)]
        environment = os.environ | {"XDG_CONFIG_HOME": str(tmp_path)}
        done = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=tmp_path)
        return done.returncode, (done.stdout + done.stderr).splitlines()[0]

    good, bad = (
        write(tmp_path / "good" / "b.yaml", BLOCKS),
        write(tmp_path / "bad" / "b.yaml", "modelkiln: 2\nblocks: {}"),
    )
    registry = Registry(RegistrySettings(library_list=tmp_path / "modelkiln" / "libraries.json"))
    assert registry.find("fourth") is None
    assert library("add", "good") == (0, f"added {good}: 1 component")
    until_it_notices(registry)
    assert registry.find("fourth")
    assert library("add", bad)[1].startswith(f"error: {bad} was not added: b.yaml:1: the file is in version")
    slow = write(tmp_path / "slow" / "slow.py", "import time; time.sleep(600)")
    assert library("add", slow, "--import-timeout-seconds", 0)[1].endswith("importing it took more than 0 seconds")
    assert library("list") == (0, f"{good}: 1 component")
    assert library("remove", good) == (0, f"removed {good}")
    assert library("remove", good) == (1, f"error: {good} is not among the folders added")
    until_it_notices(registry)
    assert registry.find("fourth") is None


def test_a_damaged_list_is_reported_as_a_library(tmp_path):
    write(tmp_path / "list.json", "[")
    (status,) = Registry(RegistrySettings(library_list=tmp_path / "list.json")).libraries()
    assert "cannot be read" in status.error
