"""Builds the real Dockerfile and serves from the result.

No registry or daemon is needed: buildah builds in a chroot, on a Debian base from .ci/install.d/deploy.sh, from
wheels that pip has fetched by its own settings. That takes root, and about 6 GB of memory.
"""

import json
import os
import subprocess
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

import psutil
import pytest
import torch

from modelkiln import Client, torch_compat
from tests.deploy.programs import ROOT, SMALL_SPEC, program, run, serving

pytestmark = pytest.mark.integration

BASE = ROOT / ".tools/image/base.tar"
WHEELS = ROOT / ".tools/image/wheels"

# What the Deployment asks of a runtime: a root that cannot be written, two volumes, no capabilities, no way up.
START_CONTAINER = """
root=$1 user=$2 && shift 2
mount --bind "$root" "$root"
mount -o remount,bind,ro "$root"
mount -t proc proc "$root/proc"
mount --rbind /dev "$root/dev"
mount -t tmpfs tmpfs "$root/tmp"
mount -t tmpfs -o "$(stat -c uid=%u,gid=%g,mode=%a "$root/var/cache/modelkiln")" tmpfs "$root/var/cache/modelkiln"
exec setpriv --no-new-privs /usr/sbin/chroot --userspec="$user" --groups= "$root" "$@"
"""


def fetch_wheels():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    wanted = [f"{ROOT}[server]", f"torch=={version('torch')}", *project["build-system"]["requires"]]
    download = [
        sys.executable,
        "-m",
        "pip",
        "download",
        "--quiet",
        f"--dest={WHEELS}",
        f"--find-links={WHEELS}",
        *wanted,
    ]
    if subprocess.run([*download, "--no-index"], capture_output=True).returncode:
        subprocess.run(download, check=True)


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    """The folder that holds the image's files, and its configuration."""
    assert BASE.exists(), f"{BASE} is missing: run .ci/install.d/deploy.sh"
    fetch_wheels()
    folder = tmp_path_factory.mktemp("image")

    def buildah(*arguments):
        storage = ["--storage-driver=vfs", f"--root={folder / 'root'}", f"--runroot={folder / 'run'}"]
        return run("buildah", *storage, *arguments, env=os.environ | {"BUILDAH_ISOLATION": "chroot"}).stdout.strip()

    # vfs copies the whole tree at each step, which takes minutes on a disk.
    run("mount", "--types=tmpfs", "tmpfs", folder)
    try:
        base = buildah("from", "scratch")
        buildah("add", base, BASE, "/")
        buildah("config", "--env=PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", base)
        buildah("commit", "--rm", base, "localhost/base")
        arguments = {
            "BASE_IMAGE": "localhost/base",
            "PIP_NO_INDEX": 1,
            "PIP_FIND_LINKS": "/mnt",
            "TORCH_VERSION": version("torch"),
        }
        flags = [f"--build-arg={name}={value}" for name, value in arguments.items()]
        buildah("build", "--pull-never", f"--volume={WHEELS}:/mnt:ro", *flags, "--tag=localhost/modelkiln", ROOT)
        config = json.loads(buildah("inspect", "--type=image", "localhost/modelkiln"))["OCIv1"]["config"]
        yield Path(buildah("mount", buildah("from", "--pull-never", "localhost/modelkiln"))), config
    finally:
        run("umount", "--lazy", folder)


def test_the_image_serves_a_compile_as_its_own_user_on_a_read_only_root(image, kiln, tmp_path):
    root, config = image
    environment = dict(each.split("=", 1) for each in config["Env"])
    command = [program("unshare"), "--mount", "sh", "-ec", START_CONTAINER, "sh", root, config["User"]]
    with serving([*command, *config["Entrypoint"], *config["Cmd"]], environment, tmp_path) as (process, line):
        with Client(line["address"]) as contained:
            contained.compile(SMALL_SPEC, formats=["safetensors", "torchscript"], seed=7).save(tmp_path / "image")
            assert contained.validate("resnet50").parameter_count == 25_557_032  # The package's data came along.

        server = psutil.Process(process.pid)
        assert {tuple(each.uids()) for each in [server, *server.children(recursive=True)]} == {(10001,) * 3}
        assert "CapEff:\t0000000000000000" in Path(f"/proc/{process.pid}/status").read_text()
        assert os.statvfs(f"/proc/{process.pid}/root").f_flag & os.ST_RDONLY
        process.terminate()
        assert process.wait(60) == 0

    kiln.compile(SMALL_SPEC, seed=7).save(tmp_path / "host")
    assert (tmp_path / "image/model.safetensors").read_bytes() == (tmp_path / "host/model.safetensors").read_bytes()
    assert torch_compat.load(tmp_path / "image/model.pt")(torch.ones(2, 4)).shape == (2, 3)


def test_the_image_holds_the_examples_and_nothing_of_its_build(image):
    root, config = image
    assert (root / "usr/share/modelkiln/examples/train_fsdp.py").is_file()
    assert (root / "opt/modelkiln/bin/torchrun").is_file()
    assert not (root / "src").exists()
    assert not list(root.glob("usr/share/**/node_modules"))
    assert not [each for each in config["Env"] if each.startswith("PIP_")]
