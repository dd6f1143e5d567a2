"""Makes the parser from the signatures and docstrings of the functions in `api.COMMANDS`.

`api/arguments.py` has the rules, and the annotations that change them. The help leaves out what
an entry says from "In Python" on, and it follows "As in `train`." to that function's entry.
"""

import argparse
import inspect
import os
import re
from collections.abc import Callable, Sequence
from types import NoneType, UnionType
from typing import Annotated, Any, ForwardRef, Literal, Union, get_args, get_origin

from dbx_lib import api
from dbx_lib.api.arguments import PYTHON_ONLY, Flag

Command = Callable[..., object]
Options = dict[str, Any]  # for `add_argument`

_GROUPS = {"benchmark": "Measure speed, and find what limits it."}
_NUMBERS: dict[object, str] = {int: "N", float: "X"}  # with their placeholders


def make_parser(
    kind: type[argparse.ArgumentParser] = argparse.ArgumentParser,
) -> argparse.ArgumentParser:
    parser = kind(prog="dbx-lib", description="Distributed image training on Databricks and Spark.")
    groups = {"": parser.add_subparsers(dest="command", required=True)}
    for words, function in api.COMMANDS.items():
        group, _, name = words.rpartition(" ")
        if group not in groups:
            outer = groups[""].add_parser(group, help=_GROUPS[group])
            groups[group] = outer.add_subparsers(dest="kind", required=True)
        summary = _plain((inspect.getdoc(function) or "").split("\n\n")[0])
        # An abbreviation that works today would break when a flag is added.
        own = groups[group].add_parser(
            name, help=summary.replace("%", "%%"), description=summary, allow_abbrev=False
        )
        _add_arguments(own, function)
    return parser


def _add_arguments(parser: argparse.ArgumentParser, function: Command) -> None:
    signature = inspect.signature(function)
    for position, parameter in enumerate(signature.parameters.values()):
        hint, marks = parameter.annotation, list[object]()
        if get_origin(hint) is Annotated:
            hint, *marks = get_args(hint)
        if PYTHON_ONLY in marks or parameter.kind is parameter.VAR_POSITIONAL:
            continue
        flag = next((mark for mark in marks if isinstance(mark, Flag)), Flag())
        has_default = parameter.default is not parameter.empty
        options = _read_value(parameter, hint, flag)
        if has_default:  # as a list, to which argparse can append
            default = parameter.default
            options["default"] = list(default) if isinstance(default, tuple) else default
        if flag.is_positional or (position == 0 and not has_default):
            name, options["metavar"] = parameter.name, parameter.name.upper()
            if has_default:
                options["nargs"] = "?"
        else:
            name = flag.name or f"--{parameter.name.replace('_', '-')}"
            options |= {"dest": parameter.name, "required": flag.is_required or not has_default}
        if flag.placeholder:
            options["metavar"] = flag.placeholder
        text = " ".join([_plain(_meaning(function, parameter.name)), *_usage_notes(options)])
        parser.add_argument(name, help=text.replace("%", "%%"), **options)
    if signature.return_annotation is not str:  # text has no fields to print
        parser.add_argument(
            "--json", action="store_true", help="Print the result as one JSON object."
        )


# From a type to the way in which its value is written.


def _read_value(parameter: inspect.Parameter, hint: object, flag: Flag) -> Options:
    match flag.form:
        case "several":
            return {"nargs": "+"}
        case "repeated":
            return {"action": "append"}
        case "commas":
            return {"type": _numbers, "metavar": "A,B"}
        case "may_be_empty":
            return {"type": _number_or_none, "metavar": "X"}
    is_union = get_origin(hint) in (Union, UnionType)
    kinds = [kind for kind in (get_args(hint) if is_union else [hint]) if kind is not NoneType]
    if os.PathLike[str] in kinds:
        return {"metavar": "DIR"}
    if str in kinds or isinstance(hint, str | ForwardRef):
        return {}
    if set(kinds) == {int, tuple[int, int]}:
        return {"type": _size, "metavar": "SIZE"}
    if kinds == [bool]:
        if parameter.default is not True:
            return {"action": "store_true"}
        return {"action": "store_false" if flag.name else argparse.BooleanOptionalAction}
    if len(kinds) == 1:
        origin, parts = get_origin(kinds[0]), get_args(kinds[0])
        if origin is Literal:
            return {"choices": parts}
        if kinds[0] in _NUMBERS:
            return {"type": kinds[0], "metavar": _NUMBERS[kinds[0]]}
        if origin in (Sequence, tuple) and len(set(parts)) == 1 and parts[0] in _NUMBERS:
            count = len(parts) if origin is tuple else "+"
            return {"type": parts[0], "metavar": _NUMBERS[parts[0]], "nargs": count}
    raise TypeError(
        f"The command line cannot read {parameter.name}, a {hint}. Annotate it with a Flag that "
        "has a form, or with PYTHON_ONLY."
    )


def _size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+)(?:x(\d+))?", text)):
        raise argparse.ArgumentTypeError(f"'{text}' is not a size such as 224 or 240x320")
    return int(match[1]), int(match[2] or match[1])


def _numbers(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"'{text}' is not a list such as 0.75,1,1.25") from None


def _number_or_none(text: str) -> float | None:
    try:
        return float(text) if text.strip() else None
    except ValueError:
        raise argparse.ArgumentTypeError(f"'{text}' is not a number such as 0.7") from None


# From a docstring to the help.


def section_entries(body: str) -> list[tuple[list[str], str]]:
    """The names and the text of each entry in a section such as `Args`, given without its title."""
    lines = re.sub(r"\n +", " ", inspect.cleandoc(f"\n{body}")).splitlines()
    entries = (line.partition(": ") for line in lines)
    return [(names.lstrip("*").split(", "), text) for names, _, text in entries]


def _meaning(function: Command, argument: str) -> str:
    section = (inspect.getdoc(function) or "").partition("\nArgs:\n")[2].split("\n\n")[0]
    text = next((text for names, text in section_entries(section) if argument in names), "")
    if other := re.fullmatch(r"As in `(\w+)`\.", text):
        return _meaning(getattr(api, other[1]), argument)
    return text.partition(" In Python")[0]


def _plain(text: str) -> str:
    return " ".join(text.replace("`", "").split())


def _usage_notes(options: Options) -> list[str]:
    """What the docstring need not say, since the signature does."""
    notes, default = [], options.get("default")
    if options.get("action") == "append":
        notes.append("Repeat the flag for each.")
    if options.get("type") is _size:
        notes.append("Write it as 224 or 240x320.")
    if isinstance(default, list):
        default = " and ".join(map(str, default))
    is_switch = options.get("action") in ("store_true", "store_false")
    if default not in (None, "") and not is_switch:
        notes.append(f"The default is {default}.")
    return notes
