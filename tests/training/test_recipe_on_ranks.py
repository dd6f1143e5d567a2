"""The whole recipe on both back ends: the same on any worker count, and after a resume."""

import itertools
from unittest import mock

import keras
import numpy as np
import pytest
import safetensors.numpy

import dbx_lib
from dbx_lib.runs.checkpoints import find_checkpoint
from tests import runs, stack
from tests.pictures import write, write_image_folder

GROUPS = {stack.SPARK_LAUNCHER: 2, "local": 3}


def invert_some(pixels, mask, random):
    return (255 - pixels if random.random() < 0.3 else pixels), mask


def whole_recipe(root):
    optimizer = {"name": "rmsprop", "learning_rate": 0.004, "momentum": 0.5, "epsilon": 1e-3}
    optimizer |= {"weight_decay": 0.1, "clip_norm": 0.3, "lookahead": {"every_steps": 3}}
    optimizer |= {"schedule": {"name": "exponential", "decay_rate": 0.8, "warmup_epochs": 0.5}}
    experiment = runs.tiny_experiment(root, "classifier", task="classification") | {
        "train_data": write_image_folder(root / "pets", 23),
        "validation_data": write_image_folder(root / "more", 7),
        "augment": ["rand_augment", invert_some, "mixup", "cutmix"],
        "optimizer": optimizer | {"reference_batch_size": 3},
        "class_weights": {"dog": 2},
        "evaluation": {"every_epochs": 2, "global_batch_size": 2},
        "global_batch_size": 7,
        "steps_per_epoch": 4,
        "label_smoothing": 0.1,
        "ema": True,
        "accumulation_steps": 2,
        "steps_per_call": 3,
    }
    experiment["model"]["sync_batch_norm"] = True
    return experiment


def overflowing(root):
    """Only the first example is bright enough for this model's gradient to overflow."""
    keys = {"precision": "float16", "optimizer": "adam", "augment": [], "epochs": 2}
    experiment = runs.tiny_experiment(root, "steep", global_batch_size=3, **keys)
    for number in range(22):
        pixels = np.full((16, 16, 3), 255 * (number == 0), np.uint8)
        write(root / "train/images" / f"{number:03}.png", pixels)
    return experiment


