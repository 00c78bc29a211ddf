"""Mutations of the data that any YAML or JSON file holds."""

import json
import random
from collections.abc import Iterator
from contextlib import suppress

from modelkiln_service.diagnostics import DiagnosticError
from modelkiln_service.limits import Limits
from modelkiln_service.spec.document import Document
from modelkiln_service.spec.findings import Findings
from modelkiln_service.spec.syntax import parse
from modelkiln_service.spec.syntax.dumping import dump_json, dump_yaml

LIMITS = Limits(max_spec_bytes=1 << 20, max_nodes=2000)
ODD_VALUES = [None, True, 0, -1, 2**63, 1.5, 1e400, "", " ", "$x", "${", "a.b", "a/b", "\u00e9", [], {}, [[]], [None]]


def mutate_tree(content: bytes, rng: random.Random) -> bytes:
    """Changes the data that a file holds, which reaches the readers proper far more often than changing its bytes."""
    try:
        data = json.loads(json.dumps(parse(Document("", content), Findings(LIMITS))[0]))
    except DiagnosticError:
        return content
    found = list(places(data))
    for _ in range(rng.randint(1, 3) if found else 0):
        (owner, key), (donor, donor_key) = rng.choice(found), rng.choice(found)
        with suppress(LookupError):
            value = json.loads(json.dumps(rng.choice([donor[donor_key], rng.choice(ODD_VALUES)])))
            action = rng.choice(["replace", "replace", "delete", "add"])
            if action == "delete":
                del owner[key]
            elif action == "replace":
                owner[key] = value
            elif isinstance(owner, list):
                owner.append(value)
            else:
                owner[str(donor_key)] = value
    return rng.choice([dump_json, dump_yaml])(data).encode()


def places(value) -> Iterator[tuple]:
    keys = range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ()
    for key in keys:
        yield value, key
        yield from places(value[key])
