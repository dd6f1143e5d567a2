"""Makes the stock Keras optimizer that the settings describe."""

from typing import Any

import keras

from dbx_lib.config.schema import to_plain
from dbx_lib.experiment.optimization import AnyOptimizer
from dbx_lib.models.saving import named_weights

_CLASSES = {"sgd": "SGD", "adam": "Adam", "adamw": "AdamW"}


def build_optimizer(
    settings: AnyOptimizer, model: keras.Model
) -> tuple[keras.Optimizer, dict[str, keras.Variable]]:
    """The optimizer, and its state by names such as `optimizer/stem_conv1/kernel/momentum`."""
    arguments = {k: v for k, v in to_plain(settings).items() if k not in ("name", "schedule")}
    if settings.name != "adamw":
        arguments["weight_decay"] = settings.weight_decay or None
    optimizer = getattr(keras.optimizers, _CLASSES[settings.name])(**arguments)
    weights = model.trainable_weights
    # Decaying biases and normalisation scales regularises nothing.
    optimizer.exclude_from_weight_decay(var_list=[w for w in weights if len(w.shape) <= 1])

    # Keras' own names and order for this state vary with its version and the process.
    names = {id(weight): name for name, weight in named_weights(model).items()}
    slots, add = {}, optimizer.add_variable_from_reference

    def add_named(reference_variable: Any, name: str | None = None, **options: Any) -> Any:
        slot = add(reference_variable, name=name, **options)
        slots[f"optimizer/{names[id(reference_variable)]}/{name}"] = slot
        return slot

    optimizer.add_variable_from_reference = add_named
    optimizer.build(weights)
    return optimizer, slots
