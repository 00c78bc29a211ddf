from pathlib import Path

import pytest

from modelkiln_service.registry import Registry, RegistrySettings


@pytest.fixture(scope="session")
def settings(tmp_path_factory):
    return RegistrySettings(tmp_path_factory.mktemp("registry"), (Path(__file__).parent / "library",))


@pytest.fixture(scope="session")
def worker(settings):
    """A registry that may import, with the library of specimens."""
    return Registry(settings, may_import=True)
