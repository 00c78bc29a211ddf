"""Small requests that would be enormous if they were taken at their word."""

import psutil
import pytest

from tests.server.harness import Server, document

HEAD = "modelkiln: 1\ninputs: {x: {shape: [B, 4]}}\n"
DOUBLING = "".join(f"  b{n + 1}: {{nodes: [{{type: b{n}}}, {{type: b{n}}}]}}\n" for n in range(30))
ALIASES = "".join(f"  a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(12))

BOMBS = {
    "repeat": (HEAD + "nodes: [{id: r, type: ReLU, repeat: 1000000000}]", "max_nodes"),
    "doubling": (HEAD + f"nodes: [{{type: b30}}]\nblocks:\n  b0: {{nodes: [{{type: ReLU}}]}}\n{DOUBLING}", "max_nodes"),
    "recursion": (HEAD + "nodes: [{type: loop}]\nblocks: {loop: {nodes: [{type: loop}]}}", "max_nesting"),
    "aliases": (HEAD + f"nodes: [{{type: ReLU}}]\nmetadata:\n  a0: &a0 [0]\n{ALIASES}", "max_spec_bytes"),
    "yaml nesting": (HEAD + "metadata: " + "[" * 100_000 + "]" * 100_000, "max_nesting"),
    "json nesting": ('{"modelkiln": 1, "metadata": ' + "[" * 100_000 + "]" * 100_000 + "}", "max_nesting"),
    "weights": (
        "modelkiln: 1\ninputs: {x: {shape: [B, 1000000000]}}\n"
        "nodes: [{id: fc, type: Linear, params: {in_features: 1000000000, out_features: 1000000000}}]",
        "max_model_bytes",
    ),
    "power": (HEAD + "nodes: [{id: fc, type: Linear, params: {out_features: $(9**9**9)}}]", "64 bits"),
    "size": ("#" * ((32 << 20) + 1), "max_spec_bytes"),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its own, since a worker that another test made import torch would count against the memory."""
    server = Server(tmp_path_factory.mktemp("hostile"))
    try:
        yield server.wait_until_listening()
    finally:
        server.stop()


@pytest.mark.parametrize("name", BOMBS)
def test_a_bomb_is_refused_with_its_limit_named_in_little_memory(server, name):
    text, limit = BOMBS[name]
    call = server.start_compile(document(text))
    report = next(call).report
    call.cancel()
    assert not report.valid
    assert any(limit in each.message + each.hint for each in report.diagnostics), report.diagnostics
    front = psutil.Process(server.process.pid)
    assert name == "size" or max(each.memory_info().rss for each in [front, *server.workers()]) < 200e6
