"""`Client.estimate` and `modelkiln estimate`. How right the figures are is judged in tests/memory."""

import asyncio
import json
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from modelkiln import AsyncClient, Client, InvalidRequestError, InvalidSpecError
from modelkiln.cli import app
from modelkiln.errors import UnimplementedError
from modelkiln.mesh import read_mesh
from modelkiln.text import TIMES
from tests.client.helpers import BROKEN, chain, linear, succeed

STACK = chain(linear("layers", 8) | {"repeat": 4}, linear("head", 2), name="stack")
"""Each layer has 288 bytes of weights, and saves its input: 32 bytes a row."""
WEIGHT_BYTES = 4 * 288 + 72
FIGURES = "parameter_bytes", "gradient_bytes", "optimizer_bytes", "activation_bytes", "peak_bytes"


@pytest.fixture
def estimate(server_address):
    def run(*arguments, spec=STACK):
        return CliRunner().invoke(app, ["estimate", "-", *arguments, "--server", server_address], json.dumps(spec))

    return run


@pytest.mark.parametrize("mesh", ["dp=8,tp=2", " tp = 2, dp=1, dp=8", {"dp": np.int64(8), "tp": 2}])
def test_a_mesh_is_a_text_or_a_mapping(mesh):
    assert read_mesh(mesh) == {"dp": 8, "tp": 2}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mesh": "8"}, "a mesh has the axes dp, tp, pp, as in dp=8,tp=2, and no '8'"),
        ({"mesh": {"tp": 0}}, "the mesh's tp must be a number of ranks, 1 or more, not '0'"),
        ({"mesh": {"tp": 2.5}}, "the mesh's tp must be a number of ranks, 1 or more, not '2.5'"),
        ({"mesh": (8, 2)}, "a mesh is a mapping or a text such as 'dp=8,tp=2', not (8, 2)"),
        ({"memory": 0}, "memory must be a size, such as 1048576, 500MB or 20GiB, not 0"),
        ({"memory": "H100"}, "memory must be a size, such as 1048576, 500MB or 20GiB, not 'H100'"),
        ({"microbatches": 0}, "microbatches must be a whole number from 1 to 4294967295, not 0"),
        ({"recompute": True}, "recompute takes text, not True"),
        ({"optimizer": torch.optim.SGD}, "optimizer takes text, not <class 'torch.optim.sgd.SGD'>"),
    ],
)
def test_a_wrong_argument_is_named(kiln, arguments, message):
    with pytest.raises(InvalidRequestError) as raised:
        kiln.estimate(STACK, sizes={"B": 1}, **arguments)
    assert raised.value.message == message


@pytest.mark.parametrize(
    "flag", ["--mesh=ep=2", "--mesh=", "--memory=-1", "--microbatches=0", "--mixed-precision=int8"]
)
def test_a_wrong_flag_is_wrong_usage(estimate, flag):
    result = estimate("--size=B=1", flag)
    assert result.exit_code == 2
    assert flag.partition("=")[0] in result.stderr


def test_a_server_without_the_call_is_said_to_be_old():
    with ThreadPoolExecutor(1) as threads:
        server = grpc.server(threads)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        with Client(f"127.0.0.1:{port}") as kiln, pytest.raises(UnimplementedError, match="may need an upgrade"):
            kiln.estimate(STACK, sizes={"B": 1})
        server.stop(None).wait()


def test_an_invalid_spec_raises_with_its_diagnostics(kiln, estimate):
    with pytest.raises(InvalidSpecError) as raised:
        kiln.estimate(BROKEN, sizes={"B": 1})
    assert list(raised.value.diagnostics) == kiln.validate(BROKEN, sizes={"B": 1}).diagnostics
    result = estimate("--size=B=1", "--json", spec=BROKEN)
    assert isinstance(result.exception, InvalidSpecError)
    assert json.loads(result.stdout)["ok"] is False


@pytest.mark.integration
def test_the_top_level_is_trainings(kiln):
    result = kiln.estimate(STACK, sizes={"B": 16}, optimizer="sgd_momentum")
    assert [getattr(result, name) for name in FIGURES[:4]] == [*[WEIGHT_BYTES] * 3, 5 * 16 * 32]
    assert result.peak_bytes == result.training.peak_bytes > result.inference.peak_bytes
    assert (result.fits, result.largest_batch) == (None, None)
    assert [block.path for block in result.blocks] == ["layers", *(f"layers.{n}" for n in range(4)), "head"]
    assert pickle.loads(pickle.dumps(result)).report.nodes[-1].outputs[0].shape == [16, 2]


