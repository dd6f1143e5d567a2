"""Writes the pages in `reference/` from the source: `make reference`."""

import argparse
import ast
import dataclasses
import functools
import importlib
import inspect
import io
import tokenize
from collections.abc import Callable, Iterator
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

import yaml

import dbx_lib
from dbx_lib.cli.arguments import make_parser, section_entries
from dbx_lib.config.schema import Must, Settings, to_plain
from dbx_lib.launch.worker import Worker

FOLDER = Path(__file__).with_name("reference")
_NOTICE = "This page is generated from the source by `make reference`, so do not edit it."
_SCALARS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_MOST_CHOICES = 8


def _table(titles: list[str], rows: list[list[str]]) -> list[str]:
    lines = [titles, ["---"] * len(titles), *rows]
    text = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in lines]
    return [*text, ""] if rows else []


def _sentence(text: str) -> str:
    return text and text[0].upper() + text[1:] + "." * (text[-1] not in ".?")


@functools.cache
def _own_comments(cls: type) -> dict[str, str]:
    """By field, the comment at the end of its line, or else the one above it."""
    source = inspect.getsource(cls)
    tokens = tokenize.generate_tokens(io.StringIO(source).readline)
    comments = {token.start[0]: token for token in tokens if token.type == tokenize.COMMENT}
    found = {}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
            first = node.lineno
            while first - 1 in comments and comments[first - 1].line.lstrip().startswith("#"):
                first -= 1
            lines = range(first, (node.end_lineno or node.lineno) + 1)
            words = " ".join(comments[n].string.lstrip("# ") for n in lines if n in comments)
            found[node.target.id] = _sentence(words)
    return found


def comment_of(cls: type, name: str) -> str:
    homes = (home for home in cls.__mro__ if home.__module__.startswith("dbx_lib"))
    return next(filter(None, (_own_comments(home).get(name) for home in homes)), "")


def _settings_in(hint: Any) -> tuple[type, ...]:
    if isinstance(hint, type) and issubclass(hint, Settings):
        return (hint,)
    return tuple(cls for part in get_args(hint) for cls in _settings_in(part))


def _values(hint: Any) -> str:
    origin, parts = get_origin(hint), get_args(hint)
    if origin is Annotated:
        rules = [rule.be for rule in parts[1:] if isinstance(rule, Must)]
        said = f" ({', and '.join(rules)})" if rules else ""
        return "a path" if "a path" in rules else _values(parts[0]) + said
    if origin is Literal:
        return " or ".join(f"`{choice}`" for choice in parts)
    if origin in (tuple, dict):
        return "a list" if origin is tuple else "a mapping"
    if origin is Callable:
        return "a function"
    if parts:
        return " or ".join(dict.fromkeys(_values(part) for part in parts if part is not NoneType))
    return _SCALARS.get(hint, "a mapping" if _settings_in(hint) else "a Python object")


def _default(field: dataclasses.Field[Any]) -> str:
    value = field.default_factory() if callable(field.default_factory) else field.default
    if value is dataclasses.MISSING:
        return "required"
    if isinstance(value, Settings):
        return f"`{value.name}`" if hasattr(value, "name") else ""
    if isinstance(value, tuple):
        value = [item.name if isinstance(item, Settings) else item for item in value]  # type: ignore[attr-defined]
    text = yaml.safe_dump(to_plain(value), default_flow_style=True).removesuffix("\n...\n")
    return f"`{text.strip()}`"


def _tag(cls: type) -> tuple[str, tuple[str, ...]]:
    """The key that picks this class among others, and its values."""
    hints = get_type_hints(cls)
    key = next((n for n in ("type", "name") if get_origin(hints.get(n)) is Literal), "")
    return key, get_args(hints.get(key))


def _about(cls: type) -> str:
    """Without a docstring, `dataclass` has put the signature in its place."""
    text = inspect.cleandoc(cls.__doc__ or "").split("\n\n")[0]
    return comment_of(cls, _tag(cls)[0]) if text.startswith(f"{cls.__name__}(") else text


def _key_sections(key: str, classes: tuple[type, ...], seen: dict[Any, str]) -> list[str]:
    below: list[str] = []

    def rows_of(cls: type) -> Iterator[list[str]]:
        hints = get_type_hints(cls, include_extras=True)
        for field in dataclasses.fields(cls):
            values, name = _values(hints[field.name]), f"{key}.{field.name}".lstrip(".")
            if not field.metadata.get("is_key", True):
                continue
            if inner := _settings_in(hints[field.name]):
                if inner not in seen:
                    seen[inner] = name
                    below.extend([f"## {name}", "", *_key_sections(name, inner, seen)])
                values = f"see [{seen[inner]}](#{seen[inner].replace('.', '')})"
            if field.name != _tag(cls)[0]:
                yield [f"`{field.name}`", values, _default(field), comment_of(cls, field.name)]

    titles = ["Key", "Values", "Default", "Meaning"]
    rows = {cls: list(rows_of(cls)) for cls in classes}
    shared = [row for row in rows[classes[0]] if all(row in own for own in rows.values())]
    lines = ["Every kind takes these keys.", ""] * bool(shared and classes[1:])
    lines += _table(titles, shared)
    for cls in classes if classes[1:] else ():
        (tag, names), own = _tag(cls), [row for row in rows[cls] if row not in shared]
        listed = ", ".join(f"`{name}`" for name in names)
        title = f"`{tag}`: {listed}" if names else f"With {own[0][0]}"
        if len(names) > _MOST_CHOICES:
            title, own = (
                f"Other values of `{tag}`",
                [[f"`{tag}`", listed, "required", "Which one."], *own],
            )
        lines += [f"### {title}", "", _about(cls), "", *_table(titles, own)]
    return lines + below


