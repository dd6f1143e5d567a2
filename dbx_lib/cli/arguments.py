"""Each command's flags. Their names are those of the Python function's arguments."""

import argparse
import re
from collections.abc import Callable
from typing import Any, get_args

from dbx_lib.launch.options import DEFAULT_STALL_SECONDS, LauncherName

Add = Callable[..., Any]


def _size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+)(?:x(\d+))?", text)):
        raise argparse.ArgumentTypeError(f"'{text}' is not a size such as 224 or 240x320")
    return int(match[1]), int(match[2] or match[1])


def _scales(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"'{text}' is not a list such as 0.75,1,1.25") from None


def _threshold(text: str) -> float | None:
    """A job cannot leave out a flag, only its value."""
    try:
        return float(text) if text.strip() else None
    except ValueError:
        raise argparse.ArgumentTypeError(f"'{text}' is not a number such as 0.7") from None


def _command(commands: Any, name: str, summary: str, *groups: Callable[[Add], None]) -> Add:
    """Gives `add(usage, text, **options)`. A usage is `--flag`, `--flag VALUE` or `ARGUMENT`."""
    # An abbreviation that works today would break when a flag is added.
    parser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    def add(usage: str, text: str, **options: Any) -> None:
        flag, _, value = usage.partition(" ")
        if value or flag.isupper():
            options["metavar"] = value or flag
        elif "choices" not in options:
            options.setdefault("action", "store_true")
        if isinstance(default := options.get("default"), str | int):
            text += f" The default is {default}."
        parser.add_argument(flag.lower(), help=text, **options)

    for group in groups:
        group(add)
    return add


def _experiment(add: Add) -> None:
    add("EXPERIMENT", "The experiment's YAML file, or recipe:NAME.")
    _overrides(add)


def _run(
    add: Add, text: str = "The run's folder, or an address such as models:/pets@champion."
) -> None:
    add("RUN_DIR", text)
    add("--checkpoint best|last|NAME", "Which of the run's checkpoints to use.", default="best")
    _overrides(add)


def _overrides(add: Add) -> None:
    text = "Change a key of the experiment, such as optimizer.learning_rate=0.1. Repeat for more."
    add("--set KEY=VALUE", text, dest="overrides", action="append", default=[])


def _test_time_augmentation(add: Add) -> None:
    add("--sliding-window", "Segment each picture at its own resolution, in overlapping windows.")
    add("--flip", "Average each prediction with that of the mirror image.")
    add("--scales A,B", "Average the predictions at these zooms.", type=_scales, default=[1.0])


def _pictures(add: Add) -> None:
    add("INPUT", "A picture, a folder, or a source as YAML text or a YAML file.")
    text = "The input's values of black and white, where they are not the run's."
    add("--pixel-range VALUE", text, type=float, nargs=2)
    _batch_size(add)


def _batch_size(add: Add) -> None:
    add("--batch-size N", "How many pictures a worker's model takes at once.", type=int, default=32)


def _backbone(add: Add) -> None:
    add("--weights WEIGHTS", "The backbone's weights, as for model.weights. By default, its own.")
    text = "The size at which the backbone sees a picture. The default is 224."
    add("--image-size SIZE", text, type=_size)


def _json(add: Add) -> None:
    add("--json", "Print the result as one JSON object.")


def _launch(add: Add) -> None:
    add("--workers N", "How many ranks to start. The default is 1.", type=int)
    _launcher(add)
    _supervision(add)


def _launcher(add: Add) -> None:
    add("--launcher", "What starts the ranks.", choices=get_args(LauncherName), default="auto")


def _supervision(add: Add) -> None:
    text = f"Fail after this long without progress. The default is {DEFAULT_STALL_SECONDS:g}."
    add("--stall-timeout-seconds S", text, type=float)
    add("--network-interface NAME", "The interface on which the ranks talk, such as eth0.")


def _restarts(add: Add) -> None:
    add("--max-restarts N", "How often to relaunch after a worker is lost.", type=int, default=0)


