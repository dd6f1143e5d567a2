"""Training on the device, in each precision, with XLA and without it."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import dbx_lib
from dbx_lib.inference import compiling
from tests import runs

STEPS = 48


def skip_without_bfloat16():
    for gpu in map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU")):
        if gpu["compute_capability"] < (8, 0):
            pytest.skip(f"{gpu['device_name']} has no bfloat16")


@pytest.mark.parametrize(
    ("network", "precision", "xla"),
    [
        *(("pspnet", p, xla) for p in ("float32", "float16", "bfloat16") for xla in (False, True)),
        ("resnet50", "float16", True),
        ("vit_base", "float16", True),
    ],
)
def test_a_network_learns(network, precision, xla, experiment_of, device, in_process, capsys):
    if precision == "bfloat16":
        skip_without_bfloat16()
    places, precisions = set(), set()

    class Watcher(keras.callbacks.Callback):
        """It has no hook for batches, which would keep the loop from running ahead."""

        def on_train_begin(self, logs=None):
            places.update(weight.value.device for weight in self.model.trainable_weights)
            precisions.update(layer.compute_dtype for layer in self.model.layers)

    compiling._warn_once.cache_clear()
    experiment = experiment_of(network, precision=precision, xla=xla, steps_per_epoch=STEPS)
    dbx_lib.train(experiment, "run", callbacks=[Watcher()])
    assert "XLA cannot compile" not in capsys.readouterr().err
    assert {tf.DeviceSpec.from_string(place).device_type for place in places} == {device}
    assert precision in precisions

    client, (run,) = runs.mlflow_runs(experiment)
    losses = {
        point.step: point.value for point in client.get_metric_history(run.info.run_id, "loss")
    }
    # Knowing only how common each class is would leave 0.8 of the first loss, or all of it.
    assert np.median([losses[STEPS - n] for n in range(8)]) < 0.6 * losses[1]
