"""Reads the experiment of a run or a search that began in edition 1.

It comes from the stored record, or from the YAML file that the user began it with. Stored runs go
on by what this gives, so the meaning must never change.
"""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dbx_lib import storage
from dbx_lib.config.document import BARE_WORD
from dbx_lib.config.schema import convert, folded
from dbx_lib.data.augment import policies
from dbx_lib.models.base import anchor_weights, is_hub_id

# These very spellings meant Keras' networks.
_KERAS_RESNETS = {"ResNet50": "keras_resnet50", "ResNet101": "keras_resnet101"}
# And so did any spelling of these, unless the weights or the keys fitted only our network.
_KERAS_BY_DEFAULT = {
    "ConvNeXtTiny": "keras_convnext_tiny",
    "EfficientNetB0": "keras_efficientnet_b0",
    "MobileNetV3Large": "keras_mobilenetv3_large",
}
_OUR_KEYS = {"width", "stem", "output_stride"}
_HEADER_BYTES = 1 << 16


@dataclass(frozen=True, kw_only=True)
class FirstRandAugment(policies.RandAugment):
    fast: bool = False  # without it, Pillow rotates and shears, to slightly other levels

    @property
    def choices(self) -> dict[str, policies.Operation]:
        return super().choices if self.fast else policies.OPERATIONS


def upgrade(plain: dict[str, Any], base: str | None = None) -> dict[str, Any]:
    """Today's keys, with the meaning that the run began with. Doing it twice changes nothing.

    What is malformed is passed on, for the parser to name. `base` is for relative paths.
    """
    plain = dict(plain)
    if "model" in plain:
        plain["model"] = upgrade_model(plain["model"], base)
    if isinstance(steps := plain.get("augment"), list):
        plain["augment"] = [_upgrade_step(step, f"augment.{n}") for n, step in enumerate(steps)]
    return plain


def upgrade_model(model: Any, base: str | None = None) -> Any:
    if (keys := _named(model)) is None:
        return model
    keys["name"] = _network(keys, base)
    if keys.get("freeze_backbone") == "auto":
        keys["freeze_backbone"] = keys.get("weights") not in (None, "", "null")
    return keys


def _upgrade_step(step: Any, key: str) -> Any:
    if (keys := _named(step)) and folded(keys["name"]) == folded(FirstRandAugment.name):
        return convert(keys, FirstRandAugment, key)
    return step


def _named(value: Any) -> dict[str, Any] | None:
    """A copy of the keys, with a `name` however that was written. None if there is none."""
    if isinstance(value, str):
        return {"name": value}
    if not (isinstance(value, Mapping) and value.keys() & {"name", BARE_WORD}):
        return None
    return {"name": value.get(BARE_WORD)} | {k: v for k, v in value.items() if k != BARE_WORD}


def _network(keys: dict[str, Any], base: str | None) -> Any:
    name, weights = keys["name"], keys.get("weights")
    if theirs := (_KERAS_RESNETS | _KERAS_BY_DEFAULT).get(str(name)):
        return theirs
    theirs = {folded(old): new for old, new in _KERAS_BY_DEFAULT.items()}.get(folded(name))
    if not theirs or _OUR_KEYS & keys.keys():
        return name
    return name if weights and _are_ours(anchor_weights(str(weights), base)) else theirs


def _are_ours(weights: str) -> bool:
    if weights == "pretrained" or is_hub_id(weights):
        return weights == "pretrained" or weights.startswith("timm/")
    with contextlib.suppress(OSError, StopIteration):
        if weights != "imagenet" and storage.is_folder(weights):
            names = (file.name for file in storage.walk_files(weights))
            weights = storage.join(
                weights, next(n for n in names if n.endswith("model.safetensors"))
            )
        if weights.endswith(".safetensors"):
            header = storage.exists(weights) and storage.read_range(weights, 0, _HEADER_BYTES)
            return not header or b'"backbone/' not in header
    return False
