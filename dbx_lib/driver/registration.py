"""Registers a finished run's best model, if it is good enough."""

from dataclasses import dataclass, replace

from dbx_lib.config.schema import suggest
from dbx_lib.driver.exporting import exported
from dbx_lib.errors import InputError, RunError
from dbx_lib.experiment.definition import stored_experiment
from dbx_lib.inference.export_job import MLFLOW_MODEL
from dbx_lib.inference.trained import TrainedModel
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
    value: float | None
    threshold: float | None
    version: int | None = None
    alias: str | None = None
    model_uri: str | None = None
    mlflow_run_id: str | None = None

    def __str__(self) -> str:
        score = f", whose {self.metric} is {self.value:.4f}" if self.value is not None else ""
        if not self.registered:
            return f"Not registered: {self.checkpoint}{score}. The threshold is {self.threshold}."
        alias = f", and models:/{self.name}@{self.alias}" if self.alias else ""
        return f"Registered {self.checkpoint}{score}.\nIt is {self.model_uri}{alias}"


def register_if_good(
    trained: TrainedModel, name: str, alias: str | None, metric: str | None, threshold: float | None
) -> Registration:
    folder = trained.checkpoint.run_dir
    last = Progress.at(checkpoints.find_checkpoint(folder, "last"))
    stored = stored_experiment(trained.description)  # whatever the overrides say
    if not last.is_finished(stored):
        raise InputError(
            f"{folder} is not finished: it has {last.epoch} of {stored.epochs} "
            "epochs. Run the same train command again first."
        )
    scores = trained.progress.metrics if trained.checkpoint.manifest.score is not None else {}
    if not scores and (metric or threshold is not None):
        raise InputError("The run has no validation metrics to judge by. Drop the threshold.")
    metric = metric or trained.experiment.monitor if scores else None
    if metric and metric not in scores:
        raise InputError(f"The run has no metric '{metric}'. {suggest(metric, list(scores))}")
    value = scores[metric] if metric else None
    result = Registration(
        registered=False,
        name=name,
        checkpoint=trained.checkpoint.name,
        metric=metric,
        value=value,
        threshold=threshold,
    )
    sign = -1 if metric == "val_loss" else 1
    if threshold is not None and value is not None and sign * value < sign * threshold:
        return result
    return _publish(
        trained, replace(result, alias=alias), describe_metrics(scores, per_class=False)
    )


def _publish(trained: TrainedModel, result: Registration, description: str) -> Registration:
    from mlflow.exceptions import MlflowException

    experiment, checkpoint = trained.experiment, trained.checkpoint
    link = find_link(checkpoint.run_dir, trained.description.history)
    try:
        if (run := side_run.linked(experiment.mlflow, link)) is None:
            raise InputError(
                f"{checkpoint.run_dir} has no run in MLflow. Run the same train command again, "
                "which sends it, or name its store with --set mlflow.tracking_uri=..."
            )
        registry = Registry(run, result.name)
        if (version := registry.find(checkpoint.name)) is None:
            with exported(trained) as (local, _):
                version = registry.add(checkpoint, str(local / MLFLOW_MODEL), description)
        if result.alias:
            registry.point(result.alias, version)
    except MlflowException as error:
        kind = InputError if error.get_http_status_code() < 500 else RunError
        raise kind(
            f"MLflow did not register '{result.name}': {error.message} Mend that, and run the "
            "command again."
        ) from None
    return replace(
        result,
        registered=True,
        version=int(version.version),
        model_uri=f"models:/{result.name}/{version.version}",
        mlflow_run_id=run.id,
    )
