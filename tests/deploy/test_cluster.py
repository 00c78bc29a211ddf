"""A real API server judges the manifests. It has no nodes, so no pod ever runs."""

import copy
import functools
import re
import secrets
import shutil

import pytest
import trustme
import yaml

from tests.deploy.programs import (
    DEPLOY,
    KUSTOMIZATIONS,
    ROOT,
    SEARCH_PATH,
    free_port,
    only,
    program,
    render,
    run,
    running,
)

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """The environment in which kubectl reaches this API server, and no other."""
    folder = tmp_path_factory.mktemp("cluster")
    store, peer, port, token = free_port(), free_port(), free_port(), secrets.token_hex()
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(folder / "ca.pem")
    certificate.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    certificate.private_key_pem.write_to_path(folder / "key.pem")
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    config = {
        "clusters": [
            {"name": "test", "cluster": {"server": f"https://127.0.0.1:{port}", "certificate-authority": "ca.pem"}}
        ],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "kubeconfig").write_text(yaml.safe_dump(config))
    environment = {"KUBECONFIG": str(folder / "kubeconfig"), "HOME": str(folder), "PATH": SEARCH_PATH}

    etcd = [
        program("etcd"),
        f"--listen-client-urls=http://127.0.0.1:{store}",
        f"--advertise-client-urls=http://127.0.0.1:{store}",
        f"--listen-peer-urls=http://127.0.0.1:{peer}",
    ]
    api_server = [
        program("kube-apiserver"),
        f"--etcd-servers=http://127.0.0.1:{store}",
        f"--secure-port={port}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        "--tls-cert-file=cert.pem",
        "--tls-private-key-file=key.pem",
        "--token-auth-file=tokens.csv",
        "--service-account-issuer=test",
        "--service-account-key-file=key.pem",
        "--service-account-signing-key-file=key.pem",
        "--service-cluster-ip-range=10.0.0.0/24",
        "--disable-admission-plugins=ServiceAccount",  # No controller is there to make the default account.
    ]

    def is_ready():
        return run("kubectl", "get", "--raw=/readyz", env=environment, check=False).returncode == 0

    with (
        running(etcd, folder / "etcd.log", lambda: True, cwd=folder),
        running(api_server, folder / "api.log", is_ready, cwd=folder),
    ):
        yield environment


@pytest.fixture
def kubectl(cluster):
    return functools.partial(run, "kubectl", env=cluster)


@pytest.fixture
def apply(kubectl):
    """Applies resources in a new namespace that enforces the restricted level."""
    namespace = f"test-{secrets.token_hex(4)}"
    labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}

    def call(resources, **options):
        arguments = ["apply", f"--namespace={namespace}", "--validate=strict", "--warnings-as-errors", "--filename=-"]
        return kubectl(*arguments, input=yaml.safe_dump_all(resources), **options)

    call([{"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace, "labels": labels}}])
    return call


def pod_of(workload):
    """Pod Security only warns about a workload. It is the pod that it refuses."""
    template = copy.deepcopy(workload["spec"]["template"])
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": template["metadata"] | {"name": "pod"},
        "spec": template["spec"],
    }


@pytest.mark.parametrize("kustomization", [*KUSTOMIZATIONS, "training-job"])
def test_it_is_accepted_under_the_restricted_level(apply, kustomization):
    resources = [each for each in render(kustomization) if each["apiVersion"] != "monitoring.coreos.com/v1"]
    resources.append(pod_of(only(resources, "Job" if kustomization == "training-job" else "Deployment")))
    assert apply(resources).stdout.count(" created\n") == len(resources)


def test_a_pod_that_may_gain_privileges_is_refused(apply):
    pod = pod_of(only(render("base"), "Deployment"))
    del pod["spec"]["containers"][0]["securityContext"]["allowPrivilegeEscalation"]
    refusal = apply([pod], check=False)
    assert refusal.returncode != 0
    assert 'violates PodSecurity "restricted:latest": allowPrivilegeEscalation' in refusal.stderr


def test_a_misspelt_field_is_refused(apply):
    deployment = only(render("base"), "Deployment")
    deployment["spec"]["replica"] = 2
    assert 'unknown field "spec.replica"' in apply([deployment], check=False).stderr


def test_the_documented_overlay_and_commands_work(cluster, kubectl, tmp_path):
    page = (ROOT / "docs/kubernetes.md").read_text()
    overlay, commands = re.findall(r'tested-by="tests/deploy/test_cluster.py"\n(.*?)```', page, re.DOTALL)
    shutil.copytree(DEPLOY, tmp_path / "deploy")
    (tmp_path / "kustomization.yaml").write_text(overlay)
    environment = cluster | {"AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": "key"}
    run("sh", "-euc", commands, cwd=tmp_path, env=environment)

    pod = yaml.safe_load(kubectl("get", "-n=ml", "deployment/modelkiln", "-o=yaml").stdout)["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert container["image"].startswith("registry.example.com/modelkiln:")
    settings, store = container["envFrom"]
    assert (
        "MODELKILN_MAX_QUEUE"
        in kubectl("get", "-n=ml", "configmap", settings["configMapRef"]["name"], "-o=yaml").stdout
    )
    mounted = [volume["secret"]["secretName"] for volume in pod["volumes"] if "secret" in volume]
    kubectl("get", "-n=ml", "secret", store["secretRef"]["name"], *mounted)
