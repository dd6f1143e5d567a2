"""The command line follows from the functions' signatures and docstrings, and it starts quickly."""

import json
import shlex
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

import pytest

from dbx_lib import api, cli
from dbx_lib.api.arguments import PYTHON_ONLY, AnyPath, Overrides, SizeLike, as_tuple
from dbx_lib.cli.arguments import make_parser
from dbx_lib.launch.options import DEFAULT_STALL_SECONDS


@dataclass
class Received:
    values: list


def measure(
    folder: AnyPath,
    output: AnyPath,
    *,
    min_score: float = 0.5,
    unit: Literal["pixel", "metre"] = "pixel",
    size: SizeLike | None = None,
    bands: Sequence[int] = (1, 2),
    regions: bool = False,
    smooth: bool = True,
    workers: int | None = None,
    overrides: Overrides = (),
    hook: Annotated[object, PYTHON_ONLY] = None,
) -> Received:
    """Measure 100% of the `folder`.

    This paragraph is not in the help.

    Args:
        folder: The pictures' folder. In Python it may also be a path object.
        min_score: Leave out what scores less than this,
            such as 50%.
        workers, overrides: As in `tune`.
    """
    return Received([folder, output, min_score, unit, size, bands, regions, smooth, overrides])


@pytest.fixture
def new_command(monkeypatch):
    monkeypatch.setitem(api.COMMANDS, "measure", measure)


def parse(line):
    return vars(make_parser().parse_args(shlex.split(line)))


def help_of(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main([command, "--help"])
    return " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("flags", "values"),
    [
        ("", [0.5, "pixel", None, [1, 2], False, True, []]),
        (
            "--min-score 1e-3 --unit metre --size 24x32 --bands 3 4 5 --regions --no-smooth "
            "--set a=1 --set b=2",
            [0.001, "metre", [24, 32], [3, 4, 5], True, False, ["a=1", "b=2"]],
        ),
    ],
)
def test_each_argument_of_a_function_is_a_flag(new_command, capfd, flags, values):
    cli.main(["measure", "photos", "--output", "out", "--json", *flags.split()])
    assert json.loads(capfd.readouterr().out) == {"values": ["photos", "out", *values]}


def test_the_help_is_the_docstring_with_the_defaults(new_command, capsys):
    text = help_of("measure", capsys)
    assert "Measure 100% of the folder." in text
    assert "FOLDER The pictures' folder. options:" in text
    assert "--min-score X Leave out what scores less than this, such as 50%. The default is" in text
    assert "such as 50%. The default is 0.5." in text
    assert "--workers N How many ranks to start." in text  # by way of `tune`, from `train`
    assert not any(words in text for words in ("paragraph", "Python", "--hook"))


def test_the_help_states_the_real_stall_timeout(capsys):
    assert f"progress. The default is {DEFAULT_STALL_SECONDS:g}." in help_of("train", capsys)


def test_a_type_that_no_flag_can_hold_is_named(monkeypatch):
    def command(*, weights: dict[str, float] | None = None) -> str:
        return str(weights)

    monkeypatch.setitem(api.COMMANDS, "weigh", command)
    with pytest.raises(TypeError, match=r"cannot read weights.*PYTHON_ONLY"):
        make_parser()


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("demo", {"output": "runs/demo", "launcher": None}),
        ("compare a b c", {"run_dirs": ["a", "b", "c"]}),
        ("evaluate run --scales 0.75,1", {"scales": [0.75, 1.0], "full_resolution": True}),
        ("predict run in --output o --pixel-range 0 4095", {"pixel_range": [0.0, 4095.0]}),
        ("pack a.yaml --output o --resize 224", {"resize": (224, 224)}),
        ("register run --name n --threshold=", {"threshold": None}),
        ("register run --name n --threshold=0.7", {"threshold": 0.7}),
        ("tune a --run-dir r --search a=[1] --search b=[2]", {"search": ["a=[1]", "b=[2]"]}),
        ("benchmark input a.yaml --no-shuffle", {"kind": "input", "shuffle": False}),
        ("benchmark predict run", {"input": None, "batch_sizes": [1, 16]}),
        ("benchmark predict run photos", {"input": "photos"}),
    ],
)
def test_values_that_have_a_form_of_their_own(line, expected):
    parsed = parse(line)
    assert {name: parsed[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("train a.yaml", "required: --run-dir"),
        ("predict run photos", "required: --output"),
        ("train a.yaml --run-dir r --work 2", "unrecognized arguments: --work"),
        ("evaluate run --builder b", "unrecognized arguments: --builder"),
        ("init photos --json", "unrecognized arguments: --json"),
        ("evaluate run --split train", "invalid choice"),
        ("evaluate run --scales 1;2", "not a list such as"),
        ("pack a.yaml --output o --resize big", "not a size such as"),
        ("register run --name n --threshold high", "not a number such as"),
    ],
)
def test_a_usage_error_has_status_2(line, words, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(line.split())
    assert words in capsys.readouterr().err


def test_a_range_stands_for_a_list_and_text_does_not():
    assert [as_tuple(value) for value in (range(1, 3), "12", 7, None)] == [(1, 2), "12", 7, None]


def test_help_and_usage_errors_load_no_slow_library():
    script = """
import contextlib, sys
from dbx_lib import cli
for words in (["--help"], ["export", "--help"], ["register", "--wrong"]):
    with contextlib.suppress(SystemExit):
        cli.main(words)
assert not {"tensorflow", "keras", "pyspark", "mlflow", "numpy"} & set(sys.modules)
"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert "--int8" in ended.stdout
