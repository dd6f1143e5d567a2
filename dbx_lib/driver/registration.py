"""Registers a finished run's best model, if a fresh score shows that it is good enough."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from dbx_lib import console
from dbx_lib.driver.comparison import check_metric, value_of
from dbx_lib.driver.exporting import exported
from dbx_lib.driver.promotion import Holder, Promotion, reaches, score_and_compare
from dbx_lib.driver.same_data import OwnData, open_own_data
from dbx_lib.errors import InputError, RunError
from dbx_lib.experiment.definition import stored_experiment
from dbx_lib.inference.export_job import MLFLOW_MODEL
from dbx_lib.inference.trained import TrainedModel, find_trained
from dbx_lib.launch.options import LaunchOptions
from dbx_lib.reports.notebook import NotebookResult
from dbx_lib.reports.result import describe_metrics
from dbx_lib.runs import checkpoints, side_run
from dbx_lib.runs.registry import Registry
from dbx_lib.runs.tracker import find_link
from dbx_lib.training.progress import Progress


@dataclass(frozen=True, kw_only=True)
class Registration(NotebookResult):
    registered: bool  # false if the model fell short of the threshold
    name: str
    checkpoint: str
    metric: str | None
    value: float | None  # scored afresh, on all of the validation data
    threshold: float | None
    scored_on: str | None = None  # `validation`, or `training` where that data is the same
    version: int | None = None
    alias: str | None = None  # if it now points at this version
    promotion: Promotion | None = None  # if another version held the alias
    model_uri: str | None = None
    mlflow_run_id: str | None = None

    def __str__(self) -> str:
        score = ""
        if self.value is not None:
            score = f", whose {self.metric} is {self.value:.4f} on its {self.scored_on} data"
        if not self.registered:
            return f"Not registered: {self.checkpoint}{score}. The threshold is {self.threshold}."
        alias = f", and models:/{self.name}@{self.alias}" if self.alias else ""
        contest = f"\n{self.promotion}" if self.promotion else ""
        return f"Registered {self.checkpoint}{score}.\nIt is {self.model_uri}{alias}{contest}"


@dataclass(frozen=True, kw_only=True)
class Terms:
    """What the user asks of a registration."""

    name: str
    alias: str | None
    metric: str | None
    threshold: float | None
    force: bool


@contextlib.contextmanager
def _asking_mlflow(name: str) -> Iterator[None]:
    from mlflow.exceptions import MlflowException

    try:
        yield
    except MlflowException as error:
        kind = InputError if error.get_http_status_code() < 500 else RunError
        raise kind(
            f"MLflow did not register '{name}': {error.message} Mend that, and run the command "
            "again."
        ) from None


def register_if_good(trained: TrainedModel, terms: Terms, options: LaunchOptions) -> Registration:
    checkpoint, metric = trained.checkpoint, terms.metric or trained.experiment.monitor
    check_metric(metric, trained)
    with _asking_mlflow(terms.name), contextlib.ExitStack() as stack:
        _check_finished(trained)
        registry = _open_registry(trained, terms.name)
        registry.note_folder(checkpoint.run_dir)
        version, holder = registry.find(checkpoint.name), None
        held_by = registry.holder(terms.alias) if terms.alias else None
        if terms.alias and held_by and not (version and int(version.version) == held_by):
            find = functools.partial(_find_version, registry, held_by, trained)
            holder = Holder(terms.alias, held_by, find)
        own = _open_validation(trained, terms, stack)
        scores, promotion = score_and_compare(trained, own, holder, terms.metric, options)

        is_needed = terms.metric or terms.threshold is not None
        value = value_of(metric, scores) if is_needed else scores.get(metric)
        result = Registration(
            registered=False,
            name=terms.name,
            checkpoint=checkpoint.name,
            metric=None if value is None else metric,
            value=value,
            threshold=terms.threshold,
            scored_on=own and ("training" if own.data.is_learned else "validation"),
        )
        if terms.threshold is not None and not reaches(metric, scores[metric], terms.threshold):
            return result
        if version is None:
            about = describe_metrics(trained.task.shown(scores, metric), per_class=False)
            about += f" (on {result.scored_on} data)" if scores else ""
            with exported(trained) as (local, _):
                version = registry.add(checkpoint, str(local / MLFLOW_MODEL), about)
        _spare(checkpoint)
        number = int(version.version)
        moves = promotion is None or promotion.is_earned or terms.force
        if terms.alias and moves:
            if not terms.force and registry.holder(terms.alias) not in (held_by, number):
                raise RunError(
                    f"The model is version {number}, but another took the alias {terms.alias} "
                    "meanwhile. Run the command again to compare it with that one."
                )
            registry.point(terms.alias, version)
    return replace(
        result,
        registered=True,
        version=number,
        alias=terms.alias if moves else None,
        promotion=promotion and replace(promotion, moved=moves),
        model_uri=f"models:/{terms.name}/{number}",
        mlflow_run_id=registry.run_id,
    )


def _check_finished(trained: TrainedModel) -> None:
    folder = trained.checkpoint.run_dir
    last = Progress.at(checkpoints.find_checkpoint(folder, "last"))
    stored = stored_experiment(trained.description)  # whatever the overrides say
    if not last.is_finished(stored):
        raise InputError(
            f"{folder} is not finished: it has {last.epoch} of {stored.epochs} "
            "epochs. Run the same train command again first."
        )


def _open_registry(trained: TrainedModel, name: str) -> Registry:
    folder = trained.checkpoint.run_dir
    link = find_link(folder, trained.description.history)
    if (run := side_run.linked(trained.experiment.mlflow, link)) is None:
        raise InputError(
            f"{folder} has no run in MLflow. Run the same train command again, which sends it, "
            "or name its store with --set mlflow.tracking_uri=..."
        )
    return Registry(run, name)


def _open_validation(
    trained: TrainedModel, terms: Terms, stack: contextlib.ExitStack
) -> OwnData | None:
    """A model may go without a score, unless the user has asked for one or named data."""
    try:
        return open_own_data(trained, "validation", stack, is_judged=True)
    except InputError as error:
        is_named = trained.experiment.validation_data not in (
            None,
            stored_experiment(trained.description).validation_data,
        )
        if is_named or terms.metric or terms.threshold is not None:
            raise
        console.say(f"The model gets no score on data of its own. {error}")
        return None


def _find_version(registry: Registry, number: int, candidate: TrainedModel) -> TrainedModel:
    """Where its own builder is lost, the candidate's serves, if it gives the stored answers."""
    _, run_dir, checkpoint = registry.origin(number)
    try:
        return find_trained(run_dir, checkpoint)
    except InputError:
        if candidate.builder is None:
            raise
    return find_trained(run_dir, checkpoint, given=candidate.builder.function)


def _spare(checkpoint: checkpoints.Checkpoint) -> None:
    # Whoever may not write there cannot train there either, and the version is whole without it.
    with contextlib.suppress(OSError):
        checkpoints.spare(checkpoint)
