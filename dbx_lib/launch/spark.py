"""Finds the Spark session, or starts one for the length of a run."""

import contextlib
import os
import re
import shutil
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from dbx_lib import extras
from dbx_lib.compat import patching
from dbx_lib.compat.pyspark import active_context, start_detached_jvm
from dbx_lib.errors import InputError, first_line
from dbx_lib.launch.network import LOOPBACK

if TYPE_CHECKING:
    from pyspark import SparkContext
    from pyspark.sql import SparkSession

OR_LOCAL = "Or use the launcher local."


def on_databricks() -> bool:
    return "DATABRICKS_RUNTIME_VERSION" in os.environ


def has_java() -> bool:
    home = os.environ.get("JAVA_HOME")
    return shutil.which(f"{home}/bin/java" if home else "java") is not None


def is_local(context: "SparkContext") -> bool:
    return _is_local_master(str(context.master))


def _is_local_master(master: str) -> bool:
    return bool(re.fullmatch(r"local(\[.*\])?", master))


def has_configured_master() -> bool:
    """Whether a new session would get its master from the platform or the user's settings."""
    environment = os.environ
    if on_databricks() or environment.get("MASTER") or "PYSPARK_GATEWAY_PORT" in environment:
        return True
    if re.search(r"--master|spark\.master", environment.get("PYSPARK_SUBMIT_ARGS", "")):
        return True
    folder = environment.get("SPARK_CONF_DIR") or f"{environment.get('SPARK_HOME')}/conf"
    defaults = Path(folder, "spark-defaults.conf")
    return defaults.is_file() and bool(
        re.search(rb"(?m)^\s*spark\.master\b", defaults.read_bytes())
    )


def has_cluster() -> bool:
    """Whether Spark's tasks may run on other machines. It starts no session to find out."""
    context = active_context()
    return has_configured_master() if context is None else not is_local(context)


def driver_address(context: "SparkContext") -> str:
    return LOOPBACK if is_local(context) else str(context.getConf().get("spark.driver.host"))


@contextlib.contextmanager
def spark_context(workers: int, *, otherwise: str = OR_LOCAL) -> Iterator["SparkContext"]:
    """A session that was already there is left running."""
    if (context := active_context()) is not None:
        yield context
        return
    extras.require("pyspark", otherwise)
    from pyspark.sql import SparkSession

    builder = SparkSession.builder.appName("dbx-lib")
    builder = builder.config("spark.ui.showConsoleProgress", "false")
    is_platforms = on_databricks() or "PYSPARK_GATEWAY_PORT" in os.environ
    defaults = {"PYSPARK_PYTHON": sys.executable}
    if not has_configured_master():
        builder = builder.master(f"local[{workers}]")
        defaults["SPARK_LOCAL_IP"] = LOOPBACK
    unset = {name: value for name, value in defaults.items() if name not in os.environ}
    with patching.environment(**unset), _keep_interrupt_handler():
        try:
            if not is_platforms:
                start_detached_jvm()
                builder = builder.config(map={**_loopback_settings()})
            session = builder.getOrCreate()
            context = session.sparkContext
        except Exception as error:
            raise InputError(
                f"Cannot start Spark: {first_line(error)} Spark needs Java 17 "
                f"and, on Databricks, a cluster in dedicated access mode. {otherwise}".rstrip()
            ) from None
    if is_platforms:
        yield context
        return
    context.setLogLevel("OFF")  # a failure is reported once, by the driver
    try:
        yield context
    finally:
        with contextlib.suppress(Exception):  # the JVM may have had the same SIGTERM as we did
            session.stop()


def _loopback_settings() -> dict[str, str]:
    """For a local master. If the user chose it, their other settings stay. The JVM knows those."""
    from pyspark import SparkConf

    given = SparkConf()
    private = {"spark.driver.host": LOOPBACK, "spark.ui.enabled": "false"}
    if not has_configured_master():
        return private
    if not _is_local_master(given.get("spark.master") or "local"):
        return {}
    return {name: value for name, value in private.items() if not given.contains(name)}


def find_session(stack: contextlib.ExitStack | None, required: bool) -> "SparkSession | None":
    """One is started, until `stack` closes, if it is required or a cluster is set up."""
    sessions = getattr(sys.modules.get("pyspark.sql"), "SparkSession", None)
    if session := sessions and sessions.getActiveSession():
        return session
    is_set_up = has_configured_master() and extras.is_installed("pyspark")
    if stack is None or not (required or is_set_up or active_context()):
        return None
    try:
        stack.enter_context(spark_context(os.cpu_count() or 1, otherwise=""))
    except InputError:
        if required:
            raise
        return None
    return sys.modules["pyspark.sql"].SparkSession.builder.getOrCreate()


@contextlib.contextmanager
def _keep_interrupt_handler() -> Iterator[None]:
    """A new SparkContext takes over Ctrl-C, and would cancel the ranks before they have saved."""
    before = signal.getsignal(signal.SIGINT)
    try:
        yield
    finally:
        if before is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, before)
