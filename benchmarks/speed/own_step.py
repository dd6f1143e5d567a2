"""Our side of the step's races: the step that `train` runs, on a batch that is in memory."""

import itertools
import math
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

import dbx_lib
from benchmarks.speed import layout
from benchmarks.speed.contest import rate_of, serve
from benchmarks.speed.layout import BATCH, CLASSES, SIDE, Network
from dbx_lib.specs import RGB, Batch


def keys_of(network: Network, **model: Any) -> dict[str, Any]:
    """An experiment, less its batch size."""
    family = {"name": "pspnet", "backbone": f"resnet{network.name[-2:]}"}
    family = family if network.has_masks else {"name": network.name}
    task = "segmentation" if network.has_masks else "classification"
    return {
        "task": {"type": task, "num_classes": network.classes},
        "model": family | {"width": network.width} | model,
        "image_size": network.side,
        "train_data": {"type": "arrays", "path": "unused.npz"},
        "optimizer": {"name": "sgd", "momentum": layout.MOMENTUM},
        "epochs": 1,
    }


def experiment_of(network: str, batch: int, **model: Any) -> dbx_lib.Experiment:
    from dbx_lib.experiment.definition import load_experiment

    keys = keys_of(Network(network), **model)
    return load_experiment(keys | {"global_batch_size": batch})


def prepare(
    network: str, size: int = BATCH, **model_keys: Any
) -> tuple[Callable[[], int], Any, dict[str, int]]:
    """What makes one step of `size` examples a rank, the state that it changes, and facts."""
    worker = dbx_lib.current_worker()
    import tensorflow as tf

    from dbx_lib.training.start import assemble
    from dbx_lib.training.step import TrainingStep

    experiment = experiment_of(network, size * worker.size, **model_keys)
    target = replace(experiment.task.target, num_classes=CLASSES)
    model, objective, updater, state, _ = assemble(experiment, RGB, target, worker)
    step = TrainingStep(model, updater, objective, worker, experiment, size * worker.rank)
    random, numbers = np.random.default_rng(worker.rank), itertools.count()
    shape = (size, *target.shape((SIDE, SIDE)))
    pixels = random.integers(0, 256, (size, SIDE, SIDE, 3), np.uint8)
    batch = Batch(pixels, random.integers(0, CLASSES, shape, np.int32)).map(tf.constant)

    def train() -> int:
        step([batch], step=next(numbers), rates=[layout.RATE], votes=[0.0])
        return size

    train()
    operations = step._graph.get_concrete_function().graph.get_operations()
    facts = {
        "weights": sum(math.prod(weight.shape) for weight in model.trainable_weights),
        "flops_per_image": 2 * sum(map(_multiplications, operations)) // size,
    }
    return train, state, facts


def _multiplications(operation: Any) -> int:
    kind, shapes = operation.type, [t.shape for t in (*operation.inputs, *operation.outputs)]
    if kind in ("MatMul", "BatchMatMulV2"):
        is_turned = operation.get_attr("transpose_a" if kind == "MatMul" else "adj_x")
        return math.prod(shapes[2]) * shapes[0][-2 if is_turned else -1]
    if kind.startswith("Conv2D"):  # the third is the convolution's output, or its gradient
        kernel = shapes[3 if kind == "Conv2DBackpropFilter" else 1]
        return math.prod(shapes[2]) * math.prod(kernel[:3])
    return 0


def _matrix_product() -> None:
    dbx_lib.current_worker()
    import tensorflow as tf

    matrix = tf.random.normal((3072, 3072))
    serve(rate_of(lambda: 2 * 3072 * int(tf.size(matrix @ matrix))))


def main(network: str, *options: str) -> None:
    if "one_core" in options:  # or independent operations would still spread over both
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1])
    if network == "matrix":
        return _matrix_product()
    if "no_sums" in options:
        dbx_lib.current_worker()._add_up = lambda tensor, name: tensor
    size = next((int(option) for option in options if option.isdigit()), BATCH)
    train, _, facts = prepare(network, size, per_worker="per_worker" in options)
    steps = max(1, layout.STEPS[network] * BATCH // size)
    return serve(rate_of(lambda: sum(train() for _ in range(steps))), **facts)


if __name__ == "__main__":
    main(*sys.argv[1:])