class DecideOnRankZero(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        if dbx_lib.current_worker().rank == 0 and self.epoch == 1:
            if batch == 0:
                self.model.optimizer.learning_rate = 0.25
            self.model.stop_training = batch == 2

    def on_train_begin(self, logs=None):
        self.model.set_weights([weight + 0.1 for weight in self.model.get_weights()])

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_epoch_end(self, epoch, logs=None):
        self.model.set_weights([0.5 * weight for weight in self.model.get_weights()])


def on_each_rank(root, experiments):
    import tensorflow as tf

    from dbx_lib.inference.compiling import run_plainly
    from dbx_lib.training import loop
    from dbx_lib.training.step import sum_in_float16

    worker, found = dbx_lib.current_worker(), {}

    def train(name, folder, **options):
        return dbx_lib.train(experiments[name], root / f"{folder}-{worker.size}", **options)

    found["whole"] = train("whole", "whole")
    found["compressed"] = train("compressed", "compressed")
    train("overflow", "overflow", max_steps=8)
    found["overflow"] = train("overflow", "overflow")
    found["callback"] = train("plain", "callback", callbacks=[DecideOnRankZero()])
    if worker.size > 1:
        train("whole", "resumed", max_steps=5)
        found["resumed"] = train("whole", "resumed")
        found["unbroken overflow"] = train("overflow", "unbroken")
        calls = itertools.count(1)

        def votes(_):  # the last rank alone asks to stop, with its second step
            return [next(calls) == 2 and worker.rank == worker.size - 1, False, False]

        with mock.patch.object(loop, "works_in_background", lambda: True):
            with mock.patch.object(loop._Loop, "votes", votes):
                found["stopped late"] = train("overflow", "late")
            found["read late"] = train("overflow", "late")
    gradients = [tf.constant([40_000.0, -3.0]), None, tf.constant([1e-12]), tf.zeros(2)]
    parts = (lambda: ((), gradients)), (lambda _, sums: sums)
    sums = tf.function(lambda: sum_in_float16(*parts, worker, run_plainly), autograph=False)()
    found["means"] = [s if s is None else (s.numpy() / worker.size).tolist() for s in sums]
    return found


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("recipe")


@pytest.fixture(scope="module")
def experiments(root):
    plain = runs.tiny_experiment(root, "smooth", optimizer={"name": "sgd", "learning_rate": 0.5})
    return {
        "whole": whole_recipe(root),
        "overflow": overflowing(root / "bright") | {"mlflow": plain["mlflow"]},
        "plain": plain,
        "compressed": plain | {"compress_gradients": True, "xla": True},
    }


@pytest.fixture(scope="module")
def alone(root, experiments):
    with pytest.MonkeyPatch.context() as patch:
        runs.join_group_of_one(patch)
        return on_each_rank(root, experiments)


@pytest.fixture(scope="module", params=GROUPS)
def ranks(request, root, experiments, alone):
    options = {"launcher": request.param, "workers": GROUPS[request.param]}
    return dbx_lib.run(on_each_rank, root=root, experiments=experiments, **options)


def logged(experiments, result, key):
    client, _ = runs.mlflow_runs(experiments["plain"])
    history = client.get_metric_history(result.mlflow_run_id, key)
    return {metric.step: metric.value for metric in history}


def test_the_whole_recipe_does_not_depend_on_the_worker_count(root, ranks, alone, experiments):
    result = ranks[0]["whole"]
    assert runs.largest_difference(root / "whole-1", result.run_dir) < 1e-5
    assert result.metrics == pytest.approx(alone["whole"].metrics, abs=1e-5)
    assert (result.step, list(logged(experiments, result, "val_loss"))) == (12, [8, 12])
    assert logged(experiments, result, "learning_rate")[9] == pytest.approx(0.004 * 7 / 3 * 0.64)


def test_the_whole_recipe_and_the_loss_scale_resume_exactly(ranks):
    found = ranks[0]
    assert found["resumed"].weights_sha256 == found["whole"].weights_sha256
    assert found["overflow"].weights_sha256 == found["unbroken overflow"].weights_sha256


def test_results_that_are_read_late_stop_all_ranks_at_one_step_and_change_nothing(
    ranks, experiments
):
    assert {found["stopped late"].step for found in ranks} == {3}
    late, prompt = ranks[0]["read late"], ranks[0]["unbroken overflow"]
    assert (late.weights_sha256, late.metrics) == (prompt.weights_sha256, prompt.metrics)
    for key in ("loss", "learning_rate", "loss_scale"):
        assert logged(experiments, late, key) == logged(experiments, prompt, key)


def test_the_stored_model_has_the_averaged_weights_that_were_evaluated(alone, in_process):
    result = alone["whole"]
    assert dbx_lib.evaluate(result.run_dir, checkpoint="last").metrics == pytest.approx(
        result.metrics
    )
    state = safetensors.numpy.load(
        find_checkpoint(result.run_dir, "last").read("training.safetensors")
    )
    assert (
        state["unaveraged/conv2d/kernel"] != runs.weights_of(result.run_dir)["conv2d/kernel"]
    ).all()


def test_d2_all_ranks_follow_a_callback_on_rank_0(root, ranks, experiments):
    for found in ranks:
        result = found["callback"]
        assert (result.status, result.step, len(set(result.weights_sha256))) == ("finished", 8, 1)
    assert list(logged(experiments, result, "learning_rate").values()) == [0.5] * 6 + [0.25] * 2
    assert runs.largest_difference(root / "callback-1", result.run_dir) < 1e-5


def test_d7_an_overflow_on_one_rank_is_skipped_by_all(ranks, alone, experiments):
    result = ranks[0]["overflow"]
    assert result.step == 14 and len(set(result.weights_sha256)) == 1
    scales = list(logged(experiments, result, "loss_scale").values())
    assert scales == list(logged(experiments, alone["overflow"], "loss_scale").values())
    assert sorted(set(scales) | {2**15}) == [2**13, 2**14, 2**15]
    assert logged(experiments, result, "overflowed_steps")[14] == 2
    model = dbx_lib.load_model(result.run_dir)
    assert {layer.compute_dtype for layer in model.layers} == {"float32"}


def test_d8_compression_keeps_large_and_tiny_gradients(root, ranks):
    large, missing, tiny, zero = ranks[-1]["means"]
    assert (large, missing, zero) == (pytest.approx([40_000, -3], rel=1e-3), None, [0, 0])
    assert tiny == pytest.approx([1e-12], rel=1e-3, abs=0)
    assert 0 < runs.largest_difference(root / "compressed-1", ranks[0]["compressed"].run_dir) < 2e-3
