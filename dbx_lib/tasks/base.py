"""The Task seam: all that differs between one kind of label and another."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar

import numpy as np

from dbx_lib.config.schema import Must, Settings, at_most
from dbx_lib.errors import InputError
from dbx_lib.portable.predictions import PREDICTIONS, Prediction
from dbx_lib.specs import LabelKind, TargetSpec
from dbx_lib.tasks.metrics import METRICS, Metric
from dbx_lib.tasks.metrics.first_edition import FIRST_EDITION
from dbx_lib.tasks.scores import Scores
from dbx_lib.tasks.tensors import Tensor

ClassCount = Annotated[
    int, Must("2 or more, counting any background", lambda value: value >= 2), at_most(10_000_000)
]
ClassNames = Annotated[tuple[str, ...], Must("two or more names", lambda n: len(n) > 1 and all(n))]


@dataclass(frozen=True, kw_only=True)
class Task(Settings):
    """The keys of every task."""

    label_kind: ClassVar[LabelKind]
    scores: ClassVar[type[Scores]]  # how its logits are read
    labels: ClassVar[str] = "labels"  # what its loss and its accuracy count, in words
    # What `shown` leaves out, by the start of its name.
    unshown: ClassVar[tuple[str, ...]] = ("examples", "skipped", "iou_")
    chief_figure: ClassVar[str] = "f1"  # by which a report ranks the classes
    chief_metric: ClassVar[str] = "val_f1"  # by which `compare` ranks runs

    type: str  # which task it is
    num_classes: ClassCount | None = None  # by default, as many as the training data has
    class_names: ClassNames | None = None  # the classes in order, which also gives their number

    def check(self) -> None:
        if not (names := self.class_names):
            return
        if twice := [name for name, count in Counter(names).items() if count > 1]:
            raise InputError(f"class_names has '{twice[0]}' twice. Give each class its own name.")
        if self.num_classes not in (None, len(names)):
            raise InputError(
                f"class_names has {len(names)} names, but num_classes is {self.num_classes}. "
                "Correct one, or set num_classes to null."
            )
        object.__setattr__(self, "num_classes", len(names))

    @property
    def target(self) -> TargetSpec:
        """It has 0 classes if only the data can tell their number."""
        return TargetSpec(
            kind=self.label_kind,
            num_classes=self.num_classes or 0,
            class_names=self.class_names,
            ignore_label=getattr(self, "ignore_label", None),
        )

    def metrics(self, classes: int, *, first_edition: bool = False) -> dict[str, Metric]:
        table = METRICS | FIRST_EDITION if first_edition else METRICS
        suited = (key for key, one in table.items() if one.suits(self.label_kind, classes))
        return {key: table[key].for_target(self.target) for key in suited}

    def metric_names(self) -> list[str]:
        """Of any edition. Some of them may not suit the classes that the data turns out to have."""
        classes = self.num_classes or 0
        metrics = self.metrics(classes, first_edition=True).values()
        return [f"val_{name}" for one in metrics for name in one.names(classes)]

    def check_monitor(self, monitor: str, classes: int) -> None:
        """Once the data has told the number of classes."""
        metrics = self.metrics(classes).values()
        if not any(monitor.removeprefix("val_") in one.names(classes) for one in metrics):
            raise InputError(
                f"{monitor} is not measured for {classes:,} classes, so it cannot pick the best "
                f"epoch. Set monitor to {self.chief_metric} or val_loss."
            )

    def meanings(self, class_names: Sequence[str]) -> dict[str, str]:
        """What each metric counts, in words."""
        metrics = self.metrics(len(class_names), first_edition=True).values()
        return {
            f"val_{name}": words.replace("{labels}", self.labels)
            for one in metrics
            for name, words in one.meanings(class_names).items()
        }

    def shown(self, metrics: Mapping[str, float], monitor: str = "") -> dict[str, float]:
        """The scores that belong in a summary for people."""
        return {
            name: value
            for name, value in metrics.items()
            if name == monitor or not name.removeprefix("val_").startswith(self.unshown)
        }

    def prediction(self, names: Sequence[str], top_k: int = 5) -> Prediction:
        return PREDICTIONS[self.type](names, top_k)

    def served(self, logits: Tensor, names: Tensor) -> dict[str, Tensor]:
        """What a SavedModel returns beside the logits."""
        raise TypeError(f"{self.type} does not define served().")

    def thresholds(self, sums: Mapping[str, np.ndarray]) -> list[tuple[float, float] | None]:
        """Where each class is decided alone: its best threshold in an evaluation, and that F1."""
        return []

    def show(self, label: np.ndarray, names: Sequence[str]) -> str | np.ndarray:
        """A label for people: words for a caption, or a mask to lay over the picture."""
        raise TypeError(f"{self.type} does not define show().")
