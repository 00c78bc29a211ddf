"""The command line, as a process: what it prints, where, and how it exits."""

import json
import os
import pty
import shlex
import signal
import subprocess
import sys
from contextlib import suppress

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.client.helpers import (
    BROKEN,
    EXAMPLES,
    LARGE,
    MISH,
    Proxy,
    chain,
    closed_port,
    linear,
    run,
    serving,
    succeed,
    wait_until,
)

COMMAND = sys.executable, "-m", "modelkiln"


@pytest.fixture
def cli(server_address, tmp_path):
    def call(*arguments, stdin=""):
        return run(*COMMAND, *arguments, env={"MODELKILN_SERVER": server_address}, stdin=stdin, cwd=tmp_path)

    return call


def test_nothing_heavy_is_imported_before_a_private_server_can_start():
    script = "import sys, modelkiln.cli; print({'grpc', 'google.protobuf', 'rich', 'torch'} & set(sys.modules))"
    assert succeed(sys.executable, "-c", script) == "set()\n"


def test_validate_with_a_private_server_and_standard_input(tmp_path):
    spec = json.dumps(chain(linear("fc", 200), outputs={"y": "fc"}))
    done = run(*COMMAND, "validate", "-", "--size", "B=3", "--cache-dir", tmp_path, stdin=spec)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines() == [
        "<stdin>: valid, 1,800 parameters (7.2 kB)",
        "  input  x: float32[3, 8]",
        "  output y: float32[3, 200]",
    ]


def test_validate_prints_a_json_line_for_every_file_whatever_is_wrong(cli, tmp_path):
    (tmp_path / "broken.json").write_text(json.dumps(BROKEN, indent=1))
    (tmp_path / "empty.yaml").touch()
    done = cli("validate", "missing.yaml", "broken.json", "empty.yaml", MISH, "--json")
    missing, broken, empty, good = map(json.loads, done.stdout.splitlines())
    assert (done.returncode, done.stderr) == (1, "")
    assert [
        (each["file"], each["valid"], [d["code"] for d in each["diagnostics"]]) for each in (missing, broken, empty)
    ] == [
        ("missing.yaml", False, ["unreadable-file"]),
        ("broken.json", False, ["shape-mismatch"]),
        ("empty.yaml", False, ["not-a-spec"]),
    ]
    assert {"severity", "code", "node", "line", "message", "hint"} <= broken["diagnostics"][0].keys()
    assert (good["valid"], good["parameter_count"], good["constraints"]) == (True, 178, [])
    assert (good["outputs"][0]["shape"], good["outputs"][0]["dtype"]) == (["B", 2], "float32")
    assert good["nodes"][0]["path"] == "hidden"


def test_text_from_a_spec_cannot_drive_the_terminal(cli):
    done = cli("validate", "-", stdin=json.dumps(chain({"type": "[red]\x1b[2J\x9b\u202e"})))
    assert done.returncode == 1
    assert "[red]" in done.stdout
    assert done.stdout.replace("\n", "").isprintable()


def test_compile_applies_overrides_and_reports_what_it_wrote(cli, tmp_path):
    arguments = "compile", EXAMPLES / "slots.yaml", "--set", "head={name: mlp, hidden_dims: [7]}", "--seed", "5"
    first = cli(*arguments, "-f", "python", "-f", "safetensors", "--dtype", "bfloat16")
    assert first.returncode == 0, first.stderr
    *files, summary = first.stdout.splitlines()
    assert sorted(line.split()[0] for line in files) == ["out/manifest.json", "out/model.py", "out/model.safetensors"]
    tensors = load_file(tmp_path / "out" / "model.safetensors").values()
    assert ((7, 64), torch.bfloat16) in {(tensor.shape, tensor.dtype) for tensor in tensors}

    pinned = json.loads(cli("compile", summary.split()[-1], "-o", "pinned", "--json").stdout)
    assert (pinned["ok"], pinned["cache_hit"], len(pinned["files"])) == (True, True, 2)
    for file in pinned["files"]:
        assert (tmp_path / file["path"]).read_bytes() == (tmp_path / "out" / file["name"]).read_bytes()


