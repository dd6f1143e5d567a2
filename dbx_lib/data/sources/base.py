"""The Source seam: a length and a look-up. A source neither shuffles nor shards."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np

from dbx_lib.config.schema import MAX_PICTURE_PIXELS, MAY_BE_ONE, Must, Settings
from dbx_lib.data.record import Cell, Record
from dbx_lib.data.scratch.workspace import Workspace
from dbx_lib.data.stated import Where
from dbx_lib.errors import InputError
from dbx_lib.portable.scaling import Ranges
from dbx_lib.targets import TARGETS, Target, Unlabelled
from dbx_lib.targets.classes import OneClass
from dbx_lib.targets.index import Labels

_Channel = Annotated[int, Must("between 0 and 255", lambda value: 0 <= value <= 255)]
_Side = Annotated[
    int | str,
    Must("1 or more", lambda side: isinstance(side, str) or side >= 1),
    Must(
        f"at most {MAX_PICTURE_PIXELS:,}", lambda n: isinstance(n, str) or n <= MAX_PICTURE_PIXELS
    ),
]
# Each side is a number, or the name of the feature or column that holds it.
ShapeSetting = Annotated[
    tuple[_Side, ...],
    Must("[height, width] or [height, width, channels]", lambda shape: len(shape) in (2, 3)),
]
RangeSetting = Literal["auto"] | tuple[float | tuple[float, float], ...]


@dataclass(frozen=True, kw_only=True, eq=False)
class Source:
    """An index of examples. It is built once on the driver, pickled, and read by many threads."""

    block_sizes: np.ndarray  # runs of consecutive positions that are cheap to read together
    example_bytes: int  # the mean stored size
    listing_digest: str  # of relative names and sizes: the same wherever the data is moved
    labels: Labels | None  # None where they are masks, which are read with the pictures
    mask_names: tuple[str, ...] | None = None  # what the masks' values mean, if the format says
    groups: np.ndarray | None = None  # each example's, if validation keeps groups together
    group_names: tuple[str, ...] = ()  # by number
    columns: tuple[str, ...] = ()  # those for `texts` that may state splits or groups
    places: tuple[str, ...] = ()  # paths that a worker must see
    is_staged: bool = False  # whether reading a part unpacks a large whole onto local disk
    left_out: tuple[str, ...] = ()  # a message for each file that could not be indexed
    notes: tuple[str, ...] = ()  # what the user should know, though nothing is wrong
    snapshot: str | None = None  # its name in the workspace, or that of a Delta version's pin
    delta: dict[str, Any] | None = None  # the `location` and `version` of a table read in place
    packed_range: dict[str, Any] | None = None  # the `pairs` and their `bands`, of packed data

    def __len__(self) -> int:
        return int(self.block_sizes.sum())

    @property
    def total_bytes(self) -> int:
        return len(self) * self.example_bytes

    @property
    def class_names(self) -> tuple[str, ...] | None:
        """What the stored labels mean, where the format says."""
        return self.labels.names if self.labels else self.mask_names

    def read(self, positions: Sequence[int]) -> list[Record]:
        """Fetch the examples at ascending `positions`, which all lie in one block."""
        raise TypeError(f"{type(self).__name__} does not define read().")

    def cells(self, positions: Sequence[int]) -> Iterable[Cell]:
        """As `read`, but only the pictures. A source may know a quicker way to those."""
        return (record.image for record in self.read(positions))

    def texts(self, column: str | None) -> Iterable[str]:
        """Each example's value in `column`, or without one its name. A null is empty."""
        raise InputError(
            "This source has neither names nor columns for validation_groups or `where`. Split the "
            "data yourself, and give validation_data."
        )

    def release(self) -> None:
        """Let go of whatever reading has left on local disk."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Subset(Source):
    """Some positions of another source, in ascending order, with its blocks kept apart."""

    whole: Source
    positions: np.ndarray

    @classmethod
    def of(cls, whole: Source, positions: np.ndarray, **changes: Any) -> Self:
        ends = np.searchsorted(positions, np.cumsum(whole.block_sizes))
        values = {part.name: getattr(whole, part.name) for part in fields(Source)} | changes
        values["block_sizes"] = np.diff(ends, prepend=0)
        values["labels"] = whole.labels and whole.labels.take(positions)
        values["groups"] = None
        return cls(whole=whole, positions=positions, **values)

    def read(self, positions: Sequence[int]) -> list[Record]:
        return self.whole.read(self.positions[list(positions)].tolist())

    def cells(self, positions: Sequence[int]) -> Iterable[Cell]:
        return self.whole.cells(self.positions[list(positions)].tolist())

    def texts(self, column: str | None) -> Iterable[str]:
        return map(list(self.whole.texts(column)).__getitem__, self.positions)

    def release(self) -> None:
        self.whole.release()


@dataclass(frozen=True, kw_only=True)
class Request:
    """What a source is opened for."""

    workspace: Workspace
    label_kind: str | None = None  # None leaves it to the data
    class_names: tuple[str, ...] | None = None  # the task's, or else the training data's
    is_numbered: bool = False  # whether the training data's classes have no names
    group_column: str | None = None  # to keep in a snapshot
    snapshot: str | None = None  # the one that the run has been using
    where: Where = field(default_factory=Where)
    is_literal: bool = False  # for the runs that `Scaling.is_literal` describes

    @property
    def wants_labels(self) -> bool:
        return self.label_kind != Unlabelled.kind

    @property
    def target(self) -> type[Target]:
        """Labels that are left to the data and that an index holds are classes."""
        return TARGETS[self.label_kind or OneClass.kind]

    def check_columns(self, given: str | Sequence[str]) -> Sequence[str]:
        """The titles of a `label_column`."""
        titles = [given] if isinstance(given, str) else given
        if not titles or len(set(titles)) < len(titles):
            raise InputError("'label_column' must list each column once. Correct it.")
        if len(titles) > 1 and self.label_kind and not self.target.takes_columns:
            raise several_labels()
        return titles


def several_labels() -> InputError:
    return InputError(
        "A label_separator or a list of columns gives a picture several labels. Use "
        "task: multilabel, or name the one column that has the label."
    )


@dataclass(frozen=True, kw_only=True)
class SourceSettings(Settings):
    label_kinds: ClassVar[tuple[str, ...]] = ()  # where the format cannot hold every kind
    object_keys: ClassVar[tuple[str, ...]] = ()  # those that take Python objects

    label_offset: int = 0  # is added to the stored values that `label_map` does not list
    label_map: dict[int | str, int] = field(default_factory=dict)  # stored value or name to class
    # Use only the examples with these values, such as {split: train}. For files, `folder` is one.
    where: dict[str, Annotated[tuple[object, ...], MAY_BE_ONE]] = field(default_factory=dict)
    skip_unreadable: bool = False  # pass over examples that cannot be read, and do not stop
    # The stored values of black and white: [low, high], such a pair for each band, or auto.
    pixel_range: RangeSetting | None = None

    def check(self) -> None:
        if not all(isinstance(v, str | int | float) for own in self.where.values() for v in own):
            raise InputError("'where' takes texts and numbers. Put any other value in quotes.")
        if not isinstance(given := self.pixel_range, tuple):
            return
        pairs = self.ranges
        if not given or not all(np.shape(np.array(pair, object)) == (2,) for pair in pairs):
            raise InputError("'pixel_range' is [black, white], such a pair for each band, or auto.")
        if any(
            isinstance(low, tuple) or isinstance(high, tuple) or low >= high for low, high in pairs
        ):
            raise InputError("'pixel_range' is [black, white]. Put the lower value first.")

    @property
    def ranges(self) -> Ranges:
        """`pixel_range` as pairs, where it gives numbers."""
        given: Any = self.pixel_range if isinstance(self.pixel_range, tuple) else ()
        return given if all(isinstance(part, tuple) for part in given) else (given,)

    def open(self, request: Request) -> Source:
        """Index the data."""
        raise TypeError(f"{type(self).__name__} does not define open().")

    def objects(self) -> dict[str, object]:
        held = {key: getattr(self, key) for key in self.object_keys}
        return {key: v for key, v in held.items() if v is not None and not isinstance(v, str)}

    def without_objects(self) -> Self:
        """With text in their place, so that it can be stored and sent. A snapshot has the data."""
        texts: dict[str, Any] = {k: f"<{type(v).__name__}>" for k, v in self.objects().items()}
        return replace(self, **texts) if texts else self


def object_is_gone(key: str) -> InputError:
    return InputError(
        f"'{key}' takes a Python object, and there is no snapshot of one. Pass it in Python, or "
        "name data that is stored."
    )


@dataclass(frozen=True, kw_only=True)
class MaskSettings(SourceSettings):
    colors: tuple[tuple[_Channel, _Channel, _Channel], ...] | None = None  # in class order
    snap: bool = False  # read each pixel as the nearest of `colors`, or of the keys of `label_map`

    def check(self) -> None:
        super().check()
        if self.snap and not self.colors and sum(isinstance(k, int) for k in self.label_map) < 2:
            raise InputError(
                "'snap' needs the values to snap to. List them all in label_map, such as "
                "{0: 0, 255: 1}, or list the 'colors'."
            )
        if self.colors and len(set(self.colors)) < len(self.colors):
            raise InputError("'colors' lists a colour twice. Give each class its own.")


@dataclass(frozen=True, kw_only=True)
class ContainerSettings(MaskSettings):
    """Of the formats that may hold pictures as arrays."""

    shape: ShapeSetting | None = None  # of pixels that are stored raw or as a flat list
