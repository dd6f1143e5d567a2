"""Our side: the loader and the step of `train`, with the results read late as it reads them."""

import itertools
import sys
import tempfile
import time
from dataclasses import replace
from typing import Any

import dbx_lib
from benchmarks.speed import layout
from benchmarks.speed.gpu.workload import WEIGHT_DECAY, Workload, serve_rounds
from benchmarks.speed.own_step import keys_of
from dbx_lib.data.loading.skips import SkipLog
from dbx_lib.data.scratch.workspace import Workspace
from dbx_lib.data.threads import pool_of
from dbx_lib.driver.preparation import open_settings
from dbx_lib.experiment.definition import load_experiment
from dbx_lib.models.backbones import transformer
from dbx_lib.specs import Batch


def experiment_of(workload: Workload) -> dbx_lib.Experiment:
    network, images = workload.network, f"{workload.folder}/images"
    keys = keys_of(network) | {
        "train_data": {"type": "image_folder", "path": images},
        "augment": ["random_resized_crop", "random_flip"],
        "global_batch_size": workload.batch_size,
        "precision": workload.precision,
        "xla": True,
        "loader": {"prefetch_to_gpu": True},
    }
    if network.has_masks:
        masks = f"{workload.folder}/masks"
        keys["train_data"] = {"type": "mask_folder", "images": images, "masks": masks}
    if network.is_transformer:
        keys["optimizer"] = {"name": "adamw", "weight_decay": WEIGHT_DECAY}
    return load_experiment(keys)


def main(workload: Workload) -> None:
    worker = dbx_lib.current_worker()
    import tensorflow as tf

    from benchmarks.speed.gpu.tensorflow_facts import device_name, facts_of
    from dbx_lib.inference.evaluator import make_loader
    from dbx_lib.training.feed import feed
    from dbx_lib.training.loop import Calls
    from dbx_lib.training.start import assemble
    from dbx_lib.training.step import TrainingStep

    device = device_name(on_gpu=workload.on_gpu)
    network, experiment = workload.network, experiment_of(workload)
    transformer._BLOCKS = network.blocks  # no key sets the depth, and the shrunk race needs less
    # Without the task, a classifier may have more classes than there are folders.
    task = experiment.task if network.has_masks else None
    with tempfile.TemporaryDirectory() as folder:
        split = open_settings(experiment.train_data, "data", task, Workspace(folder), training=True)
    target = replace(split.target, num_classes=network.classes)
    model, objective, updater, *_ = assemble(experiment, split.image, target, worker)
    training = TrainingStep(model, updater, objective, worker, experiment, 0)
    jpeg = feed(make_loader(split, experiment, worker, SkipLog()), range(sys.maxsize))
    first, numbers = next(jpeg), itertools.count()
    images, labels = (
        tf.cast(tf.random.uniform(real.shape, 0, limit), real.dtype)
        for real, limit in ((first.images, 255), (first.labels, network.classes))
    )

    with pool_of(1) as reader:
        calls = Calls(reader)

        def step(batch: Batch[Any]) -> None:
            read = training.begin([batch], step=next(numbers), rates=[layout.RATE], votes=[0.0])
            calls.add(read, [layout.RATE], began=time.monotonic(), is_timed=True)
            list(calls.finished(leave=True))

        def finish() -> float:
            (last,) = calls.finished(leave=False)
            tf.test.experimental.sync_devices()
            if not training._uses_xla:
                raise RuntimeError("The step fell back to running without XLA.")
            return last.results.scores[-1].loss

        synthetic = first._replace(images=images, labels=labels)
        serve_rounds(
            workload, step, finish, synthetic=synthetic, jpeg=jpeg, device=device, **facts_of(model)
        )


if __name__ == "__main__":
    main(Workload.from_json(sys.argv[1]))
