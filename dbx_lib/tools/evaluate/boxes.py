"""What a report says of boxes: each class's AP and curve, and of what kind the errors are."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from dbx_lib.inference.records import Sample
from dbx_lib.reports import charts
from dbx_lib.reports.bootstrap import Estimate, plain
from dbx_lib.reports.boxes import JUDGED_KEYS, draw_boxes, draw_judged, sort_out
from dbx_lib.reports.drawing import legend_name
from dbx_lib.reports.outputs import csv_rows
from dbx_lib.reports.page import Card, Key, thumbnail
from dbx_lib.targets.boxes import CLASS
from dbx_lib.tasks.metrics.base import share
from dbx_lib.tasks.metrics.boxes import rank
from dbx_lib.tasks.metrics.matching import OUTCOME, Outcome, match, unpack
from dbx_lib.tools.evaluate.classes import MOST_CLASS_ROWS
from dbx_lib.tools.evaluate.section import Columns, Section

_FIGURES = {"ap": "AP", "ap50": "AP50", "ap75": "AP75"}
_NAMED_CURVES = 10
_FALSE_KINDS = {
    Outcome.CLASS: "It lies on an object of another class.",
    Outcome.PLACE: "It overlaps an object of its class, but with an IoU below 0.5.",
    Outcome.DUPLICATE: "A surer box has found that object already.",
    Outcome.BACKGROUND: "It lies where nothing of its class is labelled.",
}


class BoxSection(Section):
    """Boxes are found, missed or false at an IoU of 0.5, by the thresholds that `predict` uses."""

    template = "boxes.html"
    file_names = ("classes.csv",)

    @functools.cached_property
    def _entries(self) -> tuple[np.ndarray, np.ndarray]:
        return unpack(self.records.details)

    @functools.cached_property
    def _sorted(self) -> dict[str, np.ndarray]:
        parts = sort_out(self._entries[1], self.scoring.kept_thresholds)
        kinds = {
            f"false_{kind.name.lower()}": parts[2] & (self._entries[1][:, OUTCOME] == kind)
            for kind in _FALSE_KINDS
        }
        return dict(zip(("found", "missed", "false"), parts, strict=False)) | kinds

    @functools.cached_property
    def _figures(self) -> dict[str, Estimate]:
        return {name: self.resampled.by_class(name) for name in _FIGURES}

    @functools.cached_property
    def _by_class(self) -> dict[str, np.ndarray]:
        classes = self._entries[1][:, CLASS].astype(int)
        counts = {
            k: np.bincount(classes[own], None, len(self.names)) for k, own in self._sorted.items()
        }
        found, missed, false = map(counts.__getitem__, ("found", "missed", "false"))
        return {
            "count": found + missed,
            "threshold": np.array(self.scoring.kept_thresholds),
            "precision": share(found, found + false),
            "recall": share(found, found + missed),
            **counts,
        }

    def columns(self) -> Columns:
        pictures, count = self._entries[0], len(self.records)
        return {
            k: np.bincount(pictures[own], None, count).tolist() for k, own in self._sorted.items()
        }

    def files(self) -> dict[str, bytes]:
        table = {name: plain(own.value) for name, own in self._figures.items()}
        table |= {
            k: plain(x) if x.dtype == float else x.tolist() for k, x in self._by_class.items()
        }
        for name, (_, low, high) in self._figures.items():
            table |= {f"{name}_low": plain(low), f"{name}_high": plain(high)}
        rows = zip(self.names, *table.values(), strict=True)
        return {"classes.csv": csv_rows([["class_name", *table], *rows])}

    def page(self) -> dict[str, object]:
        values, counts = self._figures["ap"].value, {k: x.sum() for k, x in self._sorted.items()}
        weakest = np.argsort(values, kind="stable")[: np.isfinite(values).sum()].tolist()
        errors = [
            ("Missed", counts["missed"], "No box of its class was reported on a labelled object.")
        ]
        errors += [
            (kind.name.capitalize(), counts[f"false_{kind.name.lower()}"], words)
            for kind, words in _FALSE_KINDS.items()
        ]
        return {
            "figures": {
                _FIGURES[name]: np.column_stack(own) for name, own in self._figures.items()
            },
            "by_class": self._by_class,
            "weakest": weakest[:MOST_CLASS_ROWS],
            "found": counts["found"],
            "errors": sorted(errors, key=lambda row: -row[1]),
            "curves": self._curves(weakest),
            "card_titles": ("labels", "found, missed and false"),
            "card_keys": JUDGED_KEYS,
        }

    def _curves(self, weakest: list[int]) -> tuple[str, list[Key]]:
        once, named = np.ones(len(self.records), np.int64), sorted(weakest[:_NAMED_CURVES])
        curves = {}
        for one in rank(self.records.details, range(1)):
            precisions, recalls = (np.append(own[0], 0) for own in one.curves(once))
            curves[one.number] = precisions, np.maximum.accumulate(recalls)
        keys = [
            charts.key_of(
                place, legend_name(n, self.names), f"AP50 {self._figures['ap50'].value[n]:.3f}"
            )
            for place, n in enumerate(named)
        ]
        others = [curves[number] for number in weakest[_NAMED_CURVES:]]
        keys += [Key(charts.GREY, "stronger classes")] if others else []
        return charts.draw_precision_recall([curves[number] for number in named], others), keys

    def card(self, sample: Sample, title: str, loss: str, row: Mapping[str, Any]) -> Card:
        entries, thresholds = match(sample.prediction, sample.truth), self.scoring.kept_thresholds
        labels = draw_boxes(sample.pixels, sample.truth[sample.truth[:, CLASS] >= 0])
        lines = [f"{row['found']} found, {row['missed']} missed, {row['false']} false. {loss}"]
        for word, which in zip(
            ("Missed", "False"), sort_out(entries, thresholds)[1:3], strict=True
        ):
            classes = np.unique(entries[which, CLASS]).astype(int)[:_NAMED_CURVES]
            lines += [f"{word}: {', '.join(self.names[n] for n in classes)}"] * bool(len(classes))
        pictures = labels, draw_judged(sample.pixels, entries, thresholds)
        return Card([*map(thumbnail, pictures)], title, lines)
