"""Writes the text of a first experiment from what a sample of the data holds."""

import copy
import math
import re
import statistics
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from dbx_lib.redaction import redact
from dbx_lib.specs import Size
from dbx_lib.targets.index import list_values
from dbx_lib.tools.init.budget import Budget
from dbx_lib.tools.init.measures import Measures
from dbx_lib.tools.init.pictures import TILE_SIDE
from dbx_lib.tools.init.plan import Plan, make_plan
from dbx_lib.tools.init.problem import Choice, Problem
from dbx_lib.tools.init.quoting import comment, flow, list_names, printable
from dbx_lib.tools.init.readings import Findings, Keys, Sources
from dbx_lib.tools.init.rules import Recipe, list_rules
from dbx_lib.tools.init.size import choose_size, common_aspect, small_common_size, typical_pixels

_IGNORED, _SPATIAL = 255, ("mask", "boxes")
_FOLDS = (10, 20, 50, 100, 200, 500, 1000)  # of which one is held out
_MOST_HELD, _MOST_HELD_MASKS, _VERY_FEW = 1000, 250, 30
_SIDED = re.compile(r"Left|Right|(?i:(?<![a-z])(left|right)(?![a-z])|clockwise)")
_TITLE = "# A first experiment. `dbx-lib check` reads all of its data, and `dbx-lib train` runs it."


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
    imbalance: float  # among single labels or boxes, and else 1
    class_names: tuple[str, ...] | None
    problems: tuple[str, ...]  # a message for each example that cannot be used
    measures: Measures
    validated: int = 0  # the examples of validation_data

    @property
    def shorter_side(self) -> int:
        return statistics.median_low(map(min, self.sizes.elements()))


@dataclass(frozen=True)
class Draft:
    text: str
    notes: list[str]  # the assumptions and questions, which the text has as comments
    recipes: int  # how many a trial could choose among


def number_classes(values: Collection[int], *, has_masks: bool) -> tuple[int, dict[str, Any]]:
    """How many classes there are, and the source's keys that turn the values into them."""
    kept = sorted(value for value in values if not (has_masks and value == _IGNORED))
    if len(kept) < 2 or kept[0] < 0 or kept[-1] >= max(32, 4 * len(kept)):  # grey levels, or ids
        return len(values), {"label_map": {value: n for n, value in enumerate(sorted(values))}}
    offset = -1 if kept[0] == 1 else 0
    return kept[-1] + offset + 1, {"label_offset": offset} if offset else {}


def classes_by_value(given: Keys, values: Collection[int]) -> dict[int, int | None]:
    """Which of the masks' values are one class, by the source's keys. None is ignored."""
    mapped = given.get("label_map") or number_classes(values, has_masks=True)[1].get(
        "label_map", {}
    )
    return {v: None if (own := mapped.get(v, v)) == _IGNORED else own for v in values}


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


def _hold_out(
    sources: Sources, facts: Facts, findings: Findings, *, has_gpu: bool
) -> tuple[float, list[str]]:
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
    most = _MOST_HELD_MASKS if facts.kind in _SPATIAL else max(_MOST_HELD, 10 * len(facts.values))
    most *= 5 if has_gpu else 1
    folds = next((n for n in _FOLDS if facts.examples <= n * most), _FOLDS[-1])
    why = "held out of train_data" + ", since scoring more would take long" * (folds > _FOLDS[0])
    if facts.kind == "mask" and facts.pictures < _VERY_FEW and "test_data" in sources:
        folds, why = count, "just one of so few, since test_data gives the score"
    # Rounded down, or one picture's share would come to two.
    fraction = math.floor(1000 / min(folds, count)) / 1000
    return fraction, [f"validation_fraction: {fraction}  # {why}", *lines]


def _image_size(facts: Facts, recipe: Recipe, findings: Findings) -> tuple[list[str], Keys]:
    """Its lines, and the keys that the model needs with them."""
    if facts.is_tiled or recipe.is_cropped:
        why = "Each picture is cut into examples of this size. " * facts.is_tiled
        why += recipe.why_side * recipe.is_cropped
        lines = [f"\n{comment(why)}", f"image_size: {recipe.side}"]
        return lines + ["tiles: true"] * facts.is_tiled, {}
    size = choose_size(facts.sizes, recipe.side, recipe.step)
    if facts.kind not in _SPATIAL and (own := small_common_size(facts.sizes, size)):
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
    why = f"Pictures are resized to this, from a shorter side of about {facts.shorter_side}."
    why += f" {recipe.why_side}"
    return [f"\n{comment(why)}", f"image_size: {flow(size)}"], {}


def _block(key: str, value: Keys) -> str:
    return "\n".join([f"{key}:", *(f"  {name}: {flow(inner)}" for name, inner in value.items())])


