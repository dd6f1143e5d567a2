"""Reads a YAML file into plain values, then applies `--set` overrides and `${env:...}`."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from dbx_lib import storage
from dbx_lib.errors import InputError

_VARIABLE = re.compile(r"\$\{env:\s*(\w+)\s*(?:,([^}]*))?\}")
_PLACEHOLDER = re.compile(r"__dbx_lib_variable_(\d+)__")


class ShellText(str):
    """Text from the command line or the environment: its paths start at the working folder."""


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"the key '{key.value}' is given twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


# No setting is a date, but runs and folders are often named after one.
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)


def _parse(text: str) -> Any:
    # The braces and comma of a variable would end a value inside YAML's own braces.
    variables: list[str] = []

    def hide(match: re.Match[str]) -> str:
        variables.append(match[0])
        return f"__dbx_lib_variable_{len(variables) - 1}__"

    def show(value: str) -> str:
        return _PLACEHOLDER.sub(lambda match: variables[int(match[1])], value)

    return map_text(yaml.load(_VARIABLE.sub(hide, text), _Loader), show)


def map_text(value: Any, change: Any) -> Any:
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
        # YAML's reader knows the encodings that editors save in.
        reader = yaml.reader.Reader(storage.read_bytes(path))
        document = _parse(reader.buffer.rstrip("\0").lstrip("\ufeff"))
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror or error}. Check the path."
        ) from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line} is not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not YAML text saved as UTF-8: {error}") from None
    if not isinstance(document, dict):
        raise InputError(f"{path} must hold `key: value` lines, such as `epochs: 10`.")
    return document


def apply_overrides(document: dict[str, Any], overrides: Sequence[str]) -> None:
    """Apply `key.sub=value` settings in place. Values are YAML; a number indexes a list."""
    for override in overrides:
        path, equals, text = override.partition("=")
        if not equals or not path.strip():
            raise InputError(f"Cannot apply '{override}'; write it as key.sub=value.")
        try:
            value = map_text(_parse(text), ShellText)
        except yaml.YAMLError:
            raise InputError(f"The value in '{override}' is not valid YAML; quote it.") from None
        *parents, last = path.strip().split(".")
        node: Any = document
        for name in parents:
            key = _key(node, name, override)
            if isinstance(node, dict) and node.get(key) is None:
                node[key] = {}
            node = node[key]
        node[_key(node, last, override)] = value


def _key(node: Any, name: str, override: str) -> str | int:
    if isinstance(node, dict):
        return int(name) if name.isdecimal() and int(name) in node else name
    if isinstance(node, list) and name.isdecimal() and int(name) < len(node):
        return int(name)
    raise InputError(f"Cannot apply '{override}': {node!r} has no '{name}'. Set the whole value.")


def expand_variables(document: Any) -> Any:
    return map_text(document, _expand)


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