def test_compile_takes_a_checkpoint(cli, tmp_path):
    save_file({"net.hidden.bias": torch.ones(16)}, tmp_path / "trained.safetensors")
    done = cli("compile", MISH, "--weights", "trained.safetensors", "--rename", "net.=", "--partial")
    assert done.returncode == 0
    assert done.stderr.startswith("warning[checkpoint-partial]: ")
    assert load_file(tmp_path / "out" / "model.safetensors")["hidden.bias"].eq(1).all()


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["compile", "missing.yaml"], 1, "error: cannot read missing.yaml: no such file or directory\n"),
        (["compile", "-"], 1, "error[shape-mismatch]: <stdin>:1: node second (Linear) "),
        (["compile", MISH, "-f", "gguf"], 2, "gguf"),
        (["validate", MISH, "--set", "depth"], 2, "expected KEY=VALUE, not 'depth'"),
        (["validate", MISH, "--size", "B=many"], 2, "B must be a whole number"),
        (["validate", MISH, "--set", "=3"], 2, "expected KEY=VALUE, not '=3'"),
        (["validate", "-", "-"], 2, "standard input can be read only once"),
        (["compile", MISH, "-o", "-"], 2, "it takes a folder"),
        (["convert", ""], 1, "error: cannot read the spec: its name is empty\n"),
        (["registry", "show", "Dropuot"], 1, "did you mean Dropout?"),
        (["compile", "sha256:" + "0" * 64, "--seed", "0"], 1, "so seed cannot be given with it"),
        (["registry", "show", "caf\udce9"], 1, "there is no component named 'caf?'"),
        (["validate", MISH, "--server", "caf\udce9"], 2, "server must be HOST:PORT"),
        (["convert", MISH, "--ca-cert", "~no-such-user/ca.pem"], 1, "~no-such-user/ca.pem: no such file"),
        (["library", "add", "~no-such-user/layers"], 1, "~no-such-user/layers is not a folder"),
    ],
)
def test_failures_have_a_message_and_an_exit_code(cli, tmp_path, arguments, status, message):
    done = cli(*arguments, stdin=json.dumps(BROKEN))
    assert (done.returncode, done.stdout) == (status, "")
    assert message in done.stderr
    assert "Traceback" not in done.stderr
    assert not list(tmp_path.iterdir())


def test_an_unreachable_server_exits_with_3(cli):
    with closed_port() as address:
        done = cli("validate", MISH, "--server", address, "--retries", "0")
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (3, "", 1)


def test_convert_prints_or_writes_through_a_link(cli, tmp_path):
    converted = cli("convert", MISH, "--to", "json").stdout
    assert json.loads(converted)["name"] == "mish_classifier"
    (tmp_path / "link").symlink_to("target")
    cli("convert", MISH, "--to", "json", "-o", "link")
    assert (tmp_path / "target").read_text() == converted


def test_registry_lists_and_describes(cli):
    header, *rows = cli("registry", "list", "norm").stdout.splitlines()
    assert header.split()[0] == "NAME"
    assert "rmsnorm" in [row.split()[0] for row in rows]
    shown = [line.split()[:3] for line in cli("registry", "show", "Linear").stdout.splitlines()]
    assert ["out_features", "integer", "required"] in shown


def test_a_terminal_gets_progress_bars(server_address, tmp_path):
    screen, terminal = pty.openpty()
    command = [*COMMAND, "compile", "-", "--server", server_address, "-o", tmp_path]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=terminal, env=environment) as process:
        os.close(terminal)
        process.stdin.write(json.dumps(LARGE).encode())
        process.stdin.close()
        shown = b""
        with open(screen, "rb", buffering=0) as reader, suppress(OSError):  # noqa: PTH123 - a descriptor
            while data := reader.read(4096):
                shown += data
    assert process.returncode == 0
    assert b"downloading model.safetensors" in shown
    assert b"12.6 MB of 12.6 MB" in shown


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_download_leaves_nothing(server_address, tmp_path, number):
    (spec := tmp_path / "large.json").write_text(json.dumps(LARGE))
    with Proxy(server_address, stall_at=6 << 20) as proxy:
        process = subprocess.Popen(
            [*COMMAND, "compile", spec, "--server", proxy.address, "-o", tmp_path / "out"],
            stderr=subprocess.PIPE,
        )
        wait_until(lambda: proxy.stalled and list((tmp_path / "out").iterdir()))
        process.send_signal(number)
        _, stderr = process.communicate(timeout=60)
    assert (process.returncode, stderr.strip()) == (128 + number, b"")
    assert list(tmp_path.iterdir()) == [spec]