def _training(commands: Any) -> None:
    summary = "Train an experiment, or go on from its last checkpoint."
    add = _command(commands, "train", summary, _experiment, _launch, _restarts, _json)
    add("--run-dir DIR", "The run's folder. Every worker must be able to reach it.", required=True)
    add("--max-steps N", "Pause once the run has made this many steps since its start.", type=int)
    add("--max-minutes M", "Pause this many minutes from now.", type=float)
    add("--min-workers N", "Go on with as few workers as this, if the cluster shrinks.", type=int)

    summary = "Score a run's checkpoint."
    add = _command(commands, "evaluate", summary, _run, _test_time_augmentation, _launch, _json)
    add("--split", "Which data to score.", choices=("validation", "test"), default="validation")
    text = "Score masks at their stored size, and not at image_size."
    add("--full-resolution", text, action=argparse.BooleanOptionalAction, default=True)
    add("--output DIR", "The folder for a report: a page, and a row for each class and example.")
    add("--mlflow", "Log that report to MLflow, as a child of the run.")

    summary = "Score runs on the same data, and say whether they differ by more than noise."
    add = _command(commands, "compare", summary, _overrides, _launch, _json)
    add(
        "RUN_DIRS RUN_DIR",
        "Two or more runs: folders, or addresses such as models:/pets/3.",
        nargs="+",
    )
    add("--checkpoint best|last", "Which of each run's checkpoints to use.", default="best")
    add("--split", "Which data to score.", choices=("validation", "test"), default="validation")
    text = "What ranks the runs. The default is val_accuracy, val_f1 or val_miou, by the task."
    add("--metric NAME", text)
    add("--output DIR", "The folder for a page that shows the runs side by side.")

    summary = "Search an experiment's keys with Optuna, or go on with a search."
    add = _command(commands, "tune", summary, _experiment, _launch, _restarts, _json)
    add("--run-dir DIR", "The folder for each trial's run, and for best.yaml.", required=True)
    text = "Try values such as [16, 32] or {low: 1e-4, high: 0.1, log: true}. Repeat for more keys."
    add("--search KEY=VALUES", text, action="append", required=True)
    add("--trials N", "How many trials the search has in all.", type=int, default=20)
    text = "From this epoch on, stop a trial that is behind the median. With 0, none is stopped."
    add("--prune-after EPOCHS", text, type=int, default=1)


def _using(commands: Any) -> None:
    summary = "Predict the classes or masks of pictures."
    add = _command(commands, "predict", summary, _run, _test_time_augmentation, _launch, _json)
    _pictures(add)
    add("--output DIR", "The folder for predictions.csv and any masks.", required=True)
    add("--top-k K", "How many of the likeliest classes a classifier lists.", type=int, default=5)
    add("--overlay", "Also draw each mask over its picture.")

    add = _command(commands, "embed", "Give each picture a vector of features.", _launch, _json)
    _run(add, "A run's folder or address, or the name of a backbone, such as dinov2_small.")
    _pictures(add)
    add("--output DIR", "The folder for embeddings.parquet.", required=True)
    _backbone(add)

    summary = "Write a SavedModel, a Keras file and an MLflow model, and ONNX or TFLite if asked."
    add = _command(commands, "export", summary, _run, _json)
    add("--output DIR", "The folder in which each export gets the next number.", required=True)
    add("--format onnx,tflite", "Also write these formats, each checked on the run's data.")
    add("--int8", "Also write the TFLite file in int8, and report what that costs in score.")

    summary = "Score a finished run's best model, and register it with MLflow."
    add = _command(commands, "register", summary, _overrides, _launch, _json)
    add("RUN_DIR", "The run's folder.")
    add("--name NAME", "The model's name; in Unity Catalog, catalog.schema.model.", required=True)
    add("--alias ALIAS", "An alias, such as champion. It moves only to a model that is no worse.")
    add("--force", "Move the alias even to a model that is worse, or cannot be compared.")
    add("--threshold X", "The lowest score to accept; of val_loss, the highest.", type=_threshold)
    add(
        "--metric NAME",
        "The metric for the threshold and the alias, in place of the run's monitor.",
    )


