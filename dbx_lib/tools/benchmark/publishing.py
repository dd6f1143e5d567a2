"""Sends a benchmark's figures to a folder and to an MLflow run of their own."""

import dataclasses
import json
import os
from collections.abc import Sequence
from typing import Any, TypeVar

from matplotlib.figure import Figure

from dbx_lib import console, storage
from dbx_lib.config.schema import flatten
from dbx_lib.driver.preparation import check_apart
from dbx_lib.errors import InputError, first_line
from dbx_lib.experiment.definition import Experiment, to_record
from dbx_lib.reports.drawing import as_png
from dbx_lib.reports.outputs import OutputFolder
from dbx_lib.runs import side_run

Report = TypeVar("Report", bound=Any)


def output_folder(
    output: str | os.PathLike[str], kind: str, experiment: Experiment
) -> OutputFolder:
    check_apart(experiment, folder := storage.absolute(output), only_pictures=True)
    found = OutputFolder(folder, [f"{kind}.json", f"{kind}.png"], kind=f"{kind}_benchmark")
    found.check()
    return found


def publish(
    report: Report,
    kind: str,
    chart: Figure,
    metrics: Sequence[side_run.Point],
    experiment: Experiment,
    folder: OutputFolder,
) -> Report:
    """`report` is a dataclass, and comes back with its `mlflow_run_id`."""
    files = {f"{kind}.png": as_png(chart), f"{kind}.json": _as_json(report)}
    parameters = flatten(to_record(experiment)) | {"workers": getattr(report, "workers", 1)}
    try:
        with side_run.opened(experiment.mlflow, experiment.name, f"benchmark {kind}") as run:
            report = dataclasses.replace(report, mlflow_run_id=run.id)
            files[f"{kind}.json"] = _as_json(report)
            run.log(parameters=parameters, metrics=metrics, files=files)
    except Exception as error:  # the figures are still worth having
        console.warn(f"MLflow did not take the figures: {first_line(error)}")
    try:
        folder.write(files)
    except InputError:
        console.say(str(report))
        raise
    return report._showing([files[f"{kind}.png"]])


def _as_json(report: Any) -> bytes:
    return json.dumps(dataclasses.asdict(report), indent=2).encode()
