"""Runs a function on every rank, once."""

from collections.abc import Callable
from typing import Any

from dbx_lib.driver import joined
from dbx_lib.errors import InputError
from dbx_lib.launch import membership, shipping
from dbx_lib.launch.heartbeat import Listener, heartbeat, ignore
from dbx_lib.launch.launchers import claim_slots, open_launcher
from dbx_lib.launch.options import LaunchOptions
from dbx_lib.launch.supervisor import supervise


def refuse_in_group(command: str) -> None:
    if membership.in_group():
        raise InputError(f"{command} launches its own workers. Call it on the driver, not a rank.")


def launch_unless_alone(
    function: Callable[[], Any], options: LaunchOptions, command: str, on_report: Listener = ignore
) -> list[Any]:
    """A process that is a group of one does the work itself."""
    if not (membership.in_group() and joined.join(options).size == 1):
        refuse_in_group(command)
        return launch(function, options, on_report)
    with heartbeat.reporting_to(on_report):
        return [function()]


def launch(
    function: Callable[[], Any], options: LaunchOptions, on_report: Listener = ignore
) -> list[Any]:
    payload, workers = shipping.pack(function), options.workers or 1
    with open_launcher(options) as (_, launcher):
        claim_slots(launcher, wanted=workers, least=workers)
        return supervise(launcher, payload, workers, options, on_report=on_report)
