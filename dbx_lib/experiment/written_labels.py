"""A run's classes as the user wrote them, before `label_map`, `label_offset` or `colors`."""

from dataclasses import dataclass, replace
from typing import Any

from dbx_lib.runs.records import RunDescription
from dbx_lib.targets import Target
from dbx_lib.tasks.base import Task


@dataclass(frozen=True)
class WrittenLabels:
    description: RunDescription

    @property
    def _source(self) -> dict[str, Any]:
        return self.description.experiment["train_data"]

    @property
    def values(self) -> list[list[int]]:
        """By class. An older run did not note which occurred, so its mapping has to tell."""
        if self.description.stored_labels:
            return self.description.stored_labels
        mapped = {int(k): v for k, v in self._source["label_map"].items() if _is_number(k)}
        return [
            sorted(key for key, own in mapped.items() if own == label)
            or [label - self._source["label_offset"]]
            for label in range(len(self.description.class_names))
        ]

    @property
    def names(self) -> list[str]:
        """A class without a name is called by its stored numbers."""
        about = self.description
        is_named = about.stored_names or about.experiment["task"].get("class_names")
        if is_named or not all(map(str.isdecimal, about.class_names)):
            return list(about.class_names)
        return ["+".join(map(str, values)) for values in self.values]

    @property
    def mask_values(self) -> list[Any] | None:
        """Each class's first stored value or colour; None where those are the classes."""
        firsts = [values[0] for values in self.values]
        if colors := self._source.get("colors"):
            return [list(colors[n]) if 0 <= n < len(colors) else [0, 0, 0] for n in firsts]
        return None if firsts == [*range(len(firsts))] or self.description.stored_names else firsts


def shown_names(description: RunDescription, task: Task) -> list[str]:
    """For reports and predictions. A mask's classes keep the numbers that its metrics have."""
    return (
        list(description.class_names) if task.target.per_pixel else WrittenLabels(description).names
    )


def stored_target(description: RunDescription, task: Task) -> Target:
    """As the run's training data left it."""
    target = replace(task.target, num_classes=len(description.class_names))
    return target.knowing(description.label_facts)


def _is_number(key: int | str) -> bool:
    return str(key).removeprefix("-").isdecimal()
