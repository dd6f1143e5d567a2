"""What the benchmarks' reports share. Each goes to a folder, and to an MLflow run of its own."""

import abc
import dataclasses
import json
import os
from typing import TypeVar

from matplotlib.figure import Figure

from dbx_lib import console, storage
from dbx_lib.config.schema import flatten
from dbx_lib.errors import InputError, first_line
from dbx_lib.experiment.definition import Experiment, to_record
from dbx_lib.reports.drawing import as_png
from dbx_lib.reports.outputs import OutputFolder
from dbx_lib.reports.page import NotebookResult
from dbx_lib.runs import side_run


@dataclasses.dataclass(frozen=True, kw_only=True)
class BenchmarkReport(NotebookResult, abc.ABC):
    """Its fields are the figures, and the last of them is `mlflow_run_id`."""

    @abc.abstractmethod
    def chart(self) -> Figure: ...

    @abc.abstractmethod
    def metrics(self) -> list[side_run.Point]: ...


Report = TypeVar("Report", bound=BenchmarkReport)


def output_folder(
    output: str | os.PathLike[str], kind: str, experiment: Experiment
) -> OutputFolder:
    OutputFolder(folder := storage.absolute(output), ()).check_apart(experiment.sources)
    found = OutputFolder(folder, [f"{kind}.json", f"{kind}.png"], kind=f"{kind}_benchmark")
    found.check()
    return found


def publish(
    report: Report, kind: str, experiment: Experiment, folder: OutputFolder, *, workers: int
) -> Report:
    """The report comes back with its `mlflow_run_id`, unless MLflow could not be reached."""
    files = {f"{kind}.png": as_png(report.chart()), f"{kind}.json": _as_json(report)}
    parameters = flatten(to_record(experiment)) | {"workers": workers}
    try:
        with side_run.opened(experiment.mlflow, experiment.name, f"benchmark {kind}") as run:
            report = dataclasses.replace(report, mlflow_run_id=run.id)  # type: ignore[call-arg]
            files[f"{kind}.json"] = _as_json(report)
            run.log(parameters=parameters, metrics=report.metrics(), files=files)
    except Exception as error:  # the figures are still worth having
        console.warn(f"MLflow did not take the figures: {first_line(error)}")
    try:
        folder.write(files)
    except InputError:
        console.say(str(report))
        raise
    return report._showing([files[f"{kind}.png"]])


def _as_json(report: BenchmarkReport) -> bytes:
    return json.dumps(dataclasses.asdict(report), indent=2).encode()
