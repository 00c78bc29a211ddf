"""Watches Python's and NumPy's generators, whose draws a trace takes for constants."""

import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np


@contextmanager
def watching_host_draws() -> Iterator[Callable[[], bool]]:
    """Gives a test of whether either was used. Their states are put back, so every run draws the same."""
    python, numpy = states = _states()
    try:
        yield lambda: pickle.dumps(_states()) != pickle.dumps(states)
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _states() -> tuple[Any, Any]:
    return random.getstate(), np.random.get_state()
