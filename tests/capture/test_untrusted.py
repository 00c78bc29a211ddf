"""On a shared server a capture holds up no one, needs no torch, and its text stays text."""

import ast
import json
import threading
from contextlib import suppress
from itertools import repeat

import psutil
import pytest
import torch

from fuzz.captured_modules import FOLDER
from modelkiln.requests import Document
from modelkiln_service.backends.source import lower
from modelkiln_service.capture import program
from modelkiln_service.server.rpc.interruption import Interrupted, interrupt
from modelkiln_service.spec.writing import write_spec
from tests.capture.round_trip import analysed_with_report
from tests.server.harness import Server, document, wait_for
from tests.support import built, planned

ODD_TEXT = "\"\"\"'''\\\n$(1 // 0) ${x}: #[{%s\r\u2028\x1b\0injected()\n"


def with_odd_text():
    trace = json.loads((FOLDER / "decoder.json").read_text())
    trace["places"] = [[ODD_TEXT, line] for _, line in trace["places"]]
    trace["caveats"] = [[0, ODD_TEXT]]
    for module in trace["modules"]:
        module["kind"] = ODD_TEXT
        module["attributes"] = {
            ODD_TEXT * (name == "scale") or name: each for name, each in module["attributes"].items()
        }
    pending = list(trace["steps"])
    for step in pending:
        if "module" not in step:
            step["variable"] = ODD_TEXT
        elif not trace["modules"][step["module"]]["layer"]:
            step["arguments"] = {ODD_TEXT + name: each for name, each in step["arguments"].items()}
            pending += step["steps"]
    return trace


def chain(length):
    steps = [
        {"place": 0, "results": [f"t{index + 1}"], "expr": f"t{index} + {index + 1}", "types": [["float32", [2]]]}
        for index in range(length)
    ]
    trace = {"modelkiln_capture": 1, "dtype": "float32", "modules": [{"paths": [""], "kind": "Chain"}], "tensors": []}
    trace |= {"places": [["chain.py", 1]], "inputs": {"x": {"shape": [2], "dtype": "float32"}}}
    return json.dumps(trace | {"steps": steps, "outputs": {"y": f"t{length}"}}, separators=(",", ":"))


def test_the_users_text_stays_text_in_yaml_and_in_python():
    analysed, report = analysed_with_report(Document(json.dumps(with_odd_text()), "odd.json"))
    assert report.valid, report.errors
    plain, ids = built(FOLDER / "decoder.json"), torch.tensor([[1, 2, 3]])
    for spec in (analysed.spec, write_spec(analysed.spec, "yaml").content.decode()):
        names = {node.id for node in ast.walk(ast.parse(lower(planned(spec)))) if isinstance(node, ast.Name)}
        assert "injected" not in names
        (module := built(spec)).load_state_dict(plain.state_dict())
        torch.testing.assert_close(module(ids), plain(ids))


def test_the_watchdog_can_stop_the_reader_in_its_own_code():
    def spin():
        with suppress(Interrupted):
            started.set()
            any(map(program.is_within, repeat("a", 10**8), repeat("b")))

    started, thread = threading.Event(), threading.Thread(target=spin)
    thread.start()
    started.wait()
    wait_for(lambda: interrupt(thread.ident))
    thread.join()


@pytest.mark.integration
def test_a_large_capture_goes_to_a_worker_and_no_process_loads_torch(tmp_path):
    server = Server(tmp_path, "--log-level=debug").wait_until_listening()
    try:
        assert server.validate(document(chain(3000))).valid
        assert server.metric("queue_duration_seconds_count", pool="analysis") == 1
        for content in [json.dumps(with_odd_text()), *(seed.read_text() for seed in FOLDER.iterdir())]:
            assert server.validate(document(content)).valid
        for process in [psutil.Process(server.process.pid), *server.workers()]:
            assert not any("libtorch" in mapped.path for mapped in process.memory_maps())
    finally:
        server.stop()
    assert all("message" in json.loads(line) for line in server.log_file.read_text().splitlines())
