"""`dbx-lib benchmark input`: how fast the ranks get an experiment's training batches."""

import os
import time
from dataclasses import dataclass, replace

from dbx_lib import console, storage
from dbx_lib.benchmark.input_report import InputReport
from dbx_lib.benchmark.loading_job import LoadingJob
from dbx_lib.benchmark.pipe import find_pipe, open_pipe
from dbx_lib.benchmark.publishing import output_folder, publish
from dbx_lib.config.schema import Count, Settings, to_plain
from dbx_lib.data.sources import TFRecord
from dbx_lib.data.split import Split
from dbx_lib.driver import preparation
from dbx_lib.driver.launching import launch
from dbx_lib.driver.training_data import open_training_part
from dbx_lib.driver.worker_count import check_batch_is_shared
from dbx_lib.errors import InputError
from dbx_lib.experiment.definition import Experiment
from dbx_lib.launch.options import LaunchOptions


@dataclass(frozen=True, kw_only=True)
class InputRequest(Settings):
    epochs: Count | None
    max_steps: Count | None
    shuffle: bool
    sweep: bool


def time_input(
    loaded: Experiment,
    output: str | os.PathLike[str],
    request: InputRequest,
    options: LaunchOptions,
) -> InputReport:
    folder = output_folder(output, "input", loaded)
    check_batch_is_shared(loaded, options.workers or 1)
    with preparation.temporary_workspace(storage.join(folder.path, "_work")) as workspace:
        began = time.perf_counter()
        if (split := _open_if_pipe(loaded, request, options)) is not None:
            options, count = replace(options, launcher="local"), request.epochs or 1
        else:
            split, count = open_training_part(loaded, workspace), request.epochs or 2
        indexed = time.perf_counter() - began
        job = LoadingJob(
            experiment=preparation.for_ranks(loaded),
            split=split,
            epochs=count,
            max_steps=request.max_steps,
            shuffle=request.shuffle,
            sweep=request.sweep,
        )
        results = launch(job, options)
    settings = results[0]["settings"]
    report = InputReport(
        source=loaded.train_data.type,
        workers=len(results),
        loader={key: value for key, value in to_plain(settings).items() if value is not None},
        index_seconds=indexed,
        ranks=[result["timing"] for result in results],
        sweep=results[0]["trials"],
    )
    measured = replace(loaded, loader=settings)
    return publish(report, "input", report.chart(), report.metrics(), measured, folder)


def _open_if_pipe(
    experiment: Experiment, request: InputRequest, options: LaunchOptions
) -> Split | None:
    source, task = experiment.train_data, experiment.task
    if not (isinstance(source, TFRecord) and (pipe := find_pipe(source.path))):
        return None
    if (options.workers or 1) > 1 or request.sweep or experiment.loader.cache:
        raise InputError(
            f"{pipe} is a pipe, which one reader reads once. Use one worker, no sweep and no cache."
        )
    if experiment.bands or experiment.tiles or source.pixel_range == "auto":
        raise InputError(
            f"{pipe} is a pipe, which cannot be sampled for bands, tiles or pixel_range: auto. "
            "Remove those, or give files."
        )
    console.say(f"Reading the pipe {pipe} in the order that it is written, once it has a writer.")
    return open_pipe(source, request.epochs or 1, task.target)
