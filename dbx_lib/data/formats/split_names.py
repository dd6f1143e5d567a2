"""Tells from a path's words which split of a data set it belongs to."""

import re

_WORD = re.compile(
    r"(?i)(?<![a-z])(?:(train)(?:ing)?|(val)(?:id(?:ation)?)?|(test)(?:ing)?)(?![a-z])"
)
# Such a folder is named after a class, which may well be a train.
_OTHER_PARTITION = re.compile(r"(?i)(?<![^/])(?!(?:split|set|subset)=)[^/=]*=[^/]*")


def find_split(path: str) -> tuple[str, str] | None:
    """`train`, `validation` or `test`, and the path up to the end of that word."""
    if not (found := _WORD.search(_OTHER_PARTITION.sub(lambda part: "-" * len(part[0]), path))):
        return None
    return ("train", "validation", "test")[(found.lastindex or 1) - 1], path[: found.end()]
