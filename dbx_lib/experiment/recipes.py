"""The experiments that ship with the package, which `recipe:NAME` stands for."""

from pathlib import Path

from dbx_lib.config.schema import suggest
from dbx_lib.errors import InputError

_PREFIX = "recipe:"
_PACKAGE = Path(__file__).parents[1]


def find_recipe(given: object) -> str | None:
    """The recipe's file, or None if `given` is not of that form."""
    if not (isinstance(given, str) and given.startswith(_PREFIX)):
        return None
    folder = _PACKAGE / "recipes"
    if not folder.is_dir():  # a checkout, whose conf/ the wheel copies there
        folder = _PACKAGE.parent / "conf"
    files = {file.stem: file for file in sorted(folder.glob("*.yaml"))}
    if (name := given.removeprefix(_PREFIX).strip()) not in files:
        raise InputError(f"There is no recipe '{name}'. {suggest(name, list(files))}")
    return str(files[name])
