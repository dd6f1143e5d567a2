"""The ranks' Spark job counts as the caller's."""

import threading
import time

import pytest

import dbx_lib
from tests import runs, stack

pytestmark = pytest.mark.short


@pytest.fixture(autouse=True)
def no_group_for_later_tests(spark):
    yield
    for name in ("jobGroup.id", "job.description", "job.interruptOnCancel", "scheduler.pool"):
        spark.sparkContext.setLocalProperty(f"spark.{name}", None)


@pytest.mark.parametrize("launcher", stack.available(["horovod-spark", "spark-barrier"]))
def test_ranks_run_in_the_callers_group_and_pool_and_end_with_that_group(
    spark, launcher, experiment, tmp_path
):
    context, pools = spark.sparkContext, []
    context.setJobGroup(launcher, "a notebook's cell")
    context.setLocalProperty("spark.scheduler.pool", "training")
    started = tmp_path / "started"

    def wait(input_shape, num_classes):
        started.touch()
        time.sleep(300)

    def look_and_cancel():
        runs.wait_for(started.exists)
        (job,) = context.statusTracker().getJobIdsForGroup(launcher)
        (stage,) = context.statusTracker().getJobInfo(job).stageIds
        pools.append(context._jsc.sc().statusStore().lastStageAttempt(stage).schedulingPool())
        context.cancelJobGroup(launcher)

    threading.Thread(target=look_and_cancel, daemon=True).start()
    experiment["model"] = {"builder": wait}
    with pytest.raises(dbx_lib.RunError, match="cancelled the job group"):
        dbx_lib.train(experiment, "run", launcher=launcher, max_restarts=1)

    assert pools == ["training"]
    assert context.getLocalProperty("spark.jobGroup.id") == launcher
    assert not context.getJobTags()
