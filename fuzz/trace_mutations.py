"""Mutations of a capture. Most keep it well formed, and so reach the passes behind the reader's first check."""

import json
import random
import re
from contextlib import suppress

from fuzz.trees import mutate_tree, places

_TOKEN = re.compile(r"\w+|[^\w\s]+")
_TAKEN_NAMES = "0 1 01 x T B t0 n1 _0 _c0 index output input weight size class forward training Linear Sequential"
_ODD_NAMES = [*_TAKEN_NAMES.split(), "", " ", "a b", "a/b", "a.b", "$x", "$(1)", "${", "#: [", "a'\"\n", "\u00e9", "\0"]
_ODD_NAMES += ["__a__", "*", "x" * 150]
_TOKENS = """0 1 (-1) 2 0.5 1e400 nan inf None True ... [] 'a' {} () : float64 bool training model_dtype w0 w1 t0 t0.a
+ - * / // % ** == != < >= and cat squeeze split to detach sum view dropout normal uniform size(t0) (1//0) [t0,t0]"""
_ODD_TERMS = [*_TOKENS.split(), "9" * 18, "9" * 30, "size(t0, 0)", "(1 if training else 2)"]


def mutate_trace(content: bytes, rng: random.Random) -> bytes:
    if rng.random() < 0.15:
        return mutate_tree(content, rng)
    with suppress(ValueError, LookupError, TypeError, AttributeError):  # libFuzzer also offers what is no trace.
        trace = json.loads(content)
        for _ in range(rng.choice([1, 1, 2, 3])):
            rng.choice(_MUTATIONS)(trace, rng)
        return json.dumps(trace, separators=(",", ":")).encode()
    return content


def _holders(trace, key):
    return [owner for owner, name in places(trace) if name == key]


def _borrow(trace, rng):
    """Gives a field the value that it has elsewhere: another module, type, shape, path or initialiser."""
    owner, key = rng.choice([(owner, key) for owner, key in places(trace) if isinstance(key, str)])
    owner[key] = json.loads(json.dumps(rng.choice(_holders(trace, key))[key]))


def _nudge(trace, rng):
    owner, key = rng.choice([(owner, key) for owner, key in places(trace) if isinstance(owner[key], int | float)])
    value = owner[key]
    owner[key] = not value if isinstance(value, bool) else rng.choice([0, 1, value + 1, -value, 2**62, 0.5, 1e400])


def _rename(trace, rng):
    """One word of the user's, wherever it is: in paths and keys, or as a class, a size, an argument or a file."""
    texts = [(owner, key) for owner, key in places(trace) if isinstance(owner[key], str) and key != "expr"]
    named = [
        owner[key] for owner, key in places(trace) if key in ("arguments", "returns", "inputs", "outputs", "sizes")
    ]
    words = {word for owner, key in texts for word in owner[key].split(".") if not re.fullmatch(r"[tnw]\d+", word)}
    words = sorted(words.union(*named))
    old, new = rng.choice(words), rng.choice(rng.choice([words, _ODD_NAMES, _ODD_NAMES]))
    for owner, key in texts:
        owner[key] = ".".join(new if word == old else word for word in owner[key].split("."))
    for names in (each for each in named if old in each):
        names[new] = names.pop(old)


def _edit_step(trace, rng):
    owner, key = rng.choice([(owner, key) for owner, key in places(trace) if key in ("expr", "assume")])
    token = rng.choice(list(_TOKEN.finditer(owner[key])))
    other = rng.choice(_holders(trace, "expr"))["expr"]
    new = rng.choice([rng.choice(_ODD_TERMS), rng.choice(_TOKEN.findall(other)), other])
    owner[key] = owner[key][: token.start()] + new + owner[key][token.end() :]


def _rewire(trace, rng):
    """Reads another value, in a step, an argument or an output."""
    name = re.compile(r"\b[tnw]\d+\b")
    texts = [(owner, key) for owner, key in places(trace) if isinstance(key, str) and isinstance(owner[key], str)]
    readers = [(owner, key) for owner, key in texts if name.search(owner[key])]
    (owner, key), (donor, donor_key) = rng.choice(readers), rng.choice(readers)
    owner[key] = name.sub(rng.choice(name.findall(donor[donor_key])), owner[key], 1)


def _regroup(trace, rng):
    """Dissolves a call, or puts some steps within a new one. The steps keep their order."""
    steps = rng.choice(_holders(trace, "steps"))["steps"]
    start = rng.randrange(len(steps))
    stop = rng.randint(start, len(steps))
    if "module" in steps[start] and rng.random() < 0.3:
        steps[start : start + 1] = steps[start]["steps"]
    else:
        steps[start:stop] = [{"module": rng.randrange(len(trace["modules"])), "place": 0, "steps": steps[start:stop]}]


def _reorder(trace, rng):
    items = rng.choice([owner for owner, key in places(trace) if key == 1])
    items.insert(rng.randrange(len(items)), items.pop(rng.randrange(len(items))))


def _alias(trace, rng):
    """Gives a module another path, with or without its keys, or a tensor another key."""
    parent, old = (rng.choice(rng.choice(trace["modules"])["paths"]) for _ in range(2))
    new = f"{parent}.{rng.choice(['twin', '2', 'bias'])}".removeprefix(".")
    lists = [*(each["paths"] for each in trace["modules"]), *(each["keys"] for each in trace["tensors"])]
    if rng.random() < 0.4:
        rng.choice(lists).append(new)
    else:
        for names in lists:
            names += [new + name[len(old) :] for name in names if f"{name}.".startswith(f"{old}.")]


_MUTATIONS = [_borrow, _nudge, _rename, _edit_step, _rewire, _regroup, _reorder, _alias]
