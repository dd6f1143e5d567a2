"""`dbx-lib doctor`."""

from dbx_lib.driver.launching import refuse_in_group
from dbx_lib.launch.options import LauncherName, LaunchOptions
from dbx_lib.tools.doctor import Diagnosis, diagnose_setup


def doctor(
    *,
    launcher: LauncherName = "auto",
    stall_timeout_seconds: float | None = None,
    network_interface: str | None = None,
) -> Diagnosis:
    """Report versions, GPUs and launchers, and prove that two ranks average a gradient.

    Example:
        print(dbx_lib.doctor(launcher="spark-barrier"))

    Args:
        launcher, stall_timeout_seconds, network_interface: As in `train`.

    Returns:
        What was found. Problems are listed in it, and are not raised.

    Raises:
        InputError: It was called on a rank, and not on the driver.
    """
    refuse_in_group("doctor")
    options = LaunchOptions(
        workers=2,
        launcher=launcher,
        stall_timeout_seconds=stall_timeout_seconds,
        network_interface=network_interface,
    )
    return diagnose_setup(options)
