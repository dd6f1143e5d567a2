"""Scores several runs on their data in one launch, and ranks them if that data is the same."""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dbx_lib import console, storage
from dbx_lib.config.schema import suggest
from dbx_lib.data.scratch.workspace import Workspace
from dbx_lib.driver import same_data
from dbx_lib.driver.evaluation import SplitName, prepare_and_run
from dbx_lib.driver.groups import with_groups
from dbx_lib.driver.preparation import check_apart, spark_on_demand
from dbx_lib.driver.run_data import open_run_split
from dbx_lib.errors import InputError
from dbx_lib.inference.evaluation_job import EvaluationJob
from dbx_lib.inference.trained import TrainedModel
from dbx_lib.launch.options import LaunchOptions
from dbx_lib.reports.bootstrap import POOLED
from dbx_lib.reports.comparison import Comparison, short_names
from dbx_lib.reports.outputs import check_replaceable
from dbx_lib.runs import run_folder
from dbx_lib.runs.tracker import read_metrics
from dbx_lib.training.jobs import Evaluation
from dbx_lib.training.tta import ONE_VIEW, TtaSettings, keeps_resolution

_FILES = _SUMMARY, _PAGE = "comparison.json", "comparison.html"


@dataclass(frozen=True)
class _Jobs:
    jobs: list[EvaluationJob]

    def __call__(self) -> list[Evaluation]:
        return [job()[0] for job in self.jobs]


def _choose_metric(given: str | None, trained: TrainedModel) -> str:
    known = [name for name in trained.task.metric_names() if name in POOLED]
    if given is not None and given not in known:
        raise InputError(f"Runs cannot be ranked by '{given}'. {suggest(given, known)}")
    return given or trained.task.chief_metric


def _views(runs: Sequence[TrainedModel]) -> list[TtaSettings]:
    """Masks that the runs would score at different sizes are all scored at their own."""
    sizes = [
        None if keeps_resolution(run.experiment) else run.experiment.height_width for run in runs
    ]
    if not runs[0].task.target.per_pixel or len(set(sizes)) == 1:
        return [ONE_VIEW] * len(runs)
    console.say("The runs' image sizes differ, so all masks are scored at their own resolution.")
    return [TtaSettings(full_resolution=bool(size)) for size in sizes]


def compare_runs(
    folders: Sequence[str],
    find: Callable[[str], TrainedModel],
    split: SplitName,
    metric: str | None,
    options: LaunchOptions,
    output: str | None,
) -> Comparison:
    """Inside a group, only rank 0 calls `find`."""
    names, pictures = short_names(folders), list[same_data.Pictures]()

    def prepare() -> _Jobs:
        runs, splits = [find(folder) for folder in folders], []
        same_data.check_same_classes(names, runs)
        _choose_metric(metric, runs[0])
        if output:
            for run in runs:
                check_apart(run.experiment, output, only_pictures=True)
            check_replaceable(output, _FILES, "verdict")
        with spark_on_demand() as parallelizer:
            for name, folder, run in zip(names, folders, runs, strict=True):
                workspace = Workspace(run_folder.data_folder(folder), parallelizer)
                stack.callback(workspace.discard_new_snapshots)
                try:
                    data = open_run_split(run, split, workspace)
                except InputError as error:
                    raise InputError(f"{name}: {error}") from None
                splits.append(with_groups(data, run.experiment, split, workspace))
        pictures.extend(same_data.identify(splits))
        if not any(data.skip_unreadable for data in splits):  # or only the scoring can tell
            same_data.check_same_pictures(names, pictures)
        console.say(f"Scoring {len(runs)} runs on their {split} data.")
        return _Jobs(
            [
                EvaluationJob(trained=run, split=data, tta=tta, keeps_records=True)
                for run, data, tta in zip(runs, splits, _views(runs), strict=True)
            ]
        )

    def report(work: _Jobs, evaluations: list[Evaluation]) -> Comparison:
        from dbx_lib.reports.comparison_report import ScoredRun, compare_scored

        runs = [job.trained for job in work.jobs]
        cuts = {run.experiment.tiles and run.experiment.height_width for run in runs}
        records = [found.records for found in evaluations if found.records]
        records = same_data.paired(names, records, pictures, are_cut_alike=len(cuts) == 1)
        scored = []
        for name, job, found, own in zip(names, work.jobs, evaluations, records, strict=True):
            history = read_metrics(job.trained.checkpoint.run_dir, job.trained.description.history)
            scored.append(ScoredRun(name, job.trained, found.metrics, own, history, job.tta))
        comparison, page = compare_scored(scored, split, _choose_metric(metric, runs[0]))
        if output:
            summary = json.dumps(dataclasses.asdict(comparison), indent=2).encode()
            storage.replace_files(output, {_SUMMARY: summary, _PAGE: page})
            console.say(f"The page is {storage.join(output, _PAGE)}.")
        return comparison

    with contextlib.ExitStack() as stack:
        return prepare_and_run(prepare, report, options)
