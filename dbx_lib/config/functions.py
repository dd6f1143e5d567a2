"""Finds a user's function by its name, and recognises it by what it does, wherever it moves."""

import contextlib
import dis
import functools
import hashlib
import importlib
import importlib.util
import inspect
import os
import sys
import sysconfig
import types
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import numpy as np

from dbx_lib import storage
from dbx_lib.config.document import ShellText
from dbx_lib.config.schema import Anchor, anchor_path, suggest
from dbx_lib.errors import InputError

PYTHON = "{}.{}".format(*sys.version_info)  # only within one does the bytecode stay the same

_INSTALLED = ("site-packages", "dist-packages", sysconfig.get_path("stdlib"), "/databricks/")
_LIBRARIES = ("dbx_lib", "keras", "tensorflow")  # which may be upgraded under a run
# These vary with the layout of the lines, or with where a name was imported.
_IDLE_OPERATIONS = ("NOP", "EXTENDED_ARG", "PUSH_NULL")
_DESCRIPTIVE_NAMES = ("__doc__", "__module__", "__qualname__", "__firstlineno__")


def _anchor(reference: str, base: str | None) -> str:
    file, _, function = reference.rpartition(":")
    if not file.endswith(".py"):
        return reference
    return f"{anchor_path(file, base, from_shell=isinstance(reference, ShellText))}:{function}"


FunctionSetting = Annotated[str, Anchor(_anchor)] | Callable[..., Any]


def find_function(reference: str | Callable[..., Any], key: str) -> Callable[..., Any]:
    if callable(reference):
        return reference
    home, _, name = reference.rpartition(":")
    is_module = all(part.isidentifier() for part in home.split("."))
    if not (is_module or home.endswith(".py")) or not name.isidentifier():
        raise InputError(
            f"{key} is '{reference}'. Write file.py:function or package.module:function, "
            "or pass the function itself in Python."
        )
    try:
        module = _run_file(home) if home.endswith(".py") else importlib.import_module(home)
    except (ImportError, SyntaxError, FileNotFoundError) as error:
        raise InputError(f"Cannot import {home} for {key}: {error}.") from None
    if not callable(function := getattr(module, name, None)):
        public = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
        raise InputError(f"{home} has no function '{name}'. {suggest(name, public)}")
    return function


def _run_file(path: str) -> types.ModuleType:
    module = types.ModuleType("dbx_lib_own_code")
    module.__file__ = path
    code = compile(storage.read_bytes(path), path, "exec")
    folder = os.path.dirname(storage.local_path(path) or "")
    if folder and folder not in sys.path:
        sys.path.append(folder)  # as for a script, the files beside it can be imported
    # Dataclasses look their module up. It then leaves, so its functions reach the ranks by value.
    sys.modules[module.__name__] = module
    try:
        exec(code, vars(module))
    finally:
        del sys.modules[module.__name__]
    return module


def code_digest(function: Callable[..., object]) -> str:
    """Of the bytecode, and of the user's other functions, classes and values that it names.

    So comments, layout, local names and the rest of the file do not count, and a function needs no
    source file. What it reads at run time, from a file or the environment, is not seen.
    """
    package = str(getattr(function, "__module__", "")).partition(".")[0]
    return hashlib.sha256(repr(_CodeWalk(package).value(function)).encode()).hexdigest()


def source_digest(function: Any) -> str | None:
    """Of the whole file, or notebook cell, that holds it."""
    try:
        return hashlib.sha256("".join(inspect.findsource(function)[0]).encode()).hexdigest()
    except (OSError, TypeError):
        return None


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


