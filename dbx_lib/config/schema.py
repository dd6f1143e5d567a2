"""Turns plain values into frozen settings dataclasses, checking them against their annotations.

In a union of settings classes, the `type` or `name` field, a `Literal`, says which one is meant.
Pydantic would do this job, but the runtimes disagree on its major version.
"""

import dataclasses
import difflib
import functools
import math
import numbers
import os
import re
import reprlib
import types
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self, Union, get_args, get_origin, get_type_hints

from dbx_lib import storage
from dbx_lib.config.document import BARE_WORD, ShellText
from dbx_lib.errors import InputError


@dataclass(frozen=True)
class Must:
    """An annotation: the value must `be` so, as `holds` decides."""

    be: str
    holds: Callable[[Any], bool]


@dataclass(frozen=True)
class Anchor:
    """An annotation: the text may hold a relative path, which `apply(text, base)` fixes."""

    apply: Callable[[str, str | None], str]


# An annotation: a list of one entry may be written as that entry.
MAY_BE_ONE = object()


def anchor_path(path: str, base: str | None, *, from_shell: bool = False) -> str:
    beside_file, here = storage.absolute(path, base), storage.absolute(path)
    if not (from_shell or isinstance(path, ShellText)) or here == beside_file:
        return beside_file
    return beside_file if storage.exists(beside_file) and not storage.exists(here) else here


def at_most(limit: float) -> Must:
    return Must(f"at most {limit:,}", lambda value: value <= limit)


# Any whole number has this limit. One that sizes something in memory also needs `at_most`.
_LARGEST_WHOLE = "1e19"

