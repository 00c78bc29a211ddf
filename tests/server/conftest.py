from contextlib import ExitStack

import pytest

from tests.server.harness import Server
from tests.server.seaweed import Seaweed


@pytest.fixture
def start(tmp_path):
    """Starts servers that end with the test. Those of one `name` share a cache folder."""
    with ExitStack() as stack:

        def start(*flags, name="server", **options):
            server = Server(tmp_path / name, *flags, **options)
            stack.callback(server.stop)
            return server.wait_until_listening()

        yield start


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """One server for every test that needs no setting of its own, and judges counters by how much they grow."""
    server = Server(tmp_path_factory.mktemp("server"))
    try:
        yield server.wait_until_listening()
    finally:
        server.stop()


@pytest.fixture(scope="module")
def seaweed(tmp_path_factory):
    seaweed = Seaweed(tmp_path_factory.mktemp("seaweed"))
    try:
        yield seaweed.wait_until_writable()
    finally:
        seaweed.stop()
