"""Writes the text of a first experiment from what a sample of the data holds."""

import statistics
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from dbx_lib.redaction import redact
from dbx_lib.specs import Size
from dbx_lib.targets.index import list_values
from dbx_lib.tools.init.pictures import TILE_SIDE
from dbx_lib.tools.init.quoting import comment, flow, list_names, printable
from dbx_lib.tools.init.readings import Findings, Keys, Sources
from dbx_lib.tools.init.rules import Choice, Plan, Problem, make_plan
from dbx_lib.tools.init.size import choose_size, common_aspect, small_common_size

_IGNORED = 255
_FOLDS = 10  # of which one is held out


@dataclass(frozen=True, kw_only=True)
class Facts:
    examples: int
    pictures: int  # fewer, if the examples are tiles
    is_tiled: bool
    bands: int | None  # how many, if they are not RGB
    source_keys: Keys  # that the pixels need
    sizes: Counter[Size]  # in the sample
    kind: str
    values: Collection[int]  # the stored labels; of masks, those in the sample
    imbalance: float  # among single labels, and else 1
    class_names: tuple[str, ...] | None
    problems: tuple[str, ...]  # a message for each example that cannot be used

    @property
    def shorter_side(self) -> int:
        return statistics.median_low(map(min, self.sizes.elements()))


@dataclass(frozen=True)
class Draft:
    text: str
    notes: list[str]  # the assumptions and questions, which the text has as comments


def number_classes(values: Collection[int], *, has_masks: bool) -> tuple[int, dict[str, Any]]:
    """How many classes there are, and the source's keys that turn the values into them."""
    kept = sorted(value for value in values if not (has_masks and value == _IGNORED))
    if len(kept) < 2 or kept[0] < 0 or kept[-1] >= max(32, 4 * len(kept)):  # grey levels, or ids
        return len(values), {"label_map": {value: n for n, value in enumerate(sorted(values))}}
    offset = -1 if kept[0] == 1 else 0
    return kept[-1] + offset + 1, {"label_offset": offset} if offset else {}


def _code_classes(given: Keys, facts: Facts, findings: Findings) -> tuple[int, Keys]:
    has_masks = facts.kind == "mask"
    values = range(len(given["colors"])) if given.get("colors") else facts.values
    if {"label_map", "label_offset"} & set(given):
        offset, mapped = given.get("label_offset", 0), given.get("label_map", {})
        classes = {mapped.get(value, value + offset) for value in values}
        return max(classes - {_IGNORED, _IGNORED + offset}, default=1) + 1, {}
    if names := facts.class_names or findings.class_names:
        return len(names), {}
    count, coding = number_classes(values, has_masks=has_masks)
    for key in coding:
        findings.assume(f"The stored values {list_values(values)} are classes, by their {key}.")
    if has_masks and _IGNORED in values and "label_map" not in coding:
        findings.assume(f"{_IGNORED} in the masks marks pixels to ignore.")
    elif has_masks and _IGNORED not in values and len(values) > 2 and not findings.class_names:
        _ask_about_void(given, values, count, coding, findings)
    return count, coding


def _ask_about_void(
    given: Keys, values: Collection[int], count: int, coding: Keys, findings: Findings
) -> None:
    colours = given.get("colors")
    last = f"last colour, {flow(colours[-1])}," if colours else f"highest value, {max(values)},"
    task = {"type": "segmentation", "num_classes": count - 1, "ignore_label": count - 1}
    findings.ask(
        f"Does the masks' {last} mark void or unlabelled pixels? It is now learned as a class. "
        f"If it is void, set `task: {flow(task)}`."
    )
    if not (colours or coding) and 0 in values:  # as in ADE20K and LoveDA
        findings.ask(
            f"Or is 0 void, and not a class? Then set `num_classes: {count - 1}`, and give each "
            f"source `label_offset: -1` and `label_map: {{0: {_IGNORED}}}`."
        )


def _hold_out(sources: Sources, facts: Facts, findings: Findings) -> tuple[float, list[str]]:
    """The share of the examples, and the lines that ask for it."""
    column, count = findings.groups or (None, facts.pictures)
    lines = [f"validation_groups: {flow({'column': column})}"] * bool(column)
    if column:
        findings.assume(f"Pictures with the same {column!r} must stay on one side of the split.")
    if "validation_data" in sources:
        return 0, lines
    if facts.pictures == 1 or (facts.kind == "class" and len(facts.values) == facts.pictures):
        findings.ask(
            "Is there a second picture of each class to validate on? Now none is held out."
        )
        return 0, []
    fraction = round(1 / min(_FOLDS, count), 3)
    return fraction, [f"validation_fraction: {fraction}  # held out of train_data", *lines]


