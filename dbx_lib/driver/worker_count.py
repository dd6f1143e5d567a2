"""Refuses a number of workers that cannot share an experiment's batch."""

from dbx_lib.errors import InputError
from dbx_lib.experiment.definition import Experiment
from dbx_lib.experiment.passes import examples_together
from dbx_lib.training.jobs import XLA_WITH_SYNC


def check_batch_is_shared(experiment: Experiment, workers: int) -> None:
    if workers > (batch := experiment.global_batch_size):
        raise InputError(
            f"{workers} workers cannot share a global_batch_size of {batch}. "
            f"Use at most {batch} workers, or a larger batch."
        )


def check_worker_count(experiment: Experiment, workers: int) -> None:
    check_batch_is_shared(experiment, workers)
    batch, model = experiment.global_batch_size, experiment.model
    if (passes := experiment.passes) > batch // workers:
        raise InputError(
            f"A worker has {batch // workers} example(s) of the global batch, too few for "
            f"{passes} accumulation_steps. Lower those, or raise global_batch_size."
        )
    if experiment.xla and model.sync_batch_norm and workers > 1:
        raise InputError(XLA_WITH_SYNC)
    together = examples_together(experiment, workers)
    if together // passes >= 2 or not (part := model.norm_over_batch_alone()):
        return
    fix = "Set model.sync_batch_norm: true, or raise" if batch // passes >= 2 else "Raise"
    accumulated = f" in {passes} accumulation_steps" if passes > 1 else ""
    needed = 2 * passes * (1 if together == batch else workers)
    raise InputError(
        f"With a global_batch_size of {batch} on {workers} worker(s){accumulated}, a pass has a "
        f"single image. {part} then gives batch norm one value per channel, and learns nothing. "
        f"{fix} global_batch_size to {needed}."
    )
