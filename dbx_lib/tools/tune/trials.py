"""One search from top to bottom. Each trial is an ordinary run, in a folder of its own."""

import itertools
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import yaml

from dbx_lib import console, storage
from dbx_lib.driver.first_weights import with_version_pinned
from dbx_lib.driver.launching import check_worker_count
from dbx_lib.driver.restarts import Limits, train_with_restarts
from dbx_lib.driver.run_manager import RunManager
from dbx_lib.errors import InputError, RunError, SupersededError
from dbx_lib.experiment.definition import Experiment, to_record
from dbx_lib.experiment.progress import score_of
from dbx_lib.launch.options import LaunchOptions
from dbx_lib.reports.outputs import OutputFolder
from dbx_lib.runs import side_run
from dbx_lib.runs.mlflow_store import PARENT_TAG
from dbx_lib.runs.records import EDITION
from dbx_lib.tools.tune.folder import SearchFolder, Trial, stored_search
from dbx_lib.tools.tune.report import Search, TrialSummary
from dbx_lib.tools.tune.space import Space, as_overrides, read_space, settings_of, suggest_point

_LEAST_TO_COMPARE = 3  # earlier trials that have reached an epoch, before any is pruned there
_BEST_FILE = "best.yaml"


class _DataChangedError(InputError):
    """It ends the search, and not only one trial."""


def median_thresholds(trials: Sequence[Trial], first_epoch: int = 0) -> dict[int, float]:
    """By epoch, the median of the earlier trials' best scores until then."""
    by_epoch: dict[int, list[float]] = {}
    for epoch, score in (pair for trial in trials for pair in trial.scores):
        if epoch >= first_epoch:
            by_epoch.setdefault(epoch, []).append(score)
    return {e: statistics.median(s) for e, s in by_epoch.items() if len(s) >= _LEAST_TO_COMPARE}


def run_search(
    load_as: Callable[[int, Sequence[str]], Experiment],
    path: str,
    search: Mapping[str, Any] | Sequence[str],
    trials: int,
    prune_after: int | None,
    options: LaunchOptions,
    limits: Limits,
) -> Search:
    """`load_as` gives the experiment in an edition, with more overrides."""
    stored = stored_search(path)
    given = load_as(stored.edition if stored else EDITION, [])
    base = with_version_pinned(given, stored)  # or the alias could move between trials
    weights = getattr(base.model, "weights", None)
    pins = [] if base is given else [f"model.weights={weights}"]

    def load(more: Sequence[str]) -> Experiment:
        return load_as(base.edition, [*pins, *more])

    if not (base.validation_data or base.validation_fraction):
        raise InputError("Trials are compared on validation_data or validation_fraction. Add one.")
    space = read_space([search] if isinstance(search, str) else search, load)
    folder = SearchFolder(path, base, space)
    suggest_point(space, [], base.seed)  # a missing Optuna is reported before anything is written
    with side_run.continued(base.mlflow, base.name, "search", folder.link) as parent:
        folder.begin(parent.link)
        runner = _Runner(base, load, space, folder, parent, options, limits, prune_after)
        result = runner.conclude(is_paused=not runner.run(trials))
        parent.status = "KILLED" if result.status == "paused" else "FINISHED"
    return result


