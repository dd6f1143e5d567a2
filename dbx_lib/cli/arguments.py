"""Each command's flags. Their names are those of the Python function's arguments."""

import argparse
import re
from collections.abc import Callable
from typing import Any, get_args

from dbx_lib.launch.options import DEFAULT_STALL_SECONDS, LauncherName

Add = Callable[..., Any]


def _size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+)(?:[x,](\d+))?", text)):
        raise argparse.ArgumentTypeError(f"'{text}' is not a size such as 224 or 240x320")
    return int(match[1]), int(match[2] or match[1])


def _command(commands: Any, name: str, summary: str, *groups: Callable[[Add], None]) -> Add:
    # An abbreviation that works today would break when a flag is added.
    parser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    for group in groups:
        group(parser.add_argument)
    return parser.add_argument


def _experiment(add: Add) -> None:
    add("experiment", metavar="EXPERIMENT", help="a YAML file, or recipe:NAME")
    _overrides(add)


def _run(add: Add) -> None:
    add("run_dir", metavar="RUN_DIR")
    add("--checkpoint", default="best", metavar="best|last|NAME", help="default: best")
    _overrides(add)


def _scales(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"'{text}' is not a list such as 0.75,1,1.25") from None


def _test_time_augmentation(add: Add) -> None:
    add("--sliding-window", action="store_true", help="segment at the picture's own resolution")
    add("--flip", action="store_true", help="average with the mirror image")
    add("--scales", type=_scales, default=[1.0], metavar="A,B", help="average over these zooms")


def _overrides(add: Add) -> None:
    add(
        "--set",
        dest="overrides",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="change the experiment, such as optimizer.learning_rate=0.1; may be repeated",
    )


def _json(add: Add) -> None:
    add("--json", action="store_true", help="print the result as one JSON object")


def _threshold(text: str) -> float | None:
    """A job cannot leave out a flag, only its value."""
    try:
        return float(text) if text.strip() else None
    except ValueError:
        raise argparse.ArgumentTypeError(f"'{text}' is not a number such as 0.7") from None


def _launch(add: Add) -> None:
    add("--workers", type=int, metavar="N", help="default: 1")
    _launcher(add)


def _launcher(add: Add) -> None:
    add("--launcher", default="auto", choices=get_args(LauncherName), help="default: auto")
    add(
        "--stall-timeout-seconds",
        type=float,
        metavar="S",
        help=f"fail after so long without progress (default: {DEFAULT_STALL_SECONDS:g})",
    )
    add("--network-interface", metavar="NAME", help="the one that ranks talk on, such as eth0")


def _training(commands: Any) -> None:
    summary = "Train an experiment, or go on from its last checkpoint."
    add = _command(commands, "train", summary, _experiment, _launch, _json)
    add("--run-dir", required=True, metavar="DIR", help="local, /Volumes/..., dbfs:/... or a URL")
    add("--max-steps", type=int, metavar="N", help="pause once the run has made N steps in all")
    add("--max-minutes", type=float, metavar="M", help="pause M minutes from now")
    add("--max-restarts", type=int, default=0, metavar="N", help="relaunches after a lost worker")
    add("--min-workers", type=int, metavar="N", help="go on with as few, if the cluster shrinks")

    summary = "Score a run's checkpoint."
    add = _command(commands, "evaluate", summary, _run, _test_time_augmentation, _launch, _json)
    add("--split", default="validation", choices=("validation", "test"))
    add("--full-resolution", action="store_true", help="score masks at their own size")
    add("--output", metavar="DIR", help="write a report there: classes, confusion, worst examples")
    add("--mlflow", action="store_true", help="log that report, as a child of the run")

    summary = "Search an experiment's keys with Optuna, or go on with a search."
    add = _command(commands, "tune", summary, _experiment, _launch, _json)
    add("--run-dir", required=True, metavar="DIR", help="gets each trial's run, and best.yaml")
    add(
        "--search",
        action="append",
        required=True,
        metavar="KEY=VALUES",
        help="such as [16, 32], or {low: 1e-4, high: 0.1, log: true}; may be repeated",
    )
    add("--trials", type=int, default=20, metavar="N", help="in all; default: 20")
    add("--prune-after", type=int, default=1, metavar="EPOCHS", help="default: 1; 0 prunes none")
    add("--max-restarts", type=int, default=0, metavar="N", help="relaunches after a lost worker")