@pytest.mark.integration
def test_false_and_zero_are_not_taken_for_unset(kiln):
    result = kiln.estimate(STACK, sizes={"B": 16}, memory=1)
    assert (result.fits, result.largest_batch) == (False, 0)


@pytest.mark.integration
def test_arguments_take_their_other_forms_and_asyncio(kiln, server_address):
    async def ask():
        async with AsyncClient(server_address) as other:
            forms = {"mesh": "dp=2", "recompute": "layers.*", "memory": "64KiB", "mixed_precision": torch.bfloat16}
            return await other.estimate(STACK, sizes={"B": 16}, **forms)

    plain = {"mesh": {"dp": 2}, "recompute": ["layers.*"], "memory": 65536, "mixed_precision": "bfloat16"}
    result = kiln.estimate(STACK, sizes={"B": 16}, **plain)
    assert asyncio.run(ask()) == result
    assert (result.parameter_bytes, result.fits) == (WEIGHT_BYTES // 2, True)


@pytest.mark.integration
def test_the_json_has_what_python_gives_and_a_misfit_is_no_failure(kiln, estimate):
    flags = "--size=B=4096", "--memory=64KiB", "--optimizer=sgd", "--loss=cross_entropy", "--microbatches=2"
    done = estimate(*flags, "--dtype=bfloat16", "--set=head.out_features=3", "--json")
    settings = {"memory": 65536, "optimizer": "sgd", "loss": "cross_entropy", "microbatches": 2, "dtype": "bfloat16"}
    result = kiln.estimate(STACK, sizes={"B": 4096}, overrides={"head.out_features": 3}, **settings)
    printed = json.loads(done.stdout)
    assert (done.exit_code, printed["fits"]) == (0, False)
    assert printed == {"file": "-", "ok": True, **result.to_dict()}
    for name in [*FIGURES, "largest_batch"]:
        assert type(printed[name]) is int
        assert printed[name] == printed["training"][name]


@pytest.mark.integration
def test_the_tables_fold_equal_copies(kiln, estimate):
    printed = estimate("--size=B=2", "--optimizer=sgd", "--memory=64KiB", "--set=layers.0.bias=false").stdout
    title, totals, blocks, verdicts, *_ = (part.splitlines() for part in printed.replace(TIMES, "x").split("\n\n"))
    assert title == ["stack: 298 parameters; one rank at B=2"]
    assert totals[:5] == [
        "             training  inference",
        "parameters     1.2 kB     1.2 kB",
        "gradients      1.2 kB          -",
        "optimizer           -          -",
        "activations     320 B          -",
    ]
    assert blocks == [
        "In training, for one microbatch:",
        "block      type    parameters  gradients  optimizer  activations",
        "layers     Linear      1.1 kB     1.1 kB          -        256 B",
        "  0        Linear       256 B      256 B          -         64 B",
        "  1..3 x3  Linear       864 B      864 B          -        192 B",
        "head       Linear        72 B       72 B          -         64 B",
    ]
    result = kiln.estimate(STACK, sizes={"B": 2}, optimizer="sgd", memory=65536, overrides={"layers.0.bias": False})
    assert verdicts == [
        f"{label} fits in 64KiB (65.5 kB). The largest batch that fits is B={use.largest_batch}."
        for label, use in (("Training", result.training), ("Inference", result.inference))
    ]


@pytest.mark.integration
def test_the_command_reads_only_a_folders_config_and_imports_no_torch(server_address, tmp_path):
    sizes = {"vocab_size": 32, "hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "num_hidden_layers": 1, **sizes}))
    (tmp_path / "model.safetensors").write_bytes(b"damaged")
    script = (
        "import sys; from modelkiln.cli import app; app(standalone_mode=False);"
        "print({'torch', 'numpy', 'rich'} & set(sys.modules))"
    )
    arguments = "estimate", tmp_path, "--size=B=1,T=4", "--with-input=attention_mask", f"--server={server_address}"
    printed = succeed(sys.executable, "-c", script, *arguments)
    assert "\npeak " in printed
    assert printed.endswith("\nset()\n")
