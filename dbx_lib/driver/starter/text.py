"""Writes the text of a first experiment from what a sample of the data holds."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import yaml

from dbx_lib.data.labels.coding import list_values
from dbx_lib.driver.starter.layouts import Sources
from dbx_lib.specs import LabelKind

_IGNORED = 255
_MOST_NAMED = 10


@dataclass(frozen=True, kw_only=True)
class Facts:
    examples: int
    shorter_side: int  # the median
    kind: LabelKind
    values: Collection[int]  # the stored labels; of masks, those in the sample
    class_names: tuple[str, ...] | None


def number_classes(values: Collection[int], *, has_masks: bool) -> tuple[int, dict[str, Any]]:
    """How many classes there are, and the source's keys that turn the values into them."""
    kept = sorted(value for value in values if not (has_masks and value == _IGNORED))
    if len(kept) < 2 or kept[0] < 0 or kept[-1] >= max(32, 4 * len(kept)):  # grey levels, or ids
        return len(values), {"label_map": {value: n for n, value in enumerate(sorted(values))}}
    offset = -1 if kept[0] == 1 else 0
    return kept[-1] + offset + 1, {"label_offset": offset} if offset else {}


def _block(key: str, value: Any) -> str:
    """A mapping's keys on lines of their own."""
    lines = [f"{key}:"]
    for name, inner in value.items():
        flow = None if isinstance(inner, dict | list) else False
        text = yaml.safe_dump(
            {name: inner}, allow_unicode=True, width=10**6, default_flow_style=flow
        )
        lines += [f"  {line}" for line in text.split("\n")[:-1]]
    return "\n".join(lines)


def write_starter(name: str, sources: Sources, facts: Facts) -> str:
    given, names = sources["train_data"], facts.class_names
    has_masks, has_sets = facts.kind == "mask", facts.kind == "set"
    count, coding = len(names or ()), dict[str, Any]()
    if not names:
        count, coding = number_classes(facts.values, has_masks=has_masks)
    if {"label_map", "label_offset"} & set(given):
        offset, mapped = given.get("label_offset", 0), given.get("label_map", {})
        classes = {mapped.get(value, value + offset) for value in facts.values}
        count, coding = max(classes - {_IGNORED, _IGNORED + offset}, default=1) + 1, {}
    if has_masks:
        task = f"{{type: segmentation, num_classes: {count}, ignore_label: {_IGNORED}}}"
        about = f"A sample of the masks holds the values {list_values(facts.values)}."
        model = "{name: pspnet, backbone: resnet18, weights: imagenet, head_channels: 128}"
    else:
        task = "multilabel" if has_sets else "classification"
        model = "{name: resnet18, weights: imagenet}"
        # As JSON, a name cannot end the comment's line.
        shown = [json.dumps(text) for text in (names or ())[:_MOST_NAMED]]
        listed = ", ".join(shown) + ", ..." * (len(names or ()) > _MOST_NAMED)
        about = f"The labels are {listed or list_values(facts.values)}."
    monitor = "val_miou" if has_masks else "val_f1" if has_sets else "val_accuracy"
    side = min(max(64, facts.shorter_side // 32 * 32), 128 if has_masks else 224)
    held_out = "validation_data" not in sources
    trained = facts.examples - held_out * (facts.examples // 10 + 1)
    batch = max(2, min(8 if has_masks else 32, trained // 2))
    data = [_block(key, source | coding) for key, source in sources.items()]
    data += ["validation_fraction: 0.1  # held out of train_data"] * held_out
    lines = [
        "# A first experiment. `dbx-lib check` reads all of its data, and `dbx-lib train` runs it.",
        f"name: {json.dumps(name)}",
        f"\n# {about}",
        f"task: {task}",
        f"\n# {facts.examples:,} examples. Every worker must see these paths.",
        *data,
        f"\n# Pictures are resized to this. Their shorter side is typically {facts.shorter_side}.",
        f"image_size: {side}",
        "# Remove the flip if left and right differ, as in text.",
        "augment: [random_flip]",
        "\n# resnet50 is slower and usually better. `weights: null` needs no download.",
        f"model: {model}",
        "\noptimizer:",
        "  name: adamw",
        "  learning_rate: 0.002  # suits these pretrained weights; `dbx-lib tune` can search it",
        "  schedule: {name: cosine, warmup_epochs: 1}",
        f"global_batch_size: {batch}  # over all workers, however many there are",
        "epochs: 10",
        f"monitor: {monitor}  # picks the best epoch",
        "\n# early_stopping: {patience: 3}",
        "# checkpoint: {every_minutes: 10}  # for long epochs on spot machines",
        "# precision: float16  # on GPUs",
        "# loader: {cache: memory}  # decodes each picture only once",
    ]
    return "\n".join(lines) + "\n"