def _image_size(facts: Facts, plan: Plan, findings: Findings) -> tuple[list[str], Keys]:
    """Its lines, and the keys that the model needs with them."""
    if facts.is_tiled:
        why = "\n# Each picture is cut into examples of this size."
        return [why, f"image_size: {TILE_SIDE}", "tiles: true"], {}
    size = choose_size(facts.sizes, plan.side, plan.step)
    if facts.kind != "mask" and (own := small_common_size(facts.sizes, size)):
        findings.assume("The pictures that were looked at have one size, so all the others do too.")
        why = (
            "The pictures' own size. The model enlarges them, and keeps more detail than the "
            "loader would. For pictures of other sizes, move `enlarge_to`'s value here."
        )
        return [f"\n{comment(why)}", f"image_size: {flow(own)}"], {"enlarge_to": size}
    if common_aspect(facts.sizes) is None:
        findings.assume("The pictures differ in aspect, so image_size is a square.")
    elif not isinstance(size, int):
        findings.assume("image_size, [height, width], is near the pictures' usual aspect.")
    why = "Pictures are resized to this, which suits the model below. Their shorter side is"
    why += f" typically {facts.shorter_side}."
    return [f"\n{comment(why)}", f"image_size: {flow(size)}"], {}


def _block(key: str, value: Keys) -> str:
    return "\n".join([f"{key}:", *(f"  {name}: {flow(inner)}" for name, inner in value.items())])


def _explained(choice: Choice) -> str:
    entries = (
        _block(key, value) if isinstance(value, dict) else f"{key}: {flow(value)}"
        for key, value in choice.keys.items()
    )
    return "\n".join(["", comment(choice.why), *entries])


def write_starter(
    name: str, sources: Sources, facts: Facts, findings: Findings, *, has_gpu: bool
) -> Draft:
    has_masks, has_sets = facts.kind == "mask", facts.kind == "set"
    has_values = facts.kind == "values"
    count, coding = (1, {}) if has_values else _code_classes(sources["train_data"], facts, findings)
    if has_values:
        task, about = "regression", "The model answers in the labels' own units."
    elif has_masks:
        names = findings.class_names
        classes = {"class_names": names} if names else {"num_classes": count}
        task = flow({"type": "segmentation", **classes, "ignore_label": _IGNORED})
        about = f"A sample of the masks holds the values {list_values(facts.values)}."
    else:
        task = "multilabel" if has_sets else "classification"
        if findings.class_names:
            task = flow({"type": task, "class_names": findings.class_names})
        listed = list_names(facts.class_names or ())
        about = f"The labels are {listed or list_values(facts.values)}."
    fraction, held_out = _hold_out(sources, facts, findings)
    held = int(facts.examples * fraction) + 1 if fraction else 0
    problem = Problem(
        examples=facts.examples - held,
        # A split of the user's has not been read.
        validated=held or ("validation_data" in sources) * (facts.examples // _FOLDS + 1),
        classes=count,
        imbalance=facts.imbalance,
        has_masks=has_masks,
        has_sets=has_sets,
        has_values=has_values,
        bands=facts.bands or 3,
        shorter_side=facts.shorter_side,
        has_gpu=has_gpu,
    )
    image_size, for_model = _image_size(facts, plan := make_plan(problem), findings)
    next(choice.keys["model"] for choice in plan.choices if "model" in choice.keys).update(
        for_model
    )
    if facts.problems:
        findings.ask(
            f"Can you repair the examples that cannot be used, {len(facts.problems):,} so far? If "
            f"not, give the source `skip_unreadable: true`. The first: {facts.problems[0]}"
        )
    notes = [printable(redact(note)) for note in dict.fromkeys(findings.notes)]
    lines = [
        "# A first experiment. `dbx-lib check` reads all of its data, and `dbx-lib train` runs it.",
        *map(comment, notes),
        f"name: {flow(name)}",
        f"\n{comment(about)}",
        f"task: {task}",
        f"\n# {facts.examples:,} examples. Every worker must see these paths.",
        *(_block(key, source | coding) for key, source in sources.items()),
        *held_out,
        *image_size,
        *["bands: all  # or a list of some, counted from 1"] * bool(facts.bands),
        *map(_explained, plan.choices),
        "",
        *["# early_stopping: {patience: 3}"] * bool(problem.validated),
        "# checkpoint: {every_minutes: 10}  # for long epochs on spot machines",
        *["# precision: float16  # on GPUs"] * (not has_gpu),
        *["# loader: {cache: memory}  # decodes each picture only once"] * (not has_gpu),
    ]
    return Draft("\n".join(lines) + "\n", notes)