def _data(commands: Any) -> None:
    summary = "Read all the data, and say whether training would fail."
    add = _command(commands, "check", summary, _experiment, _json)
    add("--output DIR", "The folder for a sheet of augmented examples.", default="runs/check")

    summary = "Find labels that are probably wrong, duplicates and outliers."
    add = _command(commands, "audit", summary, _experiment, _launch, _batch_size, _json)
    add("--output DIR", "The folder for labels.csv, other lists and a page.", required=True)
    add("--run-dir DIR", "For segmentation, the run whose disagreement ranks the masks.")
    add("--backbone NAME", "The network that compares the pictures.", default="dinov2_small")
    _backbone(add)

    summary = "Rewrite the data as evenly sized, shuffled shards."
    add = _command(commands, "pack", summary, _experiment, _json)
    add("--output DIR", "The folder that gets a new folder for each split.", required=True)
    add("--format", "The shards' file format.", choices=("parquet", "tfrecord"), default="parquet")
    add("--shards N", "How many files each split gets. The default is one per 128 MiB.", type=int)
    add("--resize SIZE", "Resize every picture to this size, such as 224 or 240x320.", type=_size)
    add("--shorter-side N", "Shrink larger pictures until the shorter side is this long.", type=int)
    add("--lossless", "Save a resized JPEG as a PNG, and not as a JPEG again.")


def _benchmarks(commands: Any) -> None:
    parser = commands.add_parser("benchmark", help="Measure speed, and find what limits it.")
    kinds = parser.add_subparsers(dest="kind", required=True)

    def output(add: Add) -> None:
        add("--output DIR", "The folder for the figures and their chart.", default="runs/benchmark")

    summary = "Time the training data's loader alone."
    add = _command(kinds, "input", summary, _experiment, _launch, output, _json)
    add("--epochs N", "How many epochs to read. The default is 2, and 1 for a pipe.", type=int)
    add("--max-steps N", "Read only this many batches of each epoch.", type=int)
    add("--no-shuffle", "Read in the stored order.", dest="shuffle", action="store_false")
    add("--sweep", "Try the loader's settings, and print the quickest.")

    summary = "Say whether input, computing or communication limits the step."
    add = _command(kinds, "train", summary, _experiment, _launch, output, _json)
    add("--steps N", "How many steps a round has. The default is about 2 seconds' worth.", type=int)
    add("--rounds N", "How often each measurement is repeated.", type=int, default=3)

    summary = "Time a trained model's throughput and latency."
    add = _command(kinds, "predict", summary, _run, _test_time_augmentation, output, _json)
    _launcher(add)
    add("INPUT", "The pictures, as for predict. The default is a JPEG of noise.", nargs="?")
    text = "The numbers of pictures in a call to try. The default is 1 and 16."
    add("--batch-sizes N", text, type=int, nargs="+", default=[1, 16])
    add("--calls N", "How many calls are timed for each size.", type=int, default=100)
    add("--warmup N", "How many calls come first, and do not count.", type=int, default=5)


def _starting(commands: Any) -> None:
    add = _command(commands, "demo", "Train a small PSPNet on scenes of handwritten digits.")
    add("--output DIR", "The folder for the data, the run and a picture.", default="runs/demo")
    text = "What starts the ranks. By default they run on Spark, if it is installed."
    add("--launcher", text, choices=get_args(LauncherName))

    summary = "Report versions, GPUs and launchers, and check that two ranks average."
    _command(commands, "doctor", summary, _launcher, _supervision, _json)

    add = _command(commands, "init", "Write a commented starter experiment for your data.")
    add("DATA", "A folder, a file, a source as YAML text, or recipe:NAME to copy a recipe.")
    add("--masks DIR", "The folder of the masks, if DATA is the folder of their pictures.")
    add("--output FILE", "The file to write. It must not exist yet.", default="experiment.yaml")
    text = "What will train. auto is a GPU if this machine has one."
    add("--device", text, choices=("auto", "cpu", "gpu"), default="auto")


def make_parser(
    kind: type[argparse.ArgumentParser] = argparse.ArgumentParser,
) -> argparse.ArgumentParser:
    parser = kind(prog="dbx-lib", description="Distributed image training on Databricks and Spark.")
    commands = parser.add_subparsers(dest="command", required=True)
    for group in (_starting, _training, _using, _data, _benchmarks):
        group(commands)
    return parser
