"""Runs a function on every rank, once: in ranks that we launch, or in the user's own group."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from dbx_lib.driver.run_manager import RunManager
from dbx_lib.errors import InputError
from dbx_lib.experiment.definition import Experiment
from dbx_lib.experiment.passes import examples_together
from dbx_lib.launch import membership, shipping
from dbx_lib.launch.heartbeat import Listener, heartbeat, ignore
from dbx_lib.launch.launchers import claim_slots, open_launcher
from dbx_lib.launch.membership import current_worker, leave_horovod
from dbx_lib.launch.messages import Raised
from dbx_lib.launch.options import LaunchOptions
from dbx_lib.launch.supervisor import supervise
from dbx_lib.reports.result import Result
from dbx_lib.runs.records import StoredRecord
from dbx_lib.training.entry import train_job
from dbx_lib.training.jobs import XLA_WITH_SYNC, Outcome, TrainingJob

if TYPE_CHECKING:
    from dbx_lib.launch.worker import Worker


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


# Training and evaluating inside a group that the user started. Rank 0 does the driver's work.

T = TypeVar("T")

_FAILURE_PREFIX = "failure-"
# The user's launcher kills the group soon after one rank exits, and rank 0 has a run to close.
_GRACE_SECONDS = 3.0


@dataclass(frozen=True, kw_only=True)
class _Failure(StoredRecord):
    raised: Raised


def join(options: LaunchOptions) -> "Worker":
    worker = current_worker()
    if options.workers not in (None, worker.size):
        raise InputError(
            f"This process is already one of {worker.size} ranks, so it cannot launch "
            f"{options.workers} workers. Leave out `workers`."
        )
    return worker


def on_rank_zero(worker: "Worker", work: Callable[[], T]) -> T:
    """Rank 0's result on every rank, or its error on every rank."""
    heartbeat.tick(slow_phase=True)
    if worker.rank != 0:
        value, raised = worker.broadcast(None)
        if raised:
            raise raised.to_error()
        return value
    try:
        value = work()
    except Exception as error:
        worker.broadcast((None, Raised.of(error, 0)))
        raise
    with shipping.own_modules_by_value():
        worker.broadcast((value, None))
    return value


def train_in_group(make_manager: Callable[[int], RunManager], options: LaunchOptions) -> Result:
    worker, managers = join(options), []
    with contextlib.ExitStack() as stack:

        def begin() -> TrainingJob | None:
            manager = make_manager(worker.size)
            managers.append(manager)
            stack.enter_context(manager.tracking())
            stack.enter_context(heartbeat.reporting_to(manager.on_report))
            if not manager.has_work():
                return None
            return manager.next_job(launcher="joined", workers=worker.size, strict=False)

        if job := on_rank_zero(worker, begin):
            outcome = _run(job, worker)
            heartbeat.stop.clear()
            for manager in managers:
                manager.accept(outcome)

        def end() -> Result:
            stack.close()
            return managers[0].result()

        return on_rank_zero(worker, end)


def _run(job: TrainingJob, worker: "Worker") -> Outcome:
    """The user's launcher loses tracebacks, so the first failure is left in the run folder."""
    try:
        return train_job(job)
    except Exception as error:
        raised = Raised.of(error, worker.rank)
        if raised.kind == "peer":
            notes = filter(None, map(_Failure.read_if_whole, job.attempt.records(_FAILURE_PREFIX)))
            cause = next((note.raised for note in notes), raised)
            raise cause.to_error() from None
        with contextlib.suppress(OSError):
            path = job.attempt.path(f"{_FAILURE_PREFIX}{worker.rank}.json")
            _Failure(raised=raised).write(path)
        leave_horovod()
        if worker.rank != 0:
            time.sleep(_GRACE_SECONDS)
        raise


def refuse_in_group(command: str) -> None:
    if membership.in_group():
        raise InputError(f"{command} launches its own workers. Call it on the driver, not a rank.")


def launch_unless_alone(
    function: Callable[[], T], options: LaunchOptions, command: str, on_report: Listener = ignore
) -> list[T]:
    """A process that is a group of one does the work itself."""
    if not (membership.in_group() and join(options).size == 1):
        refuse_in_group(command)
        return launch(function, options, on_report)
    with heartbeat.reporting_to(on_report):
        return [function()]


def launch(
    function: Callable[[], T], options: LaunchOptions, on_report: Listener = ignore
) -> list[T]:
    payload, workers = shipping.pack(function), options.workers or 1
    with open_launcher(options) as (_, launcher):
        claim_slots(launcher, wanted=workers, least=workers)
        return supervise(launcher, payload, workers, options, on_report=on_report)


Job = TypeVar("Job", bound=Callable[[], Any])


def prepare_and_run(
    prepare: Callable[[], Job], report: Callable[[Job, Any], T], options: LaunchOptions
) -> T:
    """The job runs on every rank. The rest is the driver's work, or in a group that of rank 0."""
    if not membership.in_group():
        job = prepare()
        return report(job, launch(job, options)[0])
    job = on_rank_zero(worker := join(options), prepare)
    outcome = job()
    return on_rank_zero(worker, lambda: report(job, outcome))
