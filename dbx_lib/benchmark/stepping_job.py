"""Times a rank's step with and without its input and its peers."""

import contextlib
import copy
import itertools
import resource
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from dbx_lib.data.loading.cache import open_cache
from dbx_lib.data.loading.skips import SkipLog
from dbx_lib.data.split import Split
from dbx_lib.experiment.definition import Experiment
from dbx_lib.launch.heartbeat import heartbeat
from dbx_lib.launch.membership import current_worker
from dbx_lib.specs import Batch

if TYPE_CHECKING:
    from dbx_lib.launch.worker import Worker

_ROUND_SECONDS, _LEAST_STEPS, _MOST_STEPS = 2.0, 3, 200
_INPUT_DEPTHS = 4


@dataclass(frozen=True, kw_only=True)
class SteppingJob:
    experiment: Experiment
    split: Split
    steps: int | None  # in a round
    rounds: int

    @heartbeat.watching()
    def __call__(self) -> dict[str, Any]:
        from dbx_lib.training.evaluation import make_loader
        from dbx_lib.training.feed import feed

        worker, experiment = current_worker(), self.experiment
        cache = open_cache(experiment.loader, self.split, worker.rank, worker.gather)
        loader = replace(make_loader(self.split, experiment, worker, SkipLog()), cache=cache)
        per_call = experiment.steps_per_call
        with contextlib.closing(feed(loader, range(1))) as first:
            noise = itertools.repeat(_with_noise(next(first)))
        began = time.perf_counter()
        together, alone = self._steps(worker, loader.slots[0], [next(noise)] * per_call)
        built = time.perf_counter() - began

        def timed(step: Callable[[list[Any]], Any], batches: Iterator[Any], calls: int) -> float:
            worker.gather(None)
            began = time.perf_counter()
            for _ in range(calls):
                with heartbeat.with_peers():
                    step(list(itertools.islice(batches, per_call)))
                heartbeat.tick()
            return max(worker.gather(time.perf_counter() - began)) / (calls * per_call)

        fitting = round(_ROUND_SECONDS / timed(together, noise, 1))
        calls = -(-(self.steps or min(max(fitting, _LEAST_STEPS), _MOST_STEPS)) // per_call)
        kinds = {"input": len, "computing": alone, "synthetic": together, "real": together}
        seconds: dict[str, list[float]] = {kind: [] for kind in kinds}
        # Alone, the loader needs enough batches to outlast those that it has begun.
        reads = max(calls, _INPUT_DEPTHS * (experiment.loader.prefetch_batches + 2))
        length = reads * per_call + 1
        for number, kind in enumerate(list(kinds) * self.rounds):
            if kind in ("computing", "synthetic"):
                seconds[kind].append(timed(kinds[kind], noise, calls))
                continue
            # Begun anew each time: a queue that filled during the others' turns would hide a wait.
            steps = range(number * length, (number + 1) * length)
            with contextlib.closing(feed(loader, steps, per_call)) as batches:
                next(batches)
                seconds[kind].append(
                    timed(kinds[kind], batches, calls if kind == "real" else reads)
                )
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        megabytes = peak * (1 if sys.platform == "darwin" else 1024) / 1e6
        return {"seconds": seconds, "build_seconds": built, "peak_megabytes": megabytes}

    def _steps(self, worker: "Worker", slot: int, batches: list[Any]) -> list[Any]:
        """The real step, and the same graph with its sums left out. Both have run once."""
        from dbx_lib.launch.worker import Worker
        from dbx_lib.training.memory_trial import choose_passes
        from dbx_lib.training.start import assemble
        from dbx_lib.training.step import TrainingStep

        experiment, alone = self.experiment, Worker(size=worker.size, add_up=lambda own, _: own)
        member: Any = copy.copy(worker)  # the model's layers keep it, so its sum is switched
        trainee = assemble(experiment, self.split.image, self.split.target, member)
        model, objective, updater, *_ = trainee
        if is_auto := experiment.accumulation_steps == "auto":
            passes = choose_passes(experiment, self.split, trainee, member)
            experiment = replace(experiment, accumulation_steps=passes)

        def traced(group: Worker) -> Callable[[list[Any]], None]:
            step = TrainingStep(
                model, updater, objective, member, experiment, slot, is_auto=is_auto
            )

            def call(batches: list[Any]) -> None:
                member.all_reduce = group.all_reduce
                # A rate of 0, so that noise cannot make the weights overflow.
                step(batches, step=0, rates=[0.0] * len(batches), votes=[0.0])

            with heartbeat.with_peers():
                call(batches)
            return call

        together = traced(worker)
        return [together, traced(alone) if worker.size > 1 else together]


def _with_noise(batch: Batch[Any]) -> Batch[Any]:
    import tensorflow as tf

    noise = tf.random.uniform(batch.images.shape, 0, 256)
    return batch._replace(images=tf.cast(noise, batch.images.dtype))
