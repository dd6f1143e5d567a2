"""Puts values and remarks into YAML so that no name, however odd, changes the file's meaning."""

import re
import shlex
import textwrap
from collections.abc import Sequence
from typing import Any

import yaml

_MOST_NAMED = 10


def flow(value: Any) -> str:
    """YAML on one line."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{flow(key)}: {flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(flow, value)) + "]"
    is_quoted = isinstance(value, str) and not re.fullmatch(r"[A-Za-z_/][\w./-]*", value)
    style = '"' if is_quoted else None
    return yaml.safe_dump(
        [value], default_style=style, default_flow_style=True, allow_unicode=True, width=10**6
    ).strip()[1:-1]


def as_argument(source: dict[str, Any]) -> str:
    return shlex.quote(flow(source))


def list_names(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:_MOST_NAMED])) + ", ..." * (len(names) > _MOST_NAMED)


def printable(text: str) -> str:
    """YAML ends a line at more characters than the newline, and refuses control characters."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def comment(text: str) -> str:
    # What stands in backticks is for copying, so it stays on one line.
    held = re.sub("`[^`]*`", lambda keys: keys[0].replace(" ", "\0"), printable(text))
    lines = textwrap.wrap(held, 98, break_long_words=False, break_on_hyphens=False)
    return "\n".join(f"# {line}" for line in lines).replace("\0", " ")
