import stat
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import grpc
import psutil
import pytest

from modelkiln.v1 import compiler_pb2 as pb
from modelkiln.v1.compiler_pb2_grpc import ModelCompilerStub
from modelkiln_service.limits import Limits
from modelkiln_service.server.config.settings import OPTIONS, SettingsError, read_settings
from tests.server.harness import COMMAND, Compiled, environment, is_gone, linear, wait_for
from tests.server.metrics import declared_metrics


def test_a_flag_beats_its_variable_and_sizes_take_units():
    variables = {"MODELKILN_MAX_NODES": "5", "MODELKILN_MAX_CACHE_BYTES": "1.5Gi", "MODELKILN_STORE": ""}
    settings = read_settings(["--max-nodes=7", "--allow-model=a/b,c/d", "--allow-model=e/*", "--no-prewarm"], variables)
    assert (settings.limits.max_nodes, settings.max_cache_bytes, settings.store) == (7, 3 << 29, "")
    assert (settings.allow_model, settings.prewarm) == (("a/b", "c/d", "e/*"), False)
    assert str(settings.network.listen) == "127.0.0.1:50051"


@pytest.mark.parametrize(
    ("flags", "variables", "message"),
    [
        (["--listen=50051"], {}, "--listen wants HOST:PORT, such as 127.0.0.1:50051, and was given '50051'"),
        ([], {"MODELKILN_BUILD_WORKERS": "0"}, "MODELKILN_BUILD_WORKERS wants a whole number, 1 or more, and was"),
        (["--max-cache-bytes=lots"], {}, "--max-cache-bytes wants a size, such as 1048576, 500MB or 20GiB"),
        (["--tls-cert=cert.pem"], {}, "--tls-cert and --tls-key go together: give both"),
        (["--tls-client-ca=ca.pem"], {}, "--tls-client-ca needs the server's own certificate too"),
        (["--listen=0.0.0.0:1"], {}, "anyone who can reach 0.0.0.0:1 could use this server"),
        (["--listen=[::]:1"], {"MODELKILN_ALLOW_INSECURE": "false"}, "anyone who can reach [::]:1 could use"),
    ],
)
def test_a_wrong_setting_is_named(flags, variables, message):
    with pytest.raises(SettingsError) as caught:
        read_settings(flags, variables)
    assert str(caught.value).startswith(message)


@pytest.mark.parametrize("flags", [["--allow-insecure"], ["--tokens-file=t"], ["--tls-cert=c", "--tls-key=k"]])
def test_listening_in_the_open_takes_a_decision(flags):
    assert read_settings(["--listen=0.0.0.0:1", *flags], {}).network.listen.host == "0.0.0.0"


def test_every_limit_is_a_setting_and_every_setting_and_metric_is_documented():
    assert {each.name for each in fields(Limits)} <= {option.name for option in OPTIONS}
    page = (Path(__file__).parents[2] / "docs/operations.md").read_text()
    rows = [f"| `{option.flag}` | {option.shown_default} | {option.meaning} |" for option in OPTIONS]
    names = [f"| `{metric.name}` |" for metric in declared_metrics()]
    assert [each for each in rows + names if each not in page] == []


def test_a_port_that_is_taken_is_one_clear_line(server, tmp_path):
    flags = [f"--listen={server.address}", f"--cache-dir={tmp_path}", "--no-prewarm"]
    ended = subprocess.run([*COMMAND, *flags], env=environment(), capture_output=True, text=True)
    expected = f"error: cannot listen on {server.address}: the port is taken, or the host is not this one\n"
    assert (ended.returncode, ended.stderr) == (2, expected)


def test_a_private_server_is_quiet_light_and_gone_with_its_stdin(tmp_path):
    variables = environment(MODELKILN_CACHE_DIR=str(tmp_path), MODELKILN_LISTEN="ignored", MODELKILN_TOKENS_FILE="no")
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*COMMAND, "--private"], env=variables, text=True, **pipes) as child:
        target = child.stdout.readline().strip()
        folder = Path(target.removeprefix("unix:")).parent
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700
        process = psutil.Process(child.pid)
        with grpc.insecure_channel(target) as channel:
            stub = ModelCompilerStub(channel)
            assert stub.Validate(pb.ValidateRequest(source=linear())).report.valid
            assert not process.children()
            loaded = " ".join(mapped.path for mapped in process.memory_maps())
            assert [name for name in ("torch", "numpy", "obstore") if f"/{name}/" in loaded] == []
            assert Compiled().take(stub.Compile(pb.CompileRequest(source=linear()))).files
            (worker,) = process.children()
            assert child.communicate() == ("", "")
    assert child.returncode == 0
    assert not folder.exists()
    wait_for(lambda: is_gone(worker))


def test_starting_a_server_defines_no_layers():
    """Defining them all would add a tenth to the time of `modelkiln validate`."""
    script = """
import modelkiln_service.server.rpc.lifecycle
from modelkiln_service.catalog import layers_of
print(layers_of.cache_info().currsize)
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "0\n"
