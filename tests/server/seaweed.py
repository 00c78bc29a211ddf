"""A real S3 server, SeaweedFS, on loopback."""

import json
import shutil
import socket
import subprocess
import urllib.error
import urllib.request
from contextlib import ExitStack
from pathlib import Path

from obstore.exceptions import BaseError
from obstore.store import S3Store

from tests.server.harness import http_get, wait_for

KEY, SECRET = "kiln-key", "kiln-secret"
_PORTS = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


class Seaweed:
    url = "s3://kiln/builds"

    def __init__(self, folder):
        assert shutil.which("weed"), (
            "SeaweedFS is missing: run .ci/install.d/server.sh, and put .tools/conda/bin on PATH"
        )
        with ExitStack() as stack:
            self._ports = {
                name: stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for name in _PORTS
            }
        identity = {"name": "kiln", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        command = [
            *("weed", "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"),
            "-master.peers=none",  # Otherwise it waits for a raft election.
            *("-master.volumeSizeLimitMB=512", "-volume.max=100", "-filer.localSocket=filer.sock"),
            *("-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-s3.localSocket=s3.sock"),
            *(f"-{name}={port}" for name, port in self._ports.items()),
        ]
        with (folder / "log").open("wb") as log:
            self.process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        endpoint = f"http://127.0.0.1:{self._ports['s3.port']}"
        self.variables = {"AWS_ENDPOINT_URL": endpoint, "AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}
        self.bucket = S3Store.from_url(
            self.url,
            endpoint=endpoint,
            access_key_id=KEY,
            secret_access_key=SECRET,
            client_options={"allow_http": True},
            retry_config={"max_retries": 0},
        )

    def wait_until_writable(self):
        def is_writable():
            assert self.process.poll() is None, "SeaweedFS ended"
            try:
                self.bucket.put("ready", b"ready")
            except (BaseError, OSError):
                try:
                    http_get(
                        urllib.request.Request(
                            f"http://127.0.0.1:{self._ports['filer.port']}/buckets/kiln/", method="POST"
                        )
                    )
                except urllib.error.HTTPError as error:
                    error.close()
                except OSError:
                    pass
                return False
            return True

        wait_for(is_writable)
        # A new SeaweedFS stalls for some seconds while it grows its first volumes, which would look like an outage.
        for number in range(4):
            self.bucket.put(f"ready/{number}", b"ready", use_multipart=number > 1)
        return self

    def stop(self):
        self.process.kill()
        self.process.wait()
        for port in self._ports.values():
            for leftover in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                leftover.unlink()
