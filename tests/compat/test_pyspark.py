import subprocess
import sys

import pytest

from dbx_lib.compat.pyspark import active_context, is_missing_module, task_slots

pytestmark = pytest.mark.short

DETACHED = """
import os, psutil, pyspark
from dbx_lib.compat.pyspark import active_context, start_detached_jvm

start_detached_jvm()
assert active_context() is None
with pyspark.SparkContext("local[1]", conf=pyspark.SparkConf().set("spark.ui.enabled", "false")):
    (jvm,) = psutil.Process().children()
    print(os.getpgid(jvm.pid) == os.getpgrp())
"""


def test_the_running_context_is_found_and_its_slots_are_counted(spark):
    assert active_context() is spark.sparkContext
    assert task_slots(spark.sparkContext) == 2


@pytest.mark.cluster
def test_a_new_context_uses_the_jvm_that_is_outside_our_process_group():
    assert subprocess.check_output([sys.executable, "-c", DETACHED], text=True).strip() == "False"


def test_a_module_that_the_executors_lack_is_recognised(spark):
    with pytest.raises(Exception, match="not_installed") as caught:
        spark.sparkContext.parallelize(["not_installed"], 1).map(__import__).collect()
    assert is_missing_module(str(caught.value), "not_installed")
    assert not is_missing_module(str(caught.value), "dbx_lib")