Count = Annotated[int, Must("1 or more", lambda value: value >= 1)]
Whole = Annotated[int, Must("0 or more", lambda value: value >= 0)]
Positive = Annotated[float, Must("more than 0", lambda value: value > 0)]
NonNegative = Annotated[float, Must("0 or more", lambda value: value >= 0)]
Fraction = Annotated[float, Must("at least 0 and less than 1", lambda value: 0 <= value < 1)]
Probability = Annotated[float, Must("between 0 and 1", lambda value: 0 <= value <= 1)]
Share = Annotated[float, Must("more than 0 and at most 1", lambda value: 0 < value <= 1)]
ProperShare = Annotated[float, Must("more than 0 and less than 1", lambda value: 0 < value < 1)]
Location = Annotated[str, Must("a path", bool), Anchor(anchor_path)]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Base of all settings: fields are converted and checked however the object was made."""

    def __post_init__(self) -> None:
        cls: type = type(self)
        for name, hint in _hints(cls).items():
            object.__setattr__(self, name, convert(getattr(self, name), hint, name))
        self.check()

    def check(self) -> None:
        """Raise `InputError` if fields that are valid alone do not fit together."""

    @classmethod
    def adopt(cls, value: object) -> Self | None:
        """The settings that a Python object, such as a DataFrame, stands for, if any."""
        return None


@functools.cache
def _hints(cls: type) -> dict[str, Any]:
    hints = get_type_hints(cls, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls)}


def suggest(word: object, choices: Iterable[object], *, otherwise: str = "Use one of") -> str:
    names = [str(choice) for choice in choices]
    nearest = difflib.get_close_matches(str(word), names, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"{otherwise}: {', '.join(names)}."


def convert(value: Any, hint: Any, key: str, base: str | None = None) -> Any:
    """Return `value` as `hint` describes it. `key` is for messages, `base` for relative paths."""
    origin, arguments = get_origin(hint), get_args(hint)
    if value is None and (origin in (tuple, dict) or _is_settings(hint)):
        value = () if origin is tuple else {}  # a key whose entries are all commented out
    if origin is Annotated:
        if MAY_BE_ONE in arguments and not isinstance(value, list | tuple | None):
            value = [value]
        value = convert(value, arguments[0], key, base)
        for rule in arguments[1:]:
            if isinstance(rule, Must) and not rule.holds(value):
                raise InputError(f"{key} must be {rule.be}, not {reprlib.repr(value)}.")
            if isinstance(rule, Anchor):
                value = rule.apply(value, base)
        return value
    if origin in (Union, types.UnionType):
        return _convert_union(value, arguments, key, base)
    if origin is Literal:
        if (choice := _match(value, arguments)) is not None:
            return choice
        raise InputError(f"{key} cannot be {value!r}. {suggest(value, arguments)}")
    if origin is tuple:
        return _convert_tuple(value, arguments, key, base)
    if origin is dict:
        if not isinstance(value, Mapping):
            raise InputError(f"{key} must be a mapping such as {{255: 1}}, not {value!r}.")
        return {
            convert(name, arguments[0], f"a key of {key}"): convert(item, arguments[1], key)
            for name, item in value.items()
        }
    if _is_settings(hint):
        return _convert_settings(value, [hint], key, base)
    if hint is object:
        return value
    return _convert_scalar(value, hint, key)


def folded(word: object) -> str:
    """The same for words that differ only in case, `_` and `-`."""
    return re.sub("[-_]", "", str(word)).lower()


def _match(value: object, choices: Collection[object]) -> object:
    return next((choice for choice in choices if folded(choice) == folded(value)), None)


def _is_settings(hint: object) -> bool:
    return isinstance(hint, type) and issubclass(hint, Settings)


def _convert_union(value: object, hints: tuple[Any, ...], key: str, base: str | None) -> object:
    unset = value is None or (isinstance(value, str) and value in ("", "null"))
    if unset and types.NoneType in hints:
        return None
    if callable(value) and any(get_origin(hint) is Callable for hint in hints):
        return value
    options = [h for h in hints if h is not types.NoneType and get_origin(h) is not Callable]
    if all(map(_is_settings, options)):
        if value is False and types.NoneType in hints:
            return None
        return _convert_settings(value, options, key, base)
    if options == [int, str] and isinstance(value, float) and value % 1:
        return str(value)
    if options == [int, str] and isinstance(value, str):  # JSON's keys are text, even numbers
        return int(value) if re.fullmatch(r"-?(0|[1-9][0-9]{0,18})", value) else value
    if isinstance(value, str) and any(value in get_args(hint) for hint in options):
        return value  # a word that stands beside another type
    kind = (
        tuple if isinstance(value, list | tuple) else dict if isinstance(value, Mapping) else None
    )
    fitting = [h for h in options if {tuple: tuple, dict: dict}.get(get_origin(h)) is kind]
    return convert(value, (fitting or options)[0], key, base)


def _convert_tuple(
    value: object, hints: tuple[object, ...], key: str, base: str | None
) -> tuple[object, ...]:
    if not isinstance(value, list | tuple):
        raise InputError(f"{key} must be a list in square brackets, not {value!r}.")
    if hints[-1] is Ellipsis:
        hints = hints[:1] * len(value)
    if len(value) != len(hints):
        raise InputError(f"{key} must have {len(hints)} entries, not {list(value)!r}.")
    return tuple(convert(value[i], hint, f"{key}.{i}", base) for i, hint in enumerate(hints))


def _convert_scalar(value: object, hint: type, key: str) -> bool | str | float:
    if hint is bool:
        if str(value).lower() in ("true", "false"):
            return str(value).lower() == "true"
    elif hint is str:
        if isinstance(value, str):
            return value
        if isinstance(value, os.PathLike | int | float) and not isinstance(value, bool):
            return str(value)
    elif isinstance(value, str | numbers.Real) and not isinstance(value, bool):
        # Text too: variables are text, and so is `1e-3` to YAML 1.1.
        try:
            number = float(value)
        except ValueError:
            number = math.nan
        except OverflowError:
            number = math.inf
        if hint is int and abs(number) > float(_LARGEST_WHOLE):
            raise InputError(
                f"{key} must be a whole number of at most {_LARGEST_WHOLE}, not {number:g}."
            )
        if math.isfinite(number) and (hint is float or number.is_integer()):
            return hint(value if isinstance(value, int) else number)
    wanted = {bool: "true or false", str: "text", int: "a whole number", float: "a number"}[hint]
    raise InputError(f"{key} must be {wanted}, not {value!r}.")


def _tag_field(cls: type) -> str | None:
    hints = _hints(cls)
    return next((n for n in ("type", "name") if get_origin(hints.get(n)) is Literal), None)


def _pick_class(value: Mapping[str, Any], classes: list[type], key: str) -> type:
    tagged = {cls: field for cls in classes if (field := _tag_field(cls))}
    if not tagged:
        return classes[0]
    field = next(iter(tagged.values()))
    by_tag = {tag: cls for cls in tagged for tag in get_args(_hints(cls)[field])}
    if field in value:
        if (tag := _match(value[field], by_tag)) is None:
            hint = suggest(value[field], by_tag)
            raise InputError(f"{key}.{field} cannot be {value[field]!r}. {hint}")
        return by_tag[tag]
    for cls in classes:
        if cls not in tagged and next(iter(_required(cls))) in value:
            return cls
    _check_keys(value, {name: None for cls in classes for name in _hints(cls)}, key)
    raise InputError(f"{key} needs a '{field}'. Use one of: {', '.join(by_tag)}.")


def _required(cls: type) -> list[str]:
    return [
        field.name
        for field in dataclasses.fields(cls)
        if field.default is field.default_factory is dataclasses.MISSING
    ]


def _check_keys(value: Mapping[str, Any], hints: Mapping[str, Any], key: str) -> None:
    for name in value:
        if name in hints:
            continue
        homes = [
            outer
            for outer, hint in hints.items()
            if any(_is_settings(cls) and name in _hints(cls) for cls in (hint, *get_args(hint)))
        ]
        advice = suggest(name, hints, otherwise="Delete it, or use one of")
        advice = f"It belongs under '{homes[0]}'." if homes else advice
        raise InputError(f"Unknown key '{_dotted(key, name)}'. {advice}")


def _dotted(key: str, name: str) -> str:
    return f"{key}.{name}" if key else name


def _convert_settings(value: Any, classes: list[Any], key: str, base: str | None) -> object:
    if isinstance(value, tuple(classes)):
        return value
    if adopted := next(filter(None, (cls.adopt(value) for cls in classes)), None):
        return adopted
    if field := _tag_field(classes[0]):
        value = {BARE_WORD: value} if isinstance(value, str) else value
        if isinstance(value, Mapping) and BARE_WORD in value:
            value = {field: value[BARE_WORD]} | {k: v for k, v in value.items() if k != BARE_WORD}
    elif value is True and not _required(classes[0]):  # switched on, with its defaults
        value = {}
    if not isinstance(value, Mapping):
        raise InputError(f"{key} must be a mapping of keys to values, not {reprlib.repr(value)}.")
    cls = _pick_class(value, classes, key)
    hints = _hints(cls)
    _check_keys(value, hints, key)
    if missing := [_dotted(key, name) for name in _required(cls) if name not in value]:
        raise InputError(f"Add the required key{'s' * (len(missing) > 1)} {', '.join(missing)}.")
    fields = {name: convert(value[name], hints[name], _dotted(key, name), base) for name in value}
    try:
        return cls(**fields)
    except InputError as error:
        raise InputError(f"{key}: {error}" if key else str(error)) from None


def to_plain(value: Any) -> Any:
    """Settings as dicts, lists and scalars. Callables stay as they are."""
    if isinstance(value, Settings):
        names = [field.name for field in dataclasses.fields(value)]
        names.sort(key=lambda name: name not in ("type", "name"))
        return {name: to_plain(getattr(value, name)) for name in names}
    if isinstance(value, Mapping):
        return {name: to_plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain(item) for item in value]
    return str.__str__(value) if isinstance(value, ShellText) else value


def flatten(plain: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested dicts as one dict with dotted keys."""
    flat = {}
    for name, value in plain.items():
        if isinstance(value, Mapping) and value:
            flat.update(flatten(value, f"{prefix}{name}."))
        else:
            flat[f"{prefix}{name}"] = value
    return flat


# The sizes that several settings share. Their limits stop a slip of the keyboard, and no more.

MAX_PICTURE_PIXELS = 2**30


def _fits(size: int | tuple[int, int]) -> bool:
    height, width = size if isinstance(size, tuple) else (size, size)
    return height * width <= MAX_PICTURE_PIXELS


_FITS = Must(f"at most {MAX_PICTURE_PIXELS:,} pixels, which is 32,768 by 32,768", _fits)

Side = Annotated[Count, _FITS]
PictureSize = Annotated[Count | tuple[Count, Count], _FITS]
BatchSize = Annotated[Count, at_most(100_000_000)]
Channels = Annotated[Count, at_most(65_536)]
Workers = Annotated[Count, at_most(4_096)]