def _using(commands: Any) -> None:
    summary = "Predict the classes or masks of pictures."
    add = _command(commands, "predict", summary, _run, _test_time_augmentation, _launch, _json)
    add("input", metavar="INPUT", help="a file, a folder, or a source as YAML or a YAML file")
    add("--output", required=True, metavar="DIR", help="gets predictions.csv, and any masks")
    add("--top-k", type=int, default=5, metavar="K", help="classes in the table; default: 5")
    add("--overlay", action="store_true", help="also draw each mask over its picture")
    add("--batch-size", type=int, default=32, metavar="N", help="of each worker; default: 32")

    summary = "Write a SavedModel, a Keras file and an MLflow model."
    add = _command(commands, "export", summary, _run, _json)
    add("--output", required=True, metavar="DIR", help="each export there gets the next number")

    summary = "Register a finished run's best model with MLflow."
    add = _command(commands, "register", summary, _overrides, _json)
    add("run_dir", metavar="RUN_DIR")
    add("--name", required=True, help="for Unity Catalog, catalog.schema.model")
    add("--alias", help="point this at the new version, such as champion")
    add(
        "--threshold", type=_threshold, metavar="X", help="the least to pass; of val_loss, the most"
    )
    add("--metric", metavar="NAME", help="that the threshold is for; default: the run's monitor")


def _data(commands: Any) -> None:
    summary = "Read all the data, and say whether training would fail."
    add = _command(commands, "check", summary, _experiment, _json)
    add("--output", default="runs/check", metavar="DIR", help="default: runs/check")

    summary = "Rewrite the data as evenly sized, shuffled shards."
    add = _command(commands, "pack", summary, _experiment, _json)
    add("--output", required=True, metavar="DIR", help="gets a folder for each split")
    add("--format", default="parquet", choices=("parquet", "tfrecord"), help="default: parquet")
    add("--shards", type=int, metavar="N", help="for each split; default: one per 128 MiB")
    add("--resize", type=_size, metavar="SIZE", help="to exactly 224, or HEIGHTxWIDTH")
    add("--shorter-side", type=int, metavar="N", help="shrink larger pictures, in proportion")
    add("--lossless", action="store_true", help="save resized JPEGs as PNG")


def _benchmarks(commands: Any) -> None:
    parser = commands.add_parser("benchmark", help="Measure speed, and find what limits it.")
    kinds = parser.add_subparsers(dest="kind", required=True)

    def output(add: Add) -> None:
        add("--output", default="runs/benchmark", metavar="DIR", help="default: runs/benchmark")

    summary = "Time the training data's loader alone."
    add = _command(kinds, "input", summary, _experiment, _launch, output, _json)
    add("--epochs", type=int, metavar="N", help="default: 2; of a pipe, 1")
    add("--max-steps", type=int, metavar="N", help="read only N batches of each epoch")
    add("--no-shuffle", dest="shuffle", action="store_false", help="read in the stored order")
    add("--sweep", action="store_true", help="try the loader's settings, and print the best")

    summary = "Say whether input, computing or communication limits the step."
    add = _command(kinds, "train", summary, _experiment, _launch, output, _json)
    add("--steps", type=int, metavar="N", help="in a round; default: about 2 seconds' worth")
    add("--rounds", type=int, default=3, metavar="N", help="default: 3")

    summary = "Time a trained model's throughput and latency."
    add = _command(kinds, "predict", summary, _run, _test_time_augmentation, output, _json)
    add("input", nargs="?", metavar="INPUT", help="as for predict; default: a JPEG of noise")
    add("--batch-sizes", type=int, nargs="+", default=[1, 16], metavar="N", help="default: 1 16")
    add("--calls", type=int, default=100, metavar="N", help="for each size; default: 100")
    add("--warmup", type=int, default=5, metavar="N", help="calls that do not count; default: 5")
    add("--launcher", default="auto", choices=get_args(LauncherName), help="default: auto")


def _starting(commands: Any) -> None:
    add = _command(commands, "demo", "Train a small PSPNet on scenes of handwritten digits.")
    add("--output", default="runs/demo", metavar="DIR", help="default: runs/demo")
    add("--launcher", choices=get_args(LauncherName), help="default: on Spark, if it is installed")

    summary = "Report versions, GPUs and launchers, and check that two ranks average."
    _command(commands, "doctor", summary, _launcher, _json)

    add = _command(commands, "init", "Write a commented starter experiment for your data.")
    add("data", metavar="DATA", help="a folder, a file, a source as YAML, or recipe:NAME")
    add("--masks", metavar="DIR", help="the masks of the pictures in DATA")
    add("--output", default="experiment.yaml", metavar="FILE", help="default: experiment.yaml")


def make_parser(
    kind: type[argparse.ArgumentParser] = argparse.ArgumentParser,
) -> argparse.ArgumentParser:
    parser = kind(prog="dbx-lib", description="Distributed image training on Databricks and Spark.")
    commands = parser.add_subparsers(dest="command", required=True)
    for group in (_starting, _training, _using, _data, _benchmarks):
        group(commands)
    return parser
