"""Launches a run's ranks, and launches them again after one is lost."""

import functools
import threading
from dataclasses import dataclass

from dbx_lib import console
from dbx_lib.config.schema import Count, Positive, Settings, Whole, Workers
from dbx_lib.driver.run_manager import RunManager
from dbx_lib.errors import ClusterShrankError, WorkerLostError
from dbx_lib.launch import shipping
from dbx_lib.launch.heartbeat import stop_on_signals
from dbx_lib.launch.launchers import claim_slots, open_launcher
from dbx_lib.launch.options import LaunchOptions
from dbx_lib.launch.supervisor import supervise
from dbx_lib.reports.result import Result
from dbx_lib.training.entry import train_job


@dataclass(frozen=True, kw_only=True)
class Limits(Settings):
    max_steps: Count | None = None
    max_minutes: Positive | None = None
    max_restarts: Whole = 0
    min_workers: Workers | None = None


class _StoppedBeforeTraining(Exception):
    pass


def train_with_restarts(manager: RunManager, options: LaunchOptions, limits: Limits) -> Result:
    with manager.tracking():
        if manager.has_work():
            # Code that cannot travel fails early.
            shipping.pack((manager.experiment.model, manager.experiment.augment, manager.callbacks))
            _launch(manager, options, limits)
    return manager.result()


def _launch(manager: RunManager, options: LaunchOptions, limits: Limits) -> None:
    wanted, stop = options.workers or 1, threading.Event()

    def should_stop() -> bool:
        if stop.is_set() and not manager.bar.has_reports:
            raise _StoppedBeforeTraining  # there is nothing new to save
        return stop.is_set()

    with stop_on_signals(stop), open_launcher(options) as (name, launcher):
        restart = 0
        while True:
            manager.bar.close()
            try:
                workers = claim_slots(
                    launcher,
                    wanted=wanted,
                    least=limits.min_workers or wanted,
                    wait_seconds=options.stall_seconds if restart else 0,
                    on_wait=should_stop,
                )
                if (job := manager.next_job(launcher=name, workers=workers)) is None:
                    return
                console.say(f"Training on {workers} worker(s) with {name}, in {manager.run_dir}")
                outcome = supervise(
                    launcher,
                    shipping.pack(functools.partial(train_job, job)),
                    workers,
                    options,
                    on_report=manager.on_report,
                    should_stop=should_stop,
                )[0]
                if outcome.ending == "asked" and not stop.is_set():
                    raise WorkerLostError(
                        "A rank was told to end (SIGTERM). The run was saved at step "
                        f"{outcome.progress.step}, and the same command goes on from there."
                    )
                manager.accept(outcome)
                return
            except _StoppedBeforeTraining:
                manager.refresh()
                return
            except WorkerLostError as error:
                if restart and isinstance(error, ClusterShrankError) and not stop.is_set():
                    console.warn(str(error))  # Spark has only now seen the loss that was counted
                    continue
                if restart == limits.max_restarts or stop.is_set():
                    raise
                restart += 1
                console.warn(f"{error}\nRelaunching ({restart} of {limits.max_restarts}).")
