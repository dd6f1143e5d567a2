"""What the step sends and when, and what a checkpoint's snapshot holds."""

import numpy as np
import tensorflow as tf

from dbx_lib.experiment.definition import load_experiment
from dbx_lib.inference.stored_model import read_values
from dbx_lib.launch.worker import Worker
from dbx_lib.specs import RGB, Batch
from dbx_lib.targets.classes import OneClass
from dbx_lib.training.start import assemble
from dbx_lib.training.state import are_finite, quick_digest
from dbx_lib.training.step import TrainingStep

PIXELS = np.random.RandomState(0).randint(256, size=(32, 32, 32, 3), dtype=np.uint8)
BATCH = PIXELS, np.int32([0, 1] * 16)  # one whole group of batch norm


def make_step(worker):
    experiment = load_experiment(
        {
            "task": "classification",
            "train_data": {"type": "arrays", "path": "unused"},
            "model": {"name": "resnet18", "width": 1 / 16},
            "image_size": 32,
            "optimizer": {"name": "sgd", "momentum": 0.9},
            "global_batch_size": 32 * worker.size,
            "epochs": 1,
        }
    )
    model, objective, updater, state, _ = assemble(experiment, RGB, OneClass(num_classes=2), worker)
    step = TrainingStep(model, updater, objective, worker, experiment, 0)
    return lambda: step([Batch(*BATCH)], step=0, rates=[0.1], votes=[0]), state


def kernel_gradients_before(tensor):
    seen, waiting = set(), [tensor.op]
    while waiting:
        if (op := waiting.pop()) not in seen:
            seen.add(op)
            waiting += [*(source.op for source in op.inputs), *op.control_inputs]
    return sum(op.type == "Conv2DBackpropFilter" for op in seen)


def test_gradients_are_summed_as_they_come_and_small_sums_ride_with_them(monkeypatch):
    monkeypatch.setattr("dbx_lib.launch.worker.BUCKET_ELEMENTS", 15_000)
    sums = {}

    def add_up(tensor, name):
        return sums.setdefault(name, tf.identity(tensor))

    make_step(Worker(size=2, add_up=add_up))[0]()
    assert list(sums) == ["counts.0", *(f"gradients.{n}" for n in range(len(sums) - 1))]
    awaited = [kernel_gradients_before(tensor) for tensor in sums.values()]
    assert awaited == sorted(awaited) and awaited[1] <= 2 and awaited[-1] == 20


def test_a_snapshot_keeps_its_values_while_training_goes_on():
    train, state = make_step(Worker())
    train()
    weights = state.main_weights | state.training_weights
    snapshot = read_values(weights)
    copies = {name: value.copy() for name, value in snapshot.items()}
    train()
    np.testing.assert_equal(snapshot, copies)
    assert all((copies[name] != now).any() for name, now in read_values(weights).items())


def test_the_quick_checks_notice_one_value():
    values = np.full((3, 1000), 3e38, np.float32)
    weights = {"a": tf.Variable(values), "count": tf.Variable(3), "none": tf.Variable([])}
    before = quick_digest(weights)
    assert are_finite(weights) and quick_digest(weights) == before
    weights["a"][2, 999].assign(np.nextafter(values[0, 0], np.float32(0)))
    assert quick_digest(weights) != before
    weights["a"][1, 5].assign(np.inf)
    assert not are_finite(weights)
