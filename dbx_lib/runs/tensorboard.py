"""TensorBoard's event files. Each is written once and whole, so any store can take them."""

import os
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from dbx_lib import storage
from dbx_lib.runs.records import MetricRow
from dbx_lib.runs.run_folder import Attempt

_BINS = 30


class EventWriter:
    def __init__(self, attempt: Attempt, first_step: int) -> None:
        self._attempt, self._first_step, self._files_written = attempt, first_step, 0

    def write_scalars(self, rows: Sequence[MetricRow]) -> None:
        self._write(
            (row.step, row.time, [{"tag": k, "simple_value": v} for k, v in row.values.items()])
            for row in rows
        )

    def write_histograms(self, step: int, weights: Mapping[str, np.ndarray]) -> None:
        finite = {name: w for name, w in weights.items() if np.isfinite(w).all()}
        values = [{"tag": name, "histo": _histogram(w)} for name, w in finite.items()]
        self._write([(step, time.time(), values)])

    def _write(self, entries: Iterable[tuple[int, float, list[dict[str, Any]]]]) -> None:
        import tensorflow as tf

        event, now = tf.compat.v1.Event, time.time()
        events = [event(wall_time=now, file_version="brain.Event:2")]
        if not self._files_written:  # has TensorBoard forget the steps that a resume makes again
            start = {"status": tf.compat.v1.SessionLog.START}
            events.append(event(wall_time=now, step=self._first_step + 1, session_log=start))
        events += [event(step=s, wall_time=t, summary={"value": v}) for s, t, v in entries]
        self._files_written += 1
        # TensorBoard reads files in the order of their names.
        name = f"events.out.tfevents.{self._attempt.name}.{self._files_written:06d}"
        with tempfile.TemporaryDirectory() as folder:
            with tf.io.TFRecordWriter(local := os.path.join(folder, name)) as writer:
                for one in events:
                    writer.write(one.SerializeToString())
            with open(local, "rb") as file:
                storage.write_file(storage.join(self._attempt.run_dir, "tensorboard", name), file)


def _histogram(weight: np.ndarray) -> dict[str, Any]:
    values = weight.astype(np.float64).ravel()
    counts, edges = np.histogram(values, _BINS)
    return {
        "min": values.min(),
        "max": values.max(),
        "num": values.size,
        "sum": values.sum(),
        "sum_squares": np.square(values).sum(),
        "bucket_limit": edges[1:].tolist(),
        "bucket": counts.tolist(),
    }
