"""Runs one target under libFuzzer, which takes the remaining arguments. A failing input is saved as crash-*."""

import random
import sys
import tempfile
from functools import partial
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["modelkiln_service"], exclude=["modelkiln_service.spec.syntax.dumping"]):
    import modelkiln_service.capture.reader
    import modelkiln_service.spec.nexuml.reader
    import modelkiln_service.spec.syntax.yaml_text  # noqa: F401 - the readers import these three late
    from fuzz.targets import TARGETS, Target


def mutate_file(target: Target, content: bytes, max_size: int, seed: int) -> bytes:
    rng = random.Random(seed)
    return target.mutate(content, rng)[:max_size] if rng.random() < 0.6 else atheris.Mutate(content, max_size)


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
        sys.exit(f"usage: python -m fuzz {'|'.join(TARGETS)} [-max_total_time=SECONDS] [libFuzzer options]")
    target = TARGETS[sys.argv[1]]
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(target.seeds()):
            Path(corpus, str(number)).write_bytes(seed)
        arguments = [sys.argv[0], "-timeout=10", "-max_len=16384", *sys.argv[2:], corpus]
        mutators = {"custom_mutator": partial(mutate_file, target)} if target.mutate else {}
        atheris.Setup(arguments, target.check, **mutators)
        atheris.Fuzz()


main()
