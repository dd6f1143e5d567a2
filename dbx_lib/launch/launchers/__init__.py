"""The table of launchers, and the choice among them."""

import contextlib
import time
from collections.abc import Callable, Iterator

from dbx_lib import console, extras
from dbx_lib.compat.pyspark import active_context
from dbx_lib.errors import InputError
from dbx_lib.launch import network, spark
from dbx_lib.launch.launchers.base import Launcher
from dbx_lib.launch.launchers.horovod import HorovodRunner, HorovodSpark, find_runner
from dbx_lib.launch.launchers.processes import Local, SparkBarrier
from dbx_lib.launch.options import LaunchOptions

LAUNCHERS: dict[str, type[Launcher]] = {
    "local": Local,
    "horovod-spark": HorovodSpark,
    "horovod-runner": HorovodRunner,
    "spark-barrier": SparkBarrier,
}
# Executors register some seconds after a session starts.
REGISTRATION_SECONDS = 20.0


def choose_launcher(*, has_cluster: bool, has_horovod: bool, has_runner: bool) -> tuple[str, str]:
    """A launcher's name, and the reason for it."""
    if not has_cluster:
        return "local", "there is no Spark cluster beyond this machine"
    if not has_horovod:
        return "spark-barrier", "there is a Spark cluster but no Horovod"
    if has_runner:
        return "horovod-runner", "this Databricks cluster has HorovodRunner"
    return "horovod-spark", "there is a Spark cluster, and Horovod is installed"


@contextlib.contextmanager
def open_launcher(options: LaunchOptions) -> Iterator[tuple[str, Launcher]]:
    name, workers = str(options.launcher), options.workers or 1
    if options.interface:
        network.address_of(options.interface)  # a wrong name fails before Spark starts
    with contextlib.ExitStack() as stack:
        if name == "auto":
            context = active_context()
            if context is None and extras.is_installed("pyspark") and spark.has_configured_master():
                context = stack.enter_context(spark.spark_context(workers))
            name, reason = choose_launcher(
                has_cluster=context is not None and not spark.is_local(context),
                has_horovod=extras.is_installed("horovod"),
                has_runner=spark.on_databricks() and find_runner() is not None,
            )
            console.say(f"Using the launcher {name}, because {reason}.")
        kind = LAUNCHERS[name]
        kind.require()
        context = stack.enter_context(spark.spark_context(workers)) if kind.uses_spark() else None
        yield name, kind(context)


def claim_slots(
    launcher: Launcher,
    *,
    wanted: int,
    least: int,
    wait_seconds: float = 0.0,
    on_wait: Callable[[], object] = lambda: None,
) -> int:
    """How many ranks to start: `wanted` if they turn up soon, else what there is, from `least`."""
    if (context := launcher.context) is None:  # without Spark there is no limit
        return wanted
    began = time.monotonic()
    while (slots := launcher.slots()) is not None and slots < wanted:
        waited = float("inf") if spark.is_local(context) else time.monotonic() - began
        if slots >= least and waited > REGISTRATION_SECONDS:
            console.warn(f"Spark has {slots} task slot(s), not {wanted}; going on with those.")
            return slots
        if slots < least and launcher.grows_on_demand():
            return least if wait_seconds else wanted  # a relaunch asks for no more than it must
        if waited > max(wait_seconds, REGISTRATION_SECONDS):
            raise InputError(
                f"{least} workers need {least} Spark task slots at once, but "
                f"{context.master} has {slots}. Where Spark gives out GPUs, a slot needs a whole "
                "one. Use fewer workers or a larger cluster."
            )
        on_wait()
        time.sleep(0.5)
    return wanted
