"""Where and how to run. None of this is part of the experiment, so a resume may change it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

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
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        """Commands that launch begin here, so an unusable GPU is refused before data is read."""
        options = super().from_arguments(arguments)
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
