"""Where a step's time goes, by kind of operation.

    python -m benchmarks.speed.step_profile pspnet18|pspnet50|resnet50 [per_worker]

Under `horovodrun -np 2`, rank 0 prints its own.
"""

import os
import re
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import dbx_lib
from benchmarks.speed.own_step import prepare

STEPS = 3


def main(network: str, *options: str) -> None:
    # Operations then run one by one, so that their times add up.
    os.environ.update(TF_NUM_INTEROP_THREADS="1", TF_NUM_INTRAOP_THREADS="1")
    train = prepare(network, per_worker="per_worker" in options)[0]
    import tensorflow as tf
    from tensorflow.tsl.profiler.protobuf.xplane_pb2 import XSpace

    train()
    with tempfile.TemporaryDirectory() as folder:
        with tf.profiler.experimental.Profile(folder):
            began, used = time.perf_counter(), time.process_time()
            for _ in range(STEPS):
                train()
            seconds, used = time.perf_counter() - began, time.process_time() - used
        space = XSpace.FromString(next(Path(folder).rglob("*.xplane.pb")).read_bytes())
    times: Counter[str] = Counter()
    for plane in space.planes:
        for event in (event for line in plane.lines for event in line.events):
            name, _, kind = plane.event_metadata[event.metadata_id].name.rpartition(":")
            if name and not name.endswith(":") and not re.search("Horovod|__inference", kind):
                times[kind] += event.duration_ps
    if dbx_lib.current_worker().rank == 0:
        print(f"A step takes {seconds / STEPS:.3f} s, and {used / STEPS:.3f} s of a core.")
        total = sum(times.values())
        for kind, part in [*times.most_common(14), ("all operations", total)]:
            print(f"{part / 1e12 / STEPS:8.3f} s {part / 1e12 / seconds:6.1%}  {kind}")


if __name__ == "__main__":
    main(*sys.argv[1:])
