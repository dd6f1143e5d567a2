"""Where and how to run. None of this is part of the experiment, so a resume may change it."""

import os
from dataclasses import dataclass
from typing import Literal, Self

from dbx_lib.config.schema import Positive, Settings, Workers, convert
from dbx_lib.launch import devices, membership, spark

LauncherName = Literal["auto", "local", "horovod-spark", "horovod-runner", "spark-barrier"]

DEFAULT_STALL_SECONDS = 600.0
_STALL_VARIABLE = "DBX_LIB_STALL_TIMEOUT_SECONDS"


@dataclass(frozen=True, kw_only=True)
class LaunchOptions(Settings):
    workers: Workers | None = None  # how many ranks: by default 1, or the size of a joined group
    launcher: LauncherName = "auto"  # what starts the ranks; `auto` chooses by the cluster
    stall_timeout_seconds: Positive | None = None  # fail after this long without progress
    network_interface: str | None = None  # the interface on which the ranks talk, such as `eth0`

    @classmethod
    def checked(
        cls,
        workers: int | None,
        launcher: LauncherName,
        stall_timeout_seconds: float | None,
        network_interface: str | None,
    ) -> Self:
        """Commands that launch begin here, so an unusable GPU is refused before data is read."""
        options = cls(
            workers=workers,
            launcher=launcher,
            stall_timeout_seconds=stall_timeout_seconds,
            network_interface=network_interface,
        )
        if not membership.in_group() and (options.launcher == "local" or not spark.has_cluster()):
            devices.check_own_gpu()
        return options

    @property
    def stall_seconds(self) -> float:
        preset = convert(os.environ.get(_STALL_VARIABLE), Positive | None, _STALL_VARIABLE)
        return float(self.stall_timeout_seconds or preset or DEFAULT_STALL_SECONDS)

    @property
    def interface(self) -> str | None:
        return self.network_interface or os.environ.get("DBX_LIB_NETWORK_INTERFACE") or None
