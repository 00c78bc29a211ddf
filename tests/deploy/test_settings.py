"""The manifests, the Dockerfile and the Compose file agree with the server that they start."""

import json
import os
import re
import subprocess
import sys
from dataclasses import fields

import grpc
import pytest
import trustme
import yaml
from grpc_health.v1 import health_pb2, health_pb2_grpc

from modelkiln import Client
from modelkiln.errors import AuthenticationError
from modelkiln.settings import Settings as ClientSettings
from modelkiln.version import VERSION
from modelkiln_service.registry import RegistrySettings
from modelkiln_service.server.config.parsers import BYTES
from modelkiln_service.server.config.settings import OPTIONS, read_settings
from tests.deploy.programs import DEPLOY, KUSTOMIZATIONS, ROOT, SMALL_SPEC, only, render, run, serving

FILES = [ROOT / "Dockerfile", ROOT / "docs/kubernetes.md", *(path for path in DEPLOY.rglob("*") if path.is_file())]


def found_in_files(pattern):
    return {match for path in FILES for match in re.findall(pattern, path.read_text())}


def server_of(resources):
    """The pod's spec, its container, and the settings that it is given."""
    pod = only(resources, "Deployment")["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    name = container["envFrom"][0]["configMapRef"]["name"]
    return pod, container, next(each["data"] for each in resources if each["metadata"]["name"] == name)


def test_every_variable_exists():
    known = {option.variable for option in OPTIONS} | {
        f"MODELKILN_{each.name.upper()}" for each in fields(ClientSettings)
    }
    assert {"MODELKILN_LISTEN", "MODELKILN_SERVER"} <= found_in_files(r"MODELKILN_[A-Z_]+") <= known


def test_image_tags_are_this_version():
    assert found_in_files(r"(?:newTag: |modelkiln:)(\d+\.\d+\.\d+)") == {VERSION}


@pytest.mark.integration
@pytest.mark.parametrize("kustomization", KUSTOMIZATIONS)
def test_the_pod_has_what_its_settings_need(kustomization):
    resources = render(kustomization)
    pod, container, environment = server_of(resources)
    settings = read_settings([], environment)
    network = settings.network

    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    addresses = {"grpc": network.listen, "health": network.health_listen, "metrics": network.metrics_listen}
    assert ports == {name: address.port for name, address in addresses.items()}
    assert {container[f"{kind}Probe"]["grpc"]["port"] for kind in ("startup", "readiness", "liveness")} == {
        ports["health"]
    }
    assert pod["terminationGracePeriodSeconds"] > network.shutdown_delay_seconds + network.drain_seconds

    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    mounts = {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]}
    for secret in filter(None, [network.tokens_file, network.tls_cert, network.tls_key]):
        assert "secret" in mounts[str(secret.parent)]
    assert settings.max_cache_bytes >= settings.limits.max_artifact_bytes
    scratch_bytes = settings.limits.max_artifact_bytes
    needed = settings.max_cache_bytes + RegistrySettings().max_hub_cache_bytes + scratch_bytes
    assert BYTES.parse(mounts[str(settings.cache_dir)]["emptyDir"]["sizeLimit"]) >= needed
    has_store = "MODELKILN_STORE" in [variable["name"] for variable in container.get("env", [])]
    assert (only(resources, "HorizontalPodAutoscaler")["spec"]["maxReplicas"] > 1) == has_store


@pytest.mark.integration
def test_a_server_with_the_tls_overlays_settings_answers_probes_in_plain_text_and_calls_over_tls(tmp_path):
    _, container, settings = server_of(render("overlays/tls"))
    environment = {name: f"{tmp_path}{value}" if value.startswith("/") else value for name, value in settings.items()}
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    for name, content in {
        "tokens/tokens": b"a-token-for-this-test\n",
        "tls/tls.crt": certificate.cert_chain_pems[0].bytes(),
        "tls/tls.key": certificate.private_key_pem.bytes(),
        "tls/ca.crt": authority.cert_pem.bytes(),
    }.items():
        path = tmp_path / "etc/modelkiln" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)

    command = [sys.executable, "-m", "modelkiln", *container["args"]]
    with serving(command, os.environ | environment | {"MODELKILN_PREWARM": "false"}, tmp_path) as (process, line):
        with Client(line["address"], ca_cert=path, token="a-token-for-this-test") as kiln:
            assert kiln.validate(SMALL_SPEC).parameter_count == 15
        with Client(line["address"], ca_cert=path) as kiln, pytest.raises(AuthenticationError):
            kiln.validate(SMALL_SPEC)

        compose = yaml.safe_load((DEPLOY / "compose.yaml").read_text())
        *_, script, _ = compose["services"]["modelkiln"]["healthcheck"]["test"]
        assert subprocess.run([sys.executable, "-c", script, line["health_address"]]).returncode == 0

        with grpc.insecure_channel(line["health_address"]) as channel:
            health = health_pb2_grpc.HealthStub(channel)

            def request(kind):
                return health_pb2.HealthCheckRequest(service=container[f"{kind}Probe"]["grpc"].get("service", ""))

            def passes(kind):
                return health.Check(request(kind), timeout=30).status == health_pb2.HealthCheckResponse.SERVING

            assert all(map(passes, ["startup", "readiness", "liveness"]))
            process.terminate()
            while passes("readiness"):
                pass
            assert passes("liveness")
        assert process.wait(60) == 0


@pytest.mark.integration
def test_the_training_job_may_reach_the_server_and_gives_arguments_that_exist():
    from torch.distributed.run import get_args_parser

    template = only(render("training-job"), "Job")["spec"]["template"]
    (allowed,) = only(render("base"), "NetworkPolicy")["spec"]["ingress"][0]["from"][0].values()
    (demand,) = allowed["matchExpressions"]
    assert template["metadata"]["labels"][demand["key"]] in demand["values"] and "matchLabels" not in allowed

    (container,) = template["spec"]["containers"]
    parsed = get_args_parser().parse_args([each.replace("$(NODE_RANK)", "0") for each in container["args"]])
    script = ROOT / parsed.training_script.removeprefix("/usr/share/modelkiln/")
    usage = subprocess.run([sys.executable, script, "--help"], capture_output=True, text=True, check=True).stdout
    flags = [each.partition("=")[0] for each in parsed.training_script_args if each.startswith("--")]
    assert flags and all(f"{flag} " in usage for flag in flags)


@pytest.mark.integration
def test_compose_accepts_its_file_and_publishes_on_loopback_only():
    config = json.loads(run("docker-compose", "--file", DEPLOY / "compose.yaml", "config", "--format=json").stdout)
    service = config["services"]["modelkiln"]
    assert service["build"]["context"] == str(ROOT)
    assert {port["host_ip"] for port in service["ports"]} == {"127.0.0.1"}


@pytest.mark.integration
def test_the_workflow_is_well_formed_and_calls_targets_that_exist():
    workflow = ROOT / ".github/workflows/ci.yml"
    run("actionlint", workflow)
    targets = yaml.safe_load(workflow.read_text())["jobs"]["make"]["strategy"]["matrix"]["target"]
    assert set(targets) <= set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))
