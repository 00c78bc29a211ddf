"""A reader of pickles that only describes them: it imports nothing and calls nothing.

`pickle.Unpickler` will not do, even with a strict `find_class`. One damaged byte makes it allocate gigabytes for its
memo, and a nested tuple as a key crashes or hangs it.
"""

from __future__ import annotations

import pickletools
import re
from dataclasses import dataclass
from typing import Any

Shape = tuple[int, ...]

MALFORMED = AttributeError, LookupError, TypeError
"""What comes of treating a pickle's value as something that it is not."""

_MAX_RANK = 32
_ALLOWED_MODULES = re.compile(r"(torch|pathlib|collections)(\..*)?")
_DICTS = ("collections.OrderedDict", "collections.defaultdict")
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_TUPLE_SIZES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "EMPTY_LIST": 0, "EMPTY_SET": 0}
_LITERALS = {
    *("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT"),
    *("SHORT_BINUNICODE", "BINUNICODE", "SHORT_BINBYTES", "BINBYTES"),
}


@dataclass(eq=False, slots=True)
class Instance:
    """What unpickling would have made by calling the class or function that `kind` names."""

    kind: object
    arguments: object
    state: Any = None


def read_pickle(content: bytes) -> Any:
    """Classes and functions become their dotted names, and tuples and sets become lists. Raises `ValueError`."""
    try:
        return _interpret(content)
    except (*MALFORMED, DeprecationWarning):
        raise ValueError("it is not a well-formed pickle") from None


def numbers(value: Any) -> Shape:
    """A pickled `torch.Size` or tuple."""
    items = value.arguments[0] if isinstance(value, Instance) and isinstance(value.arguments, list) else value
    if len(items) > _MAX_RANK or not all(type(each) is int and 0 <= each < 2**62 for each in items):
        raise ValueError("it has a size or an offset that no tensor can have")
    return tuple(items)


def _interpret(content: bytes) -> Any:
    stack: list[Any] = []
    below_marks: list[list[Any]] = []
    memo: dict[Any, Any] = {}
    for opcode, argument, _ in pickletools.genops(content):
        match name := opcode.name:
            case "MEMOIZE" | "BINPUT" | "LONG_BINPUT":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case _ if name in _LITERALS or name in _CONSTANTS:
                stack.append(_CONSTANTS.get(name, argument))
            case _ if name in _TUPLE_SIZES:
                stack.append([stack.pop() for _ in range(_TUPLE_SIZES[name])][::-1])
            case "REDUCE" | "NEWOBJ":
                arguments, kind = stack.pop(), stack.pop()
                stack.append({} if kind in _DICTS else Instance(kind, arguments))
            case "BUILD":
                state = stack.pop()
                if isinstance(stack[-1], Instance):
                    stack[-1].state = state
            case "EMPTY_DICT":
                stack.append({})
            case "MARK":
                below_marks.append(stack)
                stack = []
            case "TUPLE" | "FROZENSET":
                items, stack = stack, below_marks.pop()
                stack.append(items)
            case "APPENDS" | "ADDITEMS":
                items, stack = stack, below_marks.pop()
                stack[-1].extend(items)
            case "SETITEMS":
                items, stack = stack, below_marks.pop()
                stack[-1].update(zip(items[::2], items[1::2], strict=True))
            case "APPEND":
                stack[-2].append(stack.pop())
            case "SETITEM":
                stack[-3].update([(stack.pop(-2), stack.pop())])
            case "GLOBAL":
                stack.append(_global(*str(argument).split(" ", 1)))
            case "STACK_GLOBAL":
                stack.append(_global(stack.pop(-2), stack.pop()))
            case "PROTO" | "FRAME" | "STOP" | "BINPERSID":  # A persistent id stands for itself.
                pass
            case _:
                raise ValueError(f"it has the pickle opcode {name}, which torch does not write")
    return stack.pop()


def _global(module: str, name: str) -> str:
    dotted = module + "." + name
    if len(dotted) > 200 or not _ALLOWED_MODULES.fullmatch(module):
        raise ValueError(f"it names {dotted!r:.200}, and a pickle's code is never run")
    return dotted
