"""PySpark's private parts. All of them are needed from 3.5.0 to 4.3."""

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from py4j.java_gateway import JavaObject
    from pyspark import SparkContext


def active_context() -> "SparkContext | None":
    """The running SparkContext, or None. The public `getOrCreate` would start one."""
    context_class = getattr(sys.modules.get("pyspark"), "SparkContext", None)
    return getattr(context_class, "_active_spark_context", None)


def task_slots(context: "SparkContext") -> int:
    """How many tasks can run at once. Only the JVM's scheduler counts GPUs as well as cores."""
    scheduler = context._jsc.sc()
    profile = scheduler.resourceProfileManager().defaultResourceProfile()
    return int(scheduler.maxNumConcurrentTasks(profile))


def count_executors(context: "SparkContext") -> int:
    """0 in local mode. The public status tracker has no such call in Python."""
    return int(context._jsc.sc().getExecutorIds().size())


def copy_local_properties(context: "SparkContext") -> "JavaObject":
    """All of this thread's. The public `InheritableThread` cannot serve a thread of Horovod's."""
    return context._jsc.sc().getLocalProperties().clone()


def set_local_properties(context: "SparkContext", properties: "JavaObject") -> None:
    context._jsc.sc().setLocalProperties(properties.clone())


def start_detached_jvm() -> None:
    """Or a SIGTERM to our process group, as `timeout` sends, ends the ranks before they save."""
    from pyspark import SparkContext
    from pyspark.java_gateway import launch_gateway

    if SparkContext._gateway is None:
        gateway = launch_gateway(popen_kwargs={"start_new_session": True})
        SparkContext._ensure_initialized(gateway=gateway)


def is_missing_module(failure: str, module: str) -> bool:
    """An executor's exception reaches the driver only as the text of its traceback."""
    return f"No module named '{module}'" in failure


def is_cancelled_group(failure: str) -> bool:
    """Spark raises the same class for every failed job, so only the text tells them apart."""
    return "part of cancelled job group" in failure