@pytest.mark.integration
def test_tokens_and_mutual_tls(tmp_path):
    key, cert, tokens = tmp_path / "key.pem", tmp_path / "cert.pem", tmp_path / "tokens"
    certify = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=kiln -addext subjectAltName=IP:127.0.0.1"
    succeed(*certify.split(), "-keyout", key, "-out", cert)
    tokens.write_text(token := "a-token-made-up-for-this-test\n")
    flags = f"--tls-cert={cert}", f"--tls-key={key}", f"--tls-client-ca={cert}", f"--tokens-file={tokens}"
    with serving(tmp_path / "server", *flags) as server:
        variables = {
            "SERVER": server["address"],
            "CA_CERT": cert,
            "CLIENT_CERT": cert,
            "CLIENT_KEY": key,
            "TOKEN": token,
        }

        def validate(**changes):
            environment = {f"MODELKILN_{name}": str(value) for name, value in (variables | changes).items()}
            done = run(*COMMAND, "validate", MISH, "--retries=0", env=environment)
            return done.returncode, done.stderr

        assert validate() == (0, "")
        advice = "set MODELKILN_TOKEN to one that it knows\n"
        assert validate(TOKEN="") == (3, f"error: the server at {server['address']} wants a token; {advice}")
        assert validate(TOKEN="other") == (3, f"error: the server at {server['address']} refused the token; {advice}")
        assert validate(CLIENT_CERT="", CLIENT_KEY="")[0] == 3


def test_help_and_usage_errors_are_free_of_python_jargon(cli):
    text = cli("validate", "--help").stdout
    assert "--json" in text
    assert "<bool>" not in text
    assert "list[" not in text
    assert "'-f': 'bad' is not one of" in cli("compile", "llama", "-f", "bad").stderr


def test_a_folder_is_called_a_folder(cli, tmp_path):
    (tmp_path / "specs").mkdir()
    assert "specs is a folder" in cli("validate", "specs").stdout
    for command in ("compile", "convert"):
        assert "specs is a folder" in cli(command, "specs").stderr


@pytest.mark.parametrize(
    ("rest", "status", "message"),
    [
        ("validate - <&-", 1, "error[unreadable-file]: cannot read <stdin>: it is closed\n"),
        ("convert llama >/dev/full", 1, "error: cannot write to standard output: no space left on device\n"),
        ("validate llama llama --json | head -c 1", 141, "{"),
    ],
)
def test_a_standard_stream_that_fails(server_address, rest, status, message):
    done = run(
        "bash", "-o", "pipefail", "-c", f"{shlex.join(COMMAND)} {rest}", env={"MODELKILN_SERVER": server_address}
    )
    assert (done.returncode, done.stdout + done.stderr) == (status, message)


def test_json_output_has_no_bare_infinity(cli):
    spec = "modelkiln: 1\ninputs: {x: [4]}\nnodes: [{type: Threshold, params: {threshold: 0, value: -.inf}}]"
    assert json.loads(cli("validate", "-", "--json", stdin=spec).stdout)["nodes"][0]["params"]["value"] == "-Infinity"


def test_convert_takes_the_notation_from_the_name_of_its_output(cli, tmp_path):
    cli("convert", MISH, "-o", "model.mlnode.json")
    assert "edges" in json.loads((tmp_path / "model.mlnode.json").read_text())
    assert cli("convert", MISH, "-o", "-").stdout.startswith("modelkiln: 1\n")
