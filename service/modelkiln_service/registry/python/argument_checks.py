"""Checks on the constructor arguments that a request passes to a Python class.

An allowed class is trusted with numbers and names. A request may not choose a file, an address, a device or more code
for it, whether that shows in an argument's name or in its value.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping

from modelkiln_service import code
from modelkiln_service.diagnostics import Code, Problem, Problems

_PATH, _DEVICE, _CODE = "a file or an address", "a device", "code or weights to fetch"

_REFUSED_NAMES = {
    r"(\w+_)?device(s|_map)?|map_location": _DEVICE,
    r"trust_remote_code|auto_map|custom_pipelines|custom_generate|quantization_config": _CODE,
    r"_?(attn|experts)_implementation\w*|(\w+_)?kernels?_(config|repo|hub)|use_\w*kernels?": _CODE,
    r"(use_)?pretrained(_backbone)?|download": _CODE,
}
# `drop_path` is a probability, and `weights` is often a list of numbers.
_REFUSED_NAMES_OF_TEXT = {
    r"(\w+_)?(path|file|filename|filepath|dir|directory|folder|root|url|uri|repo|repo_id)s?": _PATH,
    r"(\w+_)?(weights|checkpoint|ckpt)|backbone|pretrained\w*": _CODE,
}
_REFUSED_TEXT = {
    r".*[/\\\x00].*|~.*|\.\.?|.+\.(pt|pth|bin|pkl|pickle|ckpt|safetensors|np[yz]|h5|json|ya?ml|txt|csv|py|so)": _PATH,
    r"(cpu|cuda|mps|xpu|xla|hpu|meta)(:\d+)?": _DEVICE,
}


def check_arguments(arguments: Mapping[str, object]) -> None:
    """Positional arguments must be given under their names too."""
    check_plain(arguments)
    hint = "the operator can register a layer that sets it"
    problems = [
        Problem(
            Code.FACTORY_NOT_ALLOWED, f"has {name:.80} {value!r:.80}, and a request may not choose {why}", hint, param
        )
        for param, argument in arguments.items()
        for name, value in _parts(param, argument)
        if (why := _reason(name, value))
    ]
    if problems:
        raise Problems({problem.param: problem for problem in reversed(problems)}.values())


def check_plain(arguments: Mapping[str, object]) -> None:
    """Checks that the arguments can be written as Python keywords and literals."""
    for param, argument in arguments.items():
        if not code.is_identifier(param):
            raise Problem(Code.INVALID_PARAM, f"has the param {param!r:.80}, which Python cannot pass", param=param)
        for name, value in _parts(param, argument):
            is_finite = isinstance(value, float) and math.isfinite(value)
            if not (value is None or is_finite or isinstance(value, int | str | list | dict)):
                message = f"has {name:.80} {value}, which is not plain, finite data"
                raise Problem(Code.INVALID_PARAM, message, param=param)


def _parts(name: str, value: object) -> Iterator[tuple[str, object]]:
    """A value and everything nested in it, each with the nearest enclosing name."""
    yield name, value
    if isinstance(value, dict):
        for key, item in value.items():
            yield name, key
            yield from _parts(key, item)
    elif isinstance(value, list):
        for item in value:
            yield from _parts(name, item)


def _reason(name: str, value: object) -> str | None:
    if value is None or value is False:
        return None
    tests = [(_REFUSED_NAMES, name)]
    if isinstance(value, str):
        tests += [(_REFUSED_NAMES_OF_TEXT, name), (_REFUSED_TEXT, value)]
    matches = (why for table, text in tests for rule, why in table.items() if re.fullmatch(rule, text, re.I | re.S))
    return next(matches, None)
