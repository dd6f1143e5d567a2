"""Packs a function for ranks that have neither the driver's files nor its Spark session."""

import contextlib
import functools
import inspect
import io
import marshal
import os
import pickle
import sys
import sysconfig
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import cloudpickle

from dbx_lib.errors import InputError

_ON_EVERY_RANK = ("dbx_lib", "pyspark", "py4j", "sparkdl", "__main__", "__mp_main__")
_INSTALLED = ("site-packages", "dist-packages", sysconfig.get_path("stdlib"), "/databricks/")
_SPARK_TYPES = ("SparkSession", "SparkContext", "DataFrame", "RDD", "JavaObject", "DBUtils")


class _Pickler(cloudpickle.CloudPickler):
    def reducer_override(self, value: object) -> object:
        if isinstance(value, types.CodeType):  # newer cloudpickle drops a traceback's file names
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def _dumps(value: object) -> bytes:
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def pack(function: object) -> bytes:
    with own_modules_by_value():
        try:
            return _dumps(function)
        except Exception as error:
            path, culprit = _find_culprit(function, set())
            reason = error
    kind = type(culprit).__name__
    if kind not in _SPARK_TYPES:
        with contextlib.suppress(Exception):  # by name instead, for ranks that can import it
            return _dumps(function)
    where = f"'{path[-1]}'" + "".join(f" in '{name}'" for name in path[-2::-1]) if path else "it"
    advice = (
        "Spark exists only on the driver: write the data out there and pass its path."
        if kind in _SPARK_TYPES
        else f"Create it inside the function instead ({reason})."
    )
    raise InputError(
        f"The function cannot be sent to the workers, because {where} is a {kind}. {advice}"
    )


def unpack(payload: bytes) -> Callable[[], Any]:
    try:
        return pickle.loads(payload)
    except ImportError as error:
        raise InputError(
            f"A worker cannot import what it needs: {error}. Install it there."
        ) from error
    except Exception as error:
        raise InputError(
            f"The function holds something that a worker cannot unpickle ({error!r}). "
            "Create models and data sets inside the function, not outside it."
        ) from error


def pack_result(result: object) -> bytes:
    try:
        return bytes(cloudpickle.dumps(result))
    except Exception as error:
        raise InputError(
            f"The function's result, a {type(result).__name__}, cannot be sent back ({error}). "
            "Return plain values, such as history.history or model.get_weights()."
        ) from error


@contextlib.contextmanager
def own_modules_by_value() -> Iterator[None]:
    already = cloudpickle.list_registry_pickle_by_value()
    own = [m for name, m in list(sys.modules.items()) if name not in already and _is_own(name, m)]
    for module in own:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in own:
            cloudpickle.unregister_pickle_by_value(module)


def _is_own(name: str, module: object) -> bool:
    """Whether this is the user's source file, and not part of an installed package."""
    if type(module) is not types.ModuleType or name.split(".")[0] in _ON_EVERY_RANK:
        return False
    file = vars(module).get("__file__")
    if not isinstance(file, str) or not file.endswith(".py") or module.__name__ != name:
        return False
    return not any(place in os.path.abspath(file) for place in _INSTALLED)


def _find_culprit(value: object, seen: set[int]) -> tuple[list[str], object]:
    """The chain of variable names that leads to what cannot be pickled, and that thing."""
    seen.add(id(value))
    if type(value).__name__ not in _SPARK_TYPES:
        for name, part in _parts(value).items():
            if id(part) in seen:
                continue
            try:
                cloudpickle.dumps(part)
            except Exception:
                path, culprit = _find_culprit(part, seen)
                return ([name] if isinstance(name, str) else []) + path, culprit
    return [], value


def _parts(value: object) -> Mapping[Any, object]:
    if isinstance(value, functools.partial):
        return {**dict(enumerate([value.func, *value.args])), **value.keywords}
    if inspect.ismethod(value):
        return {0: value.__func__, "self": value.__self__}
    if inspect.isfunction(value):
        used = {n: value.__globals__[n] for n in _names(value.__code__) if n in value.__globals__}
        defaults = {name: p.default for name, p in inspect.signature(value).parameters.items()}
        with contextlib.suppress(ValueError):  # a cell may still be empty
            used |= inspect.getclosurevars(value).nonlocals
        return defaults | used
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return value if isinstance(value, Mapping) else getattr(value, "__dict__", {})


def _names(code: types.CodeType) -> list[str]:
    inner = [part for part in code.co_consts if isinstance(part, types.CodeType)]
    return [*code.co_names, *(name for part in inner for name in _names(part))]