def experiment_page() -> list[str]:
    return [
        "# Experiment keys",
        "",
        "[Experiments](../guides/experiments.md) shows how to write one.",
        "",
        *_key_sections("", (dbx_lib.Experiment,), {}),
    ]


def _signature(value: Any) -> str:
    signature = inspect.signature(value)
    bare = [
        p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"
    ]
    result = signature.return_annotation
    name = "" if result in (signature.empty, None) else getattr(result, "__name__", str(result))
    return str(inspect.Signature(bare)) + (f" -> {name}" if name else "")


def _docstring(value: Any) -> list[str]:
    lines = []
    for part in (inspect.getdoc(value) or "").split("\n\n"):
        title, _, body = part.partition(":\n")
        body = inspect.cleandoc(f"\n{body}")
        if title == "Example":
            lines += ["```python", body, "```", ""]
        elif title in ("Args", "Raises", "Attributes"):
            titles = [{"Args": "Argument", "Attributes": "Attribute"}.get(title, title), "Meaning"]
            rows = [[f"`{'`, `'.join(names)}`", text] for names, text in section_entries(body)]
            lines += _table(titles, rows)
        else:
            lines += [f"**Returns:** {body}" if title == "Returns" else part, ""]
    return lines


def _result_class(function: Callable[..., object]) -> object:
    """A name in quotes is one that the function's module imports only for type checkers."""
    result = inspect.signature(function).return_annotation
    source = Path(inspect.getfile(function)).read_text(encoding="utf-8")
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and result in (name.name for name in node.names):
            return getattr(importlib.import_module(str(node.module)), result)
    return result


def _fields(result: object) -> list[str]:
    if not (isinstance(result, type) and dataclasses.is_dataclass(result)):
        return []
    names = ", ".join(f"`{field.name}`" for field in dataclasses.fields(result))
    return [f"`{result.__name__}` has the fields {names}.", ""]


def python_page() -> list[str]:
    lines = ["# Python functions and classes", ""]
    for module in (dbx_lib, dbx_lib.models, dbx_lib.data):
        for name in sorted(module.__all__, key=lambda name: (name[0].isupper(), name)):
            if not callable(value := getattr(module, name)):
                continue
            lines += [f"## {module.__name__}.{name}", ""]
            if inspect.isfunction(value):
                lines += [f"`{name}{_signature(value)}`", "", *_docstring(value)]
                lines += _fields(_result_class(value))
            elif issubclass(value, Settings):
                where = "Its arguments are the keys in the [experiment reference](experiment.md)."
                lines += [f"{_about(value)} {where}", ""]
            else:
                lines += _docstring(value) + _fields(value)
    lines += ["## Worker", "", *_docstring(Worker)]
    for name, method in inspect.getmembers(Worker, inspect.isfunction):
        if not name.startswith("_"):
            lines += [
                f"### Worker.{name}",
                "",
                f"`{name}{_signature(method)}`",
                "",
                *_docstring(method),
            ]
    return lines


def _commands(parser: argparse.ArgumentParser, about: str) -> Iterator[str]:
    rows = []
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for choice in action._choices_actions:
                yield from _commands(action.choices[choice.dest], choice.help or "")
            return
        if not isinstance(action, argparse._HelpAction):
            name = ", ".join(action.option_strings) or str(action.metavar or action.dest.upper())
            choices = ", ".join(f"`{choice}`" for choice in action.choices or ())
            meaning = _sentence((action.help or "") % vars(action))
            meaning += f" It is one of {choices}." * bool(choices)
            rows.append([f"`{name}`", "yes" if action.required else "no", meaning])
    yield from (f"## {parser.prog}", "", _sentence(about), "")
    yield from _table(["Argument", "Required", "Meaning"], rows)


def commands_page() -> list[str]:
    return ["# Commands", "", *_commands(make_parser(), "")]


def pages() -> dict[Path, str]:
    made = {"experiment": experiment_page(), "python": python_page(), "commands": commands_page()}
    return {
        FOLDER / f"{name}.md": "\n".join([title, "", _NOTICE, *lines])
        for name, (title, *lines) in made.items()
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
