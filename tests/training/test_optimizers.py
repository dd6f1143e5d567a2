import keras

from dbx_lib.experiment.optimization import SGD, AdamW, RMSprop
from dbx_lib.models.saving import named_weights
from dbx_lib.training.updater import build_optimizer


def small_model():
    keras.utils.set_random_seed(0)
    return keras.Sequential(
        [
            keras.Input((9, 7, 3)),
            keras.layers.Conv2D(4, 3, dilation_rate=2, padding="same", use_bias=False),
            keras.layers.BatchNormalization(momentum=0.5),
            keras.layers.Conv2D(2, 3, dilation_rate=(2, 1)),
            keras.layers.BatchNormalization(trainable=False),
        ]
    )


def test_all_optimizer_state_has_a_name():
    model = small_model()
    names = {id(weight): name for name, weight in named_weights(model).items()}
    for settings in (AdamW(), RMSprop(momentum=0.9), SGD(momentum=0.9)):
        optimizer, slots = build_optimizer(settings, model.trainable_weights, names)
        assert len(slots) == len(optimizer.variables) - 2  # the step count and the rate
        assert "optimizer/conv2d/kernel/momentum" in slots
