import pytest

TOLERANCES = {"activation_bytes": 0.03, "peak_bytes": 0.1}


def assert_close(estimate, real):
    """The weights' figures differ only where a gradient is a view of a larger tensor, or a rank's shard is padded."""
    for name, size in real.items():
        assert getattr(estimate, name) == pytest.approx(size, rel=TOLERANCES.get(name, 0.01)), name
