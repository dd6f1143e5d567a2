"""How long a checkpoint of PSPNet-50 holds training up. The rounds take `WAYS` in turn."""

import itertools
import sys
import time
from types import SimpleNamespace
from typing import Any

import dbx_lib
from benchmarks.speed.contest import serve
from benchmarks.speed.layout import BATCH
from benchmarks.speed.own_step import experiment_of, prepare

WAYS = ("pause", "foreground", "pause and step", "step")


def main(folder: str) -> None:
    train, state, _ = prepare("pspnet50")
    from dbx_lib.experiment.definition import to_record
    from dbx_lib.experiment.progress import Progress
    from dbx_lib.runs.records import RunDescription
    from dbx_lib.runs.run_folder import begin_attempt
    from dbx_lib.training.saver import Saver

    worker = dbx_lib.current_worker()
    experiment = experiment_of("pspnet50", BATCH * worker.size)
    description = RunDescription(experiment=to_record(experiment))
    attempt = worker.broadcast(worker.rank == 0 and begin_attempt(folder, description, after=None))
    job: Any = SimpleNamespace(
        experiment=experiment, attempt=attempt, resume_from=None, damaged=(), chosen_passes=None
    )
    saver = Saver(job, state, worker)
    turns = enumerate(itertools.chain(["foreground"], itertools.cycle(WAYS)))

    def work() -> float:
        number, way = next(turns)
        worker.gather(None)
        began = time.perf_counter()
        if way != "step":
            saver.save(Progress(step=number), evaluated=False)
        if way == "foreground":
            saver.finish()
        if way.endswith("step"):
            train()
        seconds = time.perf_counter() - began
        saver.finish()
        return 1 / seconds / worker.size

    serve(work)


if __name__ == "__main__":
    main(sys.argv[1])
