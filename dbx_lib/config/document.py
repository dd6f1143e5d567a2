"""Reads a YAML file into plain values, then applies `--set` overrides and `${env:...}`."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import yaml

from dbx_lib import storage
from dbx_lib.compat.yaml import MAX_CHARACTERS, StrictLoader
from dbx_lib.errors import InputError

_VARIABLE = re.compile(r"\$\{env:\s*(\w+)\s*(?:,([^}]*))?\}")
_PLACEHOLDER = re.compile(r"__dbx_lib_variable_(\d+)__")

_SPACE_ADVICE = {
    r"(?m)^ *\t": " Indent with spaces, not tabs.",
    "\u00a0": " Replace its no-break spaces, which come with text pasted from a web page.",
}
BARE_WORD = "<name or type>"  # the key of a bare word that an override has made a mapping
_MAX_BYTES = 4 * 2**20


class ShellText(str):
    """Text from the command line or the environment: its paths start at the working folder."""


def _parse(text: str) -> object:
    # The braces and comma of a variable would end a value inside YAML's own braces.
    variables: list[str] = []

    def hide(match: re.Match[str]) -> str:
        variables.append(match[0])
        return f"__dbx_lib_variable_{len(variables) - 1}__"

    def show(value: str) -> str:
        return _PLACEHOLDER.sub(lambda match: variables[int(match[1])], value)

    return map_text(yaml.load(_VARIABLE.sub(hide, text), StrictLoader), _limited(show))


def _limited(change: Callable[[str], str]) -> Callable[[str], str]:
    """`change`, which may put a long variable in many places, until it has added too much."""
    added = 0

    def limited(text: str) -> str:
        nonlocal added
        added += len(changed := change(text)) - len(text)
        if added > MAX_CHARACTERS:
            raise InputError(
                f"The experiment's variables expand to more than {MAX_CHARACTERS:,} characters. "
                "Shorten them."
            )
        return changed

    return limited


def map_text(value: object, change: Callable[[str], object]) -> Any:
    """Copy nested plain values, with `change` applied to each string value."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {key: map_text(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_text(item, change) for item in value]
    return value


def read_document(path: str) -> dict[str, Any]:
    try:
        text = storage.read_text(path, "file", limit=_MAX_BYTES)
        document = _parse(text)
    except OverflowError:
        raise InputError(
            f"{path} is over {_MAX_BYTES >> 20} MiB, too large for an experiment. Check the path."
        ) from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        advice = "".join(fix for pattern, fix in _SPACE_ADVICE.items() if re.search(pattern, text))
        raise InputError(f"{path}{line} is not valid YAML: {error.problem}.{advice}") from None
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not YAML text saved as UTF-8: {error}") from None
    if not isinstance(document, dict):
        raise InputError(f"{path} must hold `key: value` lines, such as `epochs: 10`.")
    return document


def parse_value(text: str, argument: str) -> Any:
    """YAML that was typed as part of a command's `argument`."""
    try:
        return map_text(_parse(text), ShellText)
    except yaml.YAMLError as error:
        problem = getattr(error, "problem", None) or "it has a control character"
        raise InputError(
            f"The value in '{argument}' is not valid YAML; quote it. YAML says: {problem}."
        ) from None


def apply_overrides(document: dict[str, Any], overrides: Sequence[str]) -> None:
    """Apply `key.sub=value` settings in place. Values are YAML; a number indexes a list."""
    for override in overrides:
        path, equals, text = override.partition("=")
        if not equals or not path.strip():
            raise InputError(f"Cannot apply '{override}'; write it as key.sub=value.")
        value = parse_value(text, override)
        *parents, last = path.strip().split(".")
        node: Any = document
        for name in parents:
            key = _key(node, name, override)
            if isinstance(node, dict) and node.get(key) is None:
                node[key] = {}
            if isinstance(node[key], str):
                node[key] = {BARE_WORD: node[key]}
            node = node[key]
        node[_key(node, last, override)] = value


def _key(node: object, name: str, override: str) -> str | int:
    if isinstance(node, dict):
        return int(name) if name.isdecimal() and int(name) in node else name
    if isinstance(node, list) and name.isdecimal() and int(name) < len(node):
        return int(name)
    raise InputError(f"Cannot apply '{override}': {node!r} has no '{name}'. Set the whole value.")


def expand_variables(document: object) -> Any:
    return map_text(document, _limited(_expand))


def _expand(text: str) -> str:
    def lookup(match: re.Match[str]) -> str:
        name, default = match.groups()
        if os.environ.get(name):
            return os.environ[name]
        if default is None:
            raise InputError(
                f"The experiment uses the environment variable {name}, which is not set. "
                f"Set it, or give a default: ${{env:{name},default}}."
            )
        return str(default).strip()

    first = _VARIABLE.match(text)
    from_shell = isinstance(text, ShellText) or (first is not None and os.environ.get(first[1]))
    expanded = _VARIABLE.sub(lookup, text)
    return ShellText(expanded) if from_shell else expanded
