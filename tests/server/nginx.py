"""A real nginx on loopback, with the configuration that we publish."""

import getpass
import grp
import os
import re
import shutil
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

from tests.server.harness import wait_for

PUBLISHED = Path(__file__).parents[2] / "deploy/nginx.conf"


@contextmanager
def nginx(folder, upstreams, read_timeout="900s"):
    """Yields its address."""
    assert shutil.which("nginx"), "nginx is missing: run .ci/install.d/server.sh, and put .tools/conda/bin on PATH"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    site = PUBLISHED.read_text().replace("listen 50051", f"listen 127.0.0.1:{port}").replace("900s", read_timeout)
    options = re.search(r"modelkiln-1:50051(.*;)", site)[1]
    site = re.sub(r"(    server modelkiln-.*\n)+", "".join(f"server {each}{options}\n" for each in upstreams), site)
    temporary = "".join(f"{kind}_temp_path .;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    folder.mkdir()
    (folder / "nginx.conf").write_text(
        f"user {getpass.getuser()} {grp.getgrgid(os.getgid()).gr_name};\n"
        "daemon off; master_process off; pid pid; events { worker_connections 4096; }\n"
        f"http {{ access_log off; {temporary}\n{site}\n}}"
    )

    def is_listening():
        assert process.poll() is None, (folder / "log").read_text()
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(
        ["nginx", "-p", folder, "-c", "nginx.conf", "-e", "log"], stderr=subprocess.DEVNULL
    ) as process:
        try:
            wait_for(is_listening)
            yield f"127.0.0.1:{port}"
        finally:
            process.kill()
