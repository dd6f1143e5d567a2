"""Cells that hold a structure: lists as Python, JSON or NumPy print them, and Spark's vectors."""

import json
import re

import numpy as np

from dbx_lib.targets.index import WHOLE_NUMBER, plain

_LONGEST = 1 << 16
_CALL = (
    r"(?:\w+\.)*(?:c|array|tensor|list|set|str_|bytes_|u?int\d*|float\d*|\w*Array|\w*Vector|Row)"
)
# Round brackets also stand in names, such as "(none)" and "(a) mild (early)".
_STRUCTURE = re.compile(
    rf"""\[[^\]]*\]|\[\s*[-\d'"\[{{(].*\]|\{{.*\}}|\(\s*(['"].*|[^()]*,[^()]*|\(.*)\)|{_CALL}\(.*\)""",
    re.DOTALL,
)
_WRAPPED = re.compile(rf"{_CALL}\((.*?)(?:,\s*dtype=.*)?\)", re.DOTALL)
_SCALAR_CALL = re.compile(r"np\.\w+\(([^()]*)\)")
_ITEM = re.compile(
    r"""\s*(?:[bu]?('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|([^\[\](){}'",:=]+))\s*,?"""
)
_NUMBERS = re.compile(r"(?i)(?:(?:-?[\d.]+(?:e[-+]?\d+)?|nan|true|false)(?:\s+|$))+")
_BOOLS = {"true": "1", "false": "0"}


class SparkVector(np.ndarray):
    """Spark's one-hot encoder leaves the last class out, so all zeros mean that class."""


def is_structure(text: str) -> bool:
    return text[-1:] in ("]", ")", "}") and bool(_STRUCTURE.fullmatch(text))


def items_of(text: str) -> list[str]:
    """Of a flat list, whole numbers without their `.0`. Raises `ValueError` for anything else."""
    refusal = ValueError(f"{text[:60]!r}, which is no plain list")
    if len(text) > _LONGEST:
        raise refusal
    inner = _SCALAR_CALL.sub(r"\1", text)
    inner = wrapped[1] if (wrapped := _WRAPPED.fullmatch(inner)) else inner
    inner = inner[1:-1] if inner[:1] + inner[-1:] in ("[]", "()", "{}") else inner
    items, place, has_commas, end = [], 0, "," in inner, len(inner.rstrip())
    while place < end:
        if not (item := _ITEM.match(inner, place)) or "..." in (item[2] or ""):
            raise refusal
        place, bare = item.end(), (item[2] or "").strip()
        if _NUMBERS.fullmatch(bare):
            numbers = [_BOOLS.get(n.lower()) or plain(n.removesuffix(".")) for n in bare.split()]
            if not all(map(WHOLE_NUMBER.fullmatch, numbers)):  # such as probabilities
                raise refusal
            items += numbers
        elif " " in bare and not has_commas:  # one name or several
            raise refusal
        else:
            items.append(_unquoted(item[1]) if item[1] else bare)
    return [item for item in items if item]


def _unquoted(text: str) -> str:
    """JSON has the escapes that a name may need, but for that of a single quote."""
    if "\\" not in text:
        return text[1:-1]
    inner = text[1:-1].replace("\\'", "'").replace('"', '\\"') if text[0] == "'" else text[1:-1]
    return json.loads(f'"{inner}"')


def parsed(cell: object) -> object:
    """Text that prints a list becomes an array of whole numbers, or a list of names."""
    text = cell[: _LONGEST + 1].decode(errors="replace") if isinstance(cell, bytes) else cell
    if not (isinstance(text, str) and is_structure(text)):
        return cell
    items = items_of(text)
    are_numbers = all(re.fullmatch(r"-?\d{1,18}", item) for item in items)
    return np.array(list(map(int, items)), np.int64) if items and are_numbers else items