def _explained(choice: Choice) -> str:
    entries = (
        _block(key, value) if isinstance(value, dict) else f"{key}: {flow(value)}"
        for key, value in choice.keys.items()
    )
    return "\n".join(["", comment(choice.why), *entries])


@dataclass(frozen=True)
class Starter:
    """All that is known of the data, from which an experiment can be written for any budget."""

    name: str
    sources: Sources
    facts: Facts
    findings: Findings

    def write(
        self,
        budget: Budget,
        number: int = 0,
        *,
        fitted_to: Budget | None = None,
        trial: str | None = None,
    ) -> Draft:
        """With the recipe of that `number` for the `budget`. `trial` says what one has found."""
        facts, findings = self.facts, copy.deepcopy(self.findings)
        count, coding, task = _task(self.sources, facts, findings)
        fraction, held_out = _hold_out(self.sources, facts, findings, has_gpu=budget.has_gpu)
        held = math.ceil(facts.examples * fraction)
        names = facts.class_names or findings.class_names or ()
        problem = Problem(
            kind=facts.kind,
            examples=facts.examples - held,
            validated=held or facts.validated,
            classes=count,
            imbalance=facts.imbalance,
            bands=facts.bands or 3,
            shorter_side=TILE_SIDE if facts.is_tiled else facts.shorter_side,
            pixels=TILE_SIDE**2 if facts.is_tiled else typical_pixels(facts.sizes),
            is_tiled=facts.is_tiled,
            aspect=common_aspect(facts.sizes),
            sided_name=next(filter(_SIDED.search, names), None),
            measures=facts.measures,
        )
        rules = list_rules(problem, budget)
        plan = make_plan(problem, fitted_to or budget, rules[number])
        image_size, for_model = _image_size(facts, plan.recipe, findings)
        plan.choices[0].keys["model"].update(for_model)
        if facts.problems:
            findings.ask(
                f"Can you repair the examples that cannot be used, {len(facts.problems):,} so far? "
                f"If not, give the source `skip_unreadable: true`. The first: {facts.problems[0]}"
            )
        recipes = len(rules) if problem.validated else 1
        if trial is None and recipes > 1:
            findings.assume(
                "The pictures are not everyday photos, so frozen features may or may not be "
                "enough. `init --trial` finds out, by trying a fine-tuned model too."
            )
        findings.notes += [*filter(None, [trial]), _tell_time(plan, budget)]
        notes = [printable(redact(note)) for note in dict.fromkeys(findings.notes)]
        lines = [
            _TITLE,
            *map(comment, notes),
            f"name: {flow(self.name)}",
            *task,
            f"\n# {facts.examples:,} examples. Every worker must see these paths.",
            *(_block(key, source | coding) for key, source in self.sources.items()),
            *held_out,
            *image_size,
            *["bands: all  # or a list of some, counted from 1"] * bool(facts.bands),
            *map(_explained, plan.choices),
            "",
            *["# early_stopping: {patience: 3}"] * bool(problem.validated),
            "# checkpoint: {every_minutes: 10}  # for long epochs on spot machines",
            *["# precision: float16  # on GPUs"] * (not budget.has_gpu),
        ]
        return Draft("\n".join(lines) + "\n", notes, recipes)


def _task(sources: Sources, facts: Facts, findings: Findings) -> tuple[int, Keys, list[str]]:
    """How many classes there are, the source's keys that number them, and the task's lines."""
    if facts.kind == "values":
        return 1, {}, ["\n# The model answers in the labels' own units.", "task: regression"]
    count, coding = _code_classes(sources["train_data"], facts, findings)
    if facts.kind == "mask":
        names = findings.class_names
        classes = {"class_names": names} if names else {"num_classes": count}
        task = flow({"type": "segmentation", **classes, "ignore_label": _IGNORED})
        about = f"A sample of the masks holds the values {list_values(facts.values)}."
    else:
        task = {"set": "multilabel", "boxes": "detection"}.get(facts.kind, "classification")
        if findings.class_names:
            task = flow({"type": task, "class_names": findings.class_names})
        listed = list_names(facts.class_names or ())
        about = f"The labels are {listed or list_values(facts.values)}."
    return count, coding, [f"\n{comment(about)}", f"task: {task}"]


def _tell_time(plan: Plan, budget: Budget) -> str:
    minutes = max(1, round(plan.length.seconds / 60))
    where = "on a small GPU, by an assumed speed" if budget.has_gpu else "on this machine"
    text = f"Expected: Training takes about {minutes:,} minute{'s' * (minutes > 1)} {where}."
    if plan.length.seconds > 60 * budget.minutes:
        text += f" That is over {budget.minutes:g}, because of the start and of validation."
    return text
