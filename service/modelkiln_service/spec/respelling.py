"""Hints for text that was meant as another value, such as `None`, `off`, `1_000` or `(3, 3)`."""

import re

from modelkiln_service.spec.yaml_scalars import resolve

WORDS = {
    **dict.fromkeys(("none", "null", "nil"), "null"),
    **dict.fromkeys(("no", "off", "false"), "false"),
    **dict.fromkeys(("yes", "on", "true"), "true"),
}
"""The YAML spelling of each word, by its lower case."""

_GROUPED_DIGITS = re.compile(r"[-+]?[0-9]+(?:_[0-9]+)+(?:\.[0-9_]+)?|[1-9][0-9]{0,2}(?:,[0-9]{3})+")
_ITEM = r"[-+$.\w]++"
_TUPLE = re.compile(rf"\(\s*({_ITEM}(?:\s*,\s*{_ITEM})*+)\s*,?\s*\)|([-0-9.]++(?:, +[-0-9.]++)++)")
_TEMPLATE = re.compile(r"\$\{\s*(.*?)\s*\}")
_CURLY_QUOTED = re.compile("[\u201c\u2018](.*)[\u201d\u2019]")


def respelled(text: str) -> str:
    """The spelling of the value that the text looks like, or "" if it looks like text."""
    if len(text) > 200:
        return ""
    if word := WORDS.get(text.lower()):
        return word
    if _GROUPED_DIGITS.fullmatch(text):
        return re.sub("[_,]", "", text)
    if (found := _TUPLE.fullmatch(text)) and "," in text:
        items = (item.strip() for item in (found[1] or found[2]).split(","))
        return f"[{', '.join(respelled(item) or item for item in items)}]"
    if found := _CURLY_QUOTED.fullmatch(text):
        return f'"{found[1]}"'
    return ""


def respelling_hint(value: object) -> str:
    """For a value that was refused, if it or an item of it is text that was meant as something else."""
    if isinstance(value, list):
        items = ((item, respelled(item)) for item in value if isinstance(item, str))
        return next((f"for {item}, write {spelling}" for item, spelling in items if spelling), "")
    if not isinstance(value, str):
        return ""
    if value and not isinstance(resolve(value), str):
        return "remove the quotes"
    spelling = respelled(value)
    return spelling and f"write {spelling}"


def as_substitution(text: str) -> str:
    """`${w}`, `2 * $w` or `w * 2` as one `$` value. The caller checks that it can be worked out."""
    whole = _TEMPLATE.fullmatch(text)
    if whole and "}" not in whole[1]:
        text = whole[1]
    bare = _TEMPLATE.sub(lambda found: found[1] if found[1].isidentifier() else f"({found[1]})", text).replace("$", "")
    return f"${bare}" if bare.isidentifier() else f"$({bare})"
