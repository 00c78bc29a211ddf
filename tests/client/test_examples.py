"""The programs in examples/, each judged against the same model loaded in this process."""

import json
import re
import runpy
import sys
import urllib.request
from pathlib import Path

import pytest
import torch
from torch.nn import functional

from modelkiln import Client
from tests.client.helpers import EXAMPLES, MISH, Proxy, chain, linear, run, serving, succeed, torchrun

pytestmark = pytest.mark.integration

SCALED_DOWN = {"vocab": 1001, "width": 128, "hidden": 344, "depth": 3, "heads": 4, "kv_heads": 2}


@pytest.fixture(scope="module")
def server_address(tmp_path_factory):
    """As an operator runs it: on TCP, with reflection."""
    with serving(tmp_path_factory.mktemp("server")) as server:
        yield server["address"]


@pytest.fixture(scope="module")
def kiln(server_address):
    with Client(server_address) as client:
        yield client


def losses_in(printed):
    return [float(loss) for loss in re.findall(r"step +\d+ +loss (\S+)", printed)]


def train(optimizer, steps, loss_at):
    losses = []
    for step in range(steps):
        optimizer.zero_grad()
        (loss := loss_at(step)).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def test_the_demo_trains_through_a_private_server(tmp_path):
    losses = losses_in(succeed(sys.executable, EXAMPLES / "demo.py", env={"MODELKILN_CACHE_DIR": str(tmp_path)}))
    assert losses[-1] < losses[0] / 4


def losses_alone(model):
    """Of six steps of train_fsdp.py with two data-parallel groups, in one process."""
    batch = runpy.run_path(str(EXAMPLES / "train_fsdp.py"))["batch"]

    def loss_at(step):
        tokens = batch(step, 8)
        return functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())

    return train(torch.optim.AdamW(model.parameters(), lr=1e-3), 6, loss_at)


def test_two_fsdp_ranks_train_as_one_process_does_and_download_no_weights(tmp_path):
    script = EXAMPLES / "train_fsdp.py"
    settings = [f"--set={key}={value}" for key, value in SCALED_DOWN.items()]
    with serving(tmp_path, "--metrics-listen=127.0.0.1:0") as server, Client(server["address"]) as kiln:
        with Proxy(server["address"]) as proxy:
            sharded = losses_in(torchrun(script, "llama", "--steps=6", *settings, server=proxy.address))
        result = kiln.compile("llama", ["python", "recipe"], overrides=SCALED_DOWN)
        model = kiln.load(result.manifest)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://{server['metrics_address']}/metrics") as reply:
            builds = re.findall(r"^modelkiln_builds_total\S* (\S+)", reply.read().decode(), re.MULTILINE)

    assert sharded == pytest.approx(losses_alone(model), abs=1e-4)
    assert [count for count in map(float, builds) if count] == [1, 1]  # Once for each of the two formats.
    weight_bytes = sum(tensor.size_bytes for tensor in result.manifest.tensors)
    shares = [received / weight_bytes for received in proxy.received]  # All that a rank's connection carried.
    assert len(shares) == 2
    assert all(0 < share < 0.03 for share in shares)


def test_a_llama_trains_under_fsdp_with_tensor_parallelism_on_four_ranks(kiln, server_address):
    settings = [f"--set={key}={value}" for key, value in SCALED_DOWN.items()]
    printed = torchrun(EXAMPLES / "train_fsdp.py", "--steps=6", "--tp=2", *settings, server=server_address, ranks=4)
    assert losses_in(printed) == pytest.approx(losses_alone(kiln.load("llama", overrides=SCALED_DOWN)), abs=1e-4)


def test_fill_under_tensor_parallelism_and_load_under_ddp(server_address):
    assert torchrun(Path(__file__).with_name("parallel_ranks.py"), server=server_address).count("agrees") == 2


def test_grpcurl_compiles_by_reflection(kiln, server_address, tmp_path):
    script, output = EXAMPLES / "grpcurl" / "compile.sh", tmp_path / "curled.safetensors"
    (spec := tmp_path / "wide.json").write_text(json.dumps(chain(linear("fc", 100_000))))
    assert succeed(script, spec, output, server_address).startswith("900000 parameters\n")
    assert output.read_bytes() == kiln.compile(spec, output=tmp_path / "out").paths[0].read_bytes()

    spec.write_text(json.dumps(chain({"type": "Lineer"})))
    refused = run(script, spec, output, server_address)
    assert refused.returncode == 1
    assert refused.stderr.startswith("unknown-type: ")


def cpp_example(name, folder):
    succeed("cmake", "-S", EXAMPLES / "libtorch", "-B", folder, f"-DCMAKE_PREFIX_PATH={torch.utils.cmake_prefix_path}")
    succeed("cmake", "--build", folder, "--target", name, timeout=900)
    assert not [line for line in succeed("ldd", folder / name).splitlines() if "python" in line.split()[0]]
    return folder / name


def test_aotinductor_compiles_a_pt2_file_that_cpp_runs_at_any_batch_size(kiln, tmp_path):
    exported, compiled = kiln.compile(MISH, ["pt2"], output=tmp_path / "out").paths[0], tmp_path / "compiled.pt2"
    succeed(sys.executable, EXAMPLES / "libtorch" / "compile_pt2.py", exported, compiled, timeout=900)
    infer, model = cpp_example("infer", tmp_path), kiln.load(MISH, mode="eval")
    for batch in (1, 5, 300):
        printed = torch.tensor(list(map(float, succeed(infer, compiled, batch).split()))).view(batch, 2)
        torch.testing.assert_close(printed, model(torch.arange(batch * 8.0).sin().reshape(batch, 8)))


def test_libtorch_trains_without_python(kiln, tmp_path):
    file = kiln.compile(MISH, ["torchscript"], output=tmp_path / "out").paths[0]
    losses = losses_in(succeed(cpp_example("train", tmp_path), file))

    model = kiln.load(MISH)
    features = torch.arange(16 * 8.0).sin().reshape(16, 8)
    labels = (features[:, 0] > 0).long()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    assert losses == pytest.approx(
        train(optimizer, 5, lambda step: functional.nll_loss(model(features).log(), labels)), abs=1e-5
    )
