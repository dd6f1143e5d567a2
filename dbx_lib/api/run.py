"""`dbx_lib.run`."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from dbx_lib.driver import launching
from dbx_lib.driver.launching import launch
from dbx_lib.errors import InputError
from dbx_lib.launch import membership
from dbx_lib.launch.options import LauncherName, LaunchOptions

T = TypeVar("T")


def run(
    function: Callable[..., T],
    /,
    *,
    workers: int | None = None,
    launcher: LauncherName = "auto",
    stall_timeout_seconds: float | None = None,
    network_interface: str | None = None,
    **arguments: Any,
) -> list[T]:
    """Call a function of your own on every rank, each in a fresh process.

    Example:
        ranks = dbx_lib.run(lambda: dbx_lib.current_worker().rank, workers=2)

    Args:
        function: What each rank calls. It is sent by value, so it cannot use the SparkSession.
        workers, launcher, stall_timeout_seconds, network_interface: As in `train`.
        arguments: Keyword arguments for the function.

    Returns:
        What the function returned, in the order of the ranks.

    Raises:
        InputError: The function cannot be sent, or the cluster has too few task slots.
        WorkerError: A rank raised an exception, or was lost.
    """
    if not callable(function):
        raise InputError(f"run needs a function, not {function!r}. Pass it without calling it.")
    options = LaunchOptions.from_arguments(locals())
    if membership.in_group():
        return launching.join(options).gather(function(**arguments))
    return launch(functools.partial(function, **arguments), options)
