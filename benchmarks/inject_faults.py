"""Kills a rank or the driver at random moments of one run, and compares its end with a calm one's.

    python benchmarks/inject_faults.py WORK_FOLDER

Each launch draws its launcher and worker count anew. The exit status is 1 unless all checks hold.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import safetensors.numpy
import yaml

from dbx_lib import sample_data
from dbx_lib.runs.checkpoints import MANIFEST, find_checkpoint, list_checkpoints
from dbx_lib.runs.mlflow_store import open_client

LAUNCHERS = ("local", "horovod-spark", "spark-barrier")
TOLERANCE = 1e-4
_RANK_PROGRAM = re.compile(r"dbx_lib\.launch\.rank|horovod\.spark\.task\.gloo_exec_fn")


def build(input_shape: tuple[int, ...], num_classes: int) -> Any:
    """Smooth throughout: at a ReLU's corner, rounding decides a gradient, and runs drift apart."""
    import keras

    images = keras.Input(input_shape)
    x = keras.layers.Rescaling(1 / 255)(images)
    for dilation in (1, 2, 4):
        x = keras.layers.Conv2D(16, 3, padding="same", dilation_rate=dilation, use_bias=False)(x)
        x = keras.layers.Activation("silu")(keras.layers.BatchNormalization(momentum=0.9)(x))
    return keras.Model(images, keras.layers.Conv2D(num_classes, 1)(x))


def write_experiment(folder: Path, epochs: int) -> dict[str, Any]:
    experiment = sample_data(folder / "data", examples=200) | {
        "model": {"builder": f"{Path(__file__).absolute()}:build"},
        "image_size": 48,
        "augment": [{"name": "random_scale", "min": 0.8, "max": 1.2}],
        "optimizer": {"name": "sgd", "learning_rate": 0.02, "momentum": 0.9, "schedule": "poly"},
        "global_batch_size": 8,
        "epochs": epochs,
        "checkpoint": {"every_steps": 2},
        "mlflow": {"tracking_uri": f"sqlite:///{folder}/mlflow.db"},
    }
    (folder / "experiment.yaml").write_text(yaml.safe_dump(experiment))
    return experiment


def launch(folder: Path, name: str, launcher: str, workers: int) -> subprocess.Popen[bytes]:
    train = ["train", "experiment.yaml", "--run-dir", name, "--json"]
    where = ["--launcher", launcher, "--workers", str(workers)]
    with (folder / f"{name}.log").open("a") as log:
        command = [sys.executable, "-m", "dbx_lib", *train, *where]
        return subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=log)


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def is_rank(process: psutil.Process) -> bool:
    try:
        return "python" in process.name() and bool(_RANK_PROGRAM.search(str(process.cmdline())))
    except psutil.NoSuchProcess:
        return False


def unfinished_checkpoints(run_dir: Path) -> set[str]:
    names = list_checkpoints(str(run_dir))
    return {name for name in names if not (run_dir / "checkpoints" / name / MANIFEST).exists()}


def strike(folder: Path, chance: random.Random) -> dict[str, Any]:
    """Launch, wait for a moment of the kind drawn, kill, and watch everything end."""
    launcher, workers = chance.choice(LAUNCHERS), chance.randint(1, 3)
    victim, moment = (
        chance.choice(("rank", "driver")),
        chance.choice(("start", "step", "step", "save")),
    )
    run_dir = folder / "struck"
    known = set(list_checkpoints(str(run_dir)))
    driver = launch(folder, run_dir.name, launcher, workers)
    family: list[psutil.Process] = []
    ranks: list[psutil.Process] = []

    def wait(done: Any, pause: float = 0.02) -> None:
        while not done():
            if driver.poll() is not None:
                raise SystemExit(f"The run ended by itself; see {run_dir}.log or raise --epochs.")
            time.sleep(pause)

    def has_ranks() -> bool:
        family[:] = psutil.Process(driver.pid).children(recursive=True)
        ranks[:] = filter(is_rank, family)
        return len(ranks) == workers

    wait(has_ranks, 0.2)
    if moment != "start":
        wait(lambda: set(list_checkpoints(str(run_dir))) - known)
    if moment == "save":
        wait(lambda: unfinished_checkpoints(run_dir) - known, 0)
    else:
        time.sleep(chance.uniform(0, 2 if moment == "start" else 0.6))
    (chance.choice(ranks) if victim == "rank" else driver).kill()
    struck_at = time.monotonic()
    driver.communicate()
    while any(map(is_alive, family)) and time.monotonic() - struck_at < 60:
        time.sleep(0.1)
    return {
        "launcher": launcher,
        "workers": workers,
        "victim": victim,
        "moment": moment,
        "exit_status": driver.returncode,
        "seconds_to_end": round(time.monotonic() - struck_at, 1),
        "processes_left": sum(map(is_alive, family)),
        "cut_a_save": bool(unfinished_checkpoints(run_dir) - known),
        "newest_checkpoint": list_checkpoints(str(run_dir))[-1:],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="a new folder to work in")
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--epochs", type=int, default=16)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    folder, chance = arguments.folder.absolute(), random.Random(arguments.seed)
    if folder.exists():
        parser.error(f"{folder} exists. Give a new folder.")
    experiment = write_experiment(folder, arguments.epochs)

    calm = json.loads(launch(folder, "calm", "local", 1).communicate()[0])
    strikes = []
    for _ in range(arguments.kills):
        strikes.append(strike(folder, chance))
        print(json.dumps(strikes[-1]), file=sys.stderr)
    struck = json.loads(launch(folder, "struck", "local", 2).communicate()[0])

    first, second = (
        safetensors.numpy.load(find_checkpoint(r["run_dir"], "last").read("model.safetensors"))
        for r in (calm, struck)
    )
    client = open_client(experiment["mlflow"]["tracking_uri"])
    run = client.get_run(struck["mlflow_run_id"])
    logged = sorted(m.step for m in client.get_metric_history(run.info.run_id, "loss"))
    summary = {
        "steps": struck["step"],
        **{key: Counter(s[key] for s in strikes) for key in ("launcher", "workers", "victim")},
        "saves_cut": sum(s["cut_a_save"] for s in strikes),
        "longest_seconds_to_end": max(s["seconds_to_end"] for s in strikes),
        "processes_left": sum(s["processes_left"] for s in strikes),
        "largest_weight_difference": max(float(abs(first[n] - second[n]).max()) for n in first),
        "largest_weight": max(float(np.abs(value).max()) for value in first.values()),
        "val_loss": [result["metrics"]["val_loss"] for result in (calm, struck)],
        "mlflow_runs": len(client.search_runs([run.info.experiment_id])) - 1,
        "each_step_logged_once": logged == list(range(1, calm["step"] + 1)),
    }
    print(json.dumps(summary, indent=1))
    holds = (
        summary["largest_weight_difference"] < TOLERANCE
        and summary["longest_seconds_to_end"] < 30
        and (summary["mlflow_runs"], run.info.status) == (1, "FINISHED")
        and summary["each_step_logged_once"]
    )
    sys.exit(0 if holds else 1)


if __name__ == "__main__":
    main()