@dataclass(frozen=True)
class _Runner:
    base: Experiment
    load: Callable[[Sequence[str]], Experiment]  # `base` with these overrides
    space: Space
    folder: SearchFolder
    parent: side_run.RunHandle
    options: LaunchOptions
    limits: Limits
    prune_after: int | None

    def run(self, count: int) -> bool:
        """False if a signal has paused the search."""
        trials = self.folder.trials
        for number in range(count):
            if number == len(trials):
                earlier = [(trial.point, trial.score) for trial in trials]
                if (point := suggest_point(self.space, earlier, self.base.seed)) is None:
                    console.say(f"All {number} combinations have been tried.")
                    break
                self.folder.note(Trial(number=number, point=point))
            if trials[number].status != "running":
                continue
            settings = as_overrides(settings_of(self.space, trials[number].point))
            console.say(f"Trial {number} ({number + 1} of {count}): {', '.join(settings)}")
            try:
                trial = self._try(trials[number], self.load(settings))
            except (SupersededError, _DataChangedError):
                raise
            except (InputError, RunError) as error:
                console.warn(f"Trial {number} failed, and the search goes on. {error}")
                trial = replace(trials[number], status="failed", error=str(error))
            if trial.status == "running":
                return False
            self.folder.note(trial)
        return True

    def _try(self, trial: Trial, experiment: Experiment) -> Trial:
        check_worker_count(experiment, self.options.workers or 1)
        earlier = self.folder.trials[: trial.number]
        thresholds = median_thresholds(earlier, self.prune_after) if self.prune_after else {}
        tags = {PARENT_TAG: self.parent.id, "mlflow.runName": f"trial {trial.number}"}
        manager = RunManager(
            experiment, self.folder.run_dir(trial.number), thresholds=thresholds, tags=tags
        )
        trial = replace(trial, listings=manager.listings())
        self._check_same_data(trial)
        result = train_with_restarts(manager, self.options, self.limits)
        trial = replace(trial, scores=manager.best_scores(), mlflow_run_id=result.mlflow_run_id)
        if result.status == "finished":
            return replace(trial, status="finished")
        return replace(trial, status="pruned") if manager.is_pruned() else trial

    def _check_same_data(self, trial: Trial) -> None:
        searched = {key.split(".")[0] for key in self.space}
        for earlier, key in itertools.product(self.folder.trials, trial.listings.keys() - searched):
            if earlier.listings.get(key) not in (None, trial.listings[key]):
                raise _DataChangedError(
                    f"{key} has changed since trial {earlier.number}, so the trials' scores could "
                    "not be compared. Restore it, or search in a new folder."
                )

    def conclude(self, *, is_paused: bool) -> Search:
        """Write the best trial's experiment, and give MLflow the summary."""
        trials = self.folder.trials
        finished = [trial for trial in trials if trial.status == "finished"]
        if not finished and not is_paused:
            self.folder.forget_failures()
            raise RunError(f"No trial has finished. The first failed with: {trials[0].error}")
        rows = list(map(self._summarise, trials))
        best, files, best_path = None, {}, None
        if finished:
            best = rows[max(finished, key=lambda trial: trial.score or 0).number]
            files = {_BEST_FILE: self._experiment_file(best)}
            home = OutputFolder(self.folder.path, files, kind="search").write_or_beside(files)
            best_path = storage.join(home, _BEST_FILE)
        self._log(rows, best, files)
        return Search(
            run_dir=self.folder.path,
            mlflow_run_id=self.parent.id,
            status="paused" if is_paused else "finished",
            monitor=self.base.monitor,
            trials=rows,
            best=best,
            best_experiment=best_path,
        )

    def _summarise(self, trial: Trial) -> TrialSummary:
        return TrialSummary(
            number=trial.number,
            status=trial.status,
            settings=settings_of(self.space, trial.point),
            value=None if trial.score is None else score_of(trial.score, self.base),
            epochs=trial.scores[-1][0] if trial.scores else 0,
            run_dir=self.folder.run_dir(trial.number),
            error=trial.error,
        )

    def _experiment_file(self, best: TrialSummary) -> bytes:
        record = to_record(self.load(as_overrides(best["settings"])))
        for step in record["augment"]:  # the file begins a new run, in today's edition
            step.pop("fast", None)
        count = len(self.folder.trials)
        title = f"# The settings of trial {best['number']}, the best of {count}.\n"
        return (title + yaml.safe_dump(record, sort_keys=False, allow_unicode=True)).encode()

    def _log(
        self, rows: list[TrialSummary], best: TrialSummary | None, files: dict[str, bytes]
    ) -> None:
        parent, monitor = self.parent, self.base.monitor
        try:
            logged = {point.step for point in parent.client.get_metric_history(parent.id, monitor)}
            metrics = [
                (monitor, row["value"], row["number"])
                for row in rows
                if row["value"] is not None and row["number"] not in logged
            ]
            parent.log(metrics=metrics, files=files)
            tags = {"trial": best["number"]} | best["settings"] if best else {}
            for key, value in tags.items():
                parent.tag(f"best.{key}", value)
            for trial in self.folder.trials:
                if trial.mlflow_run_id:
                    parent.client.set_tag(trial.mlflow_run_id, "trial_status", trial.status)
        except Exception as error:
            console.warn(f"MLflow lacks the search's summary: {error}. Run the command again.")