class _CodeWalk:
    """Turns what a function reaches into plain values. `package` is the user's, if installed."""

    def __init__(self, package: str) -> None:
        self._package = package
        self._seen: dict[int, tuple[int, object]] = {}  # each is held, so that its id stays its own

    def _is_own(self, module: str | None) -> bool:
        package = (module or "__main__").partition(".")[0]
        if package in _LIBRARIES or package in sys.stdlib_module_names:
            return False
        if package in (self._package, "__main__"):
            return True
        try:
            spec = importlib.util.find_spec(package)
        except (ImportError, ValueError):
            spec = None
        place = spec and (spec.origin or next(iter(spec.submodule_search_locations or ()), ""))
        return not (place and any(part in place for part in _INSTALLED))

    def value(self, value: object, names: tuple[str, ...] = ()) -> object:
        """`names` are those that the code may look up in a module."""
        if isinstance(value, os.PathLike) or (isinstance(value, str) and os.path.isabs(value)):
            return "a path"  # which moves with the code
        if value is None or isinstance(value, int | float | complex | str | bytes | range | slice):
            return repr(value)
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            return value.shape, value.dtype.str, hashlib.sha256(value.tobytes()).hexdigest()
        if isinstance(value, tuple):
            return [self.value(item) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(repr(self.value(item)) for item in value)
        key = hash((id(value), names)) if isinstance(value, types.ModuleType) else id(value)
        if key in self._seen:
            return "again", self._seen[key][0]
        self._seen[key] = len(self._seen), value
        return self._compound(value, names)

    def _compound(self, value: Any, names: tuple[str, ...]) -> object:
        if isinstance(value, list):
            return self.value(tuple(value))
        if isinstance(value, dict):
            return self.value(tuple(value.items()))
        if isinstance(value, functools.partial):
            return self.value((value.func, value.args, value.keywords))
        if isinstance(value, types.MethodType):
            return self.value((value.__func__, value.__self__))
        if isinstance(value, property):
            return self.value(value.fget)
        if isinstance(value, types.ModuleType):
            if not self._is_own(value.__name__):
                return value.__name__
            return [self.value(vars(value)[n], names) for n in names if n in vars(value)]
        if isinstance(value, type):
            return self._class(value)
        # By its globals, since a decorator's wrapper takes the module of what it wraps.
        if isinstance(value, types.FunctionType) and self._is_own(
            value.__globals__.get("__name__")
        ):
            return self._function(value)
        if wrapped := inspect.getattr_static(value, "__wrapped__", None):
            return self.value(value.__wrapped__ if inspect.isdatadescriptor(wrapped) else wrapped)
        return value.__name__ if inspect.isroutine(value) else self._instance(value)

    def _class(self, kind: type) -> object:
        if not self._is_own(kind.__module__):
            return kind.__name__
        members = {
            name: member
            for name, member in vars(kind).items()
            if name in ("__init__", "__call__", "__post_init__") or not name.startswith("__")
        }
        return self.value((kind.__bases__, tuple(sorted(members.items()))))

    def _instance(self, value: Any) -> object:
        settings = {}
        if hasattr(type(value), "get_config"):  # only numbers are alike in every Keras
            with contextlib.suppress(Exception):
                settings = {k: v for k, v in value.get_config().items() if type(v) in (int, float)}
                settings.pop("seed", None)
        elif self._is_own(type(value).__module__):
            settings = getattr(value, "__dict__", {})
        return self.value((type(value), tuple(sorted(settings.items()))))

    def _function(self, function: types.FunctionType) -> object:
        codes, reached = list(_codes(function.__code__)), []
        names = tuple(dict.fromkeys(name for code in codes for name in code.co_names))
        for step in (step for code in codes for step in dis.get_instructions(code)):
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval != "__name__":
                reached.append(function.__globals__.get(step.argval, step.argval))
            elif step.opname == "IMPORT_NAME" and step.argval and self._is_own(step.argval):
                with contextlib.suppress(Exception):  # calling the function will report it
                    reached.append(importlib.import_module(step.argval))
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # it is empty
                reached.append(cell.cell_contents)
        defaults = self.value((function.__defaults__, function.__kwdefaults__))
        return self._steps(function.__code__), defaults, [self.value(x, names) for x in reached]

    def _steps(self, code: types.CodeType) -> list[object]:
        every = list(dis.get_instructions(code))
        steps = [step for step in every if step.opname not in _IDLE_OPERATIONS]
        labels = [
            n
            for n, s in enumerate(steps)
            if s.opname == "STORE_NAME" and s.argval in _DESCRIPTIVE_NAMES
        ]
        steps = [step for n, step in enumerate(steps) if n not in labels and n + 1 not in labels]
        offsets, found = [step.offset for step in steps], list[object]()
        variables: dict[str, int] = {name: n for n, name in enumerate(code.co_varnames)}
        for step in steps:
            argument: object = step.argval if step.opcode in dis.hasname else step.arg
            if step.opcode in dis.hasjrel:
                argument = int(np.searchsorted(offsets, step.argval))
            elif step.opcode in dis.hasfree:
                argument = variables.setdefault(step.argval, len(variables))
            elif step.opcode in dis.hasconst:
                constant = code.co_consts[step.arg or 0]
                is_code = isinstance(constant, types.CodeType)
                argument = self._steps(constant) if is_code else self.value(constant)
            found.append((step.opname.replace("LOAD_METHOD", "LOAD_ATTR"), argument))
        return found
