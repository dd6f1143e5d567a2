"""Opens and checks an experiment's data and model on the driver, before anything is launched."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from dbx_lib import console
from dbx_lib.data.augment import describe_colour_steps, with_functions_loaded
from dbx_lib.data.decode.decoder import Decoder
from dbx_lib.data.decode.masks import Palette
from dbx_lib.data.holdout import Grouping
from dbx_lib.data.order import MAX_LANES
from dbx_lib.data.prepare.decoders import inherit_mapping, make_decoder
from dbx_lib.data.prepare.pixels import Bands, PixelRequest, describe_range
from dbx_lib.data.prepare.sampling import check_sample
from dbx_lib.data.scratch import staging
from dbx_lib.data.scratch.workspace import Workspace
from dbx_lib.data.sources.base import Request, Source, SourceSettings
from dbx_lib.data.sources.choosing import open_chosen, refuse_mixed_splits
from dbx_lib.data.sources.sharded import find_gaps
from dbx_lib.data.sources.tiles import Tiling, open_tiles
from dbx_lib.data.spark_jobs import Parallelizer
from dbx_lib.data.split import Split
from dbx_lib.errors import InputError
from dbx_lib.experiment.definition import Experiment, without_data_objects
from dbx_lib.launch import membership, spark
from dbx_lib.models.builders import find_builder
from dbx_lib.models.settings import Custom
from dbx_lib.portable.scaling import Scaling
from dbx_lib.runs.records import RunDescription
from dbx_lib.specs import Size
from dbx_lib.targets import Target
from dbx_lib.targets.box_index import BoxLabels
from dbx_lib.targets.boxes import Boxes
from dbx_lib.targets.classes import ClassTarget, OneClass
from dbx_lib.targets.masks import Mask
from dbx_lib.targets.sets import ClassSet
from dbx_lib.tasks import Segmentation
from dbx_lib.tasks.base import Task

# Masks that come without a task may hold any value that a file can.
_ANY_MASKS = Mask(num_classes=2**16, ignore_label=Segmentation.ignore_label)


@dataclass(frozen=True, kw_only=True)
class Classes:
    """What the training data fixes for the other splits."""

    stored_names: tuple[str, ...] | None
    count: int  # 0 leaves it to the task or the data
    scaling: Scaling | None = None
    are_numbered: bool = True  # without names: false leaves it to the data
    # Its label_map and label_offset. Without them, a split is read by its own keys alone.
    mapping: SourceSettings | None = None
    palette: Palette | None = None  # of its masks

    @classmethod
    def kept(cls, run: RunDescription) -> "Classes":
        """For a stored run's own training data, whose scaling stays, as do numbered classes."""
        scaling, are_numbered = run.picture_scaling, not run.stored_names
        return cls(stored_names=None, count=0, scaling=scaling, are_numbered=are_numbered)

    @classmethod
    def of(cls, train: Split) -> "Classes":
        return cls(
            stored_names=train.source.class_names,
            count=train.target.num_classes,
            scaling=train.decoder.scaling,
            palette=train.decoder.masks.palette,
            mapping=SourceSettings(
                label_map=dict(train.target.label_map.items()),
                label_offset=train.target.label_offset,
            ),
        )


@dataclass(frozen=True, kw_only=True)
class PictureKeys:
    """The keys beside a source that say how its pictures become examples."""

    image_size: Size = (1, 1)
    bands: Bands | None = None
    tiles: Tiling | None = None

    @classmethod
    def of(cls, experiment: Experiment) -> "PictureKeys":
        return cls(
            image_size=experiment.height_width, bands=experiment.bands, tiles=experiment.tiles
        )

    def cut(self, source: Source, decoder: Decoder, *, training: bool) -> Source:
        """Only training tiles overlap, so that evaluation counts each pixel once."""
        if not self.tiles or (decoder.target.spans_tiles and not training):
            return source
        if not decoder.target.is_spatial:
            raise InputError(
                "tiles needs masks or boxes, and this source has classes. Remove tiles."
            )
        return open_tiles(source, decoder, self.image_size, self.tiles.overlap * training)

    def request(
        self, settings: SourceSettings, source: Source, classes: Classes | None
    ) -> PixelRequest:
        return PixelRequest.of(settings, source, self.bands, classes.scaling if classes else None)


@contextlib.contextmanager
def spark_on_demand() -> Iterator[Parallelizer]:
    """A session that has to be started is stopped at the end. A rank starts none."""
    with contextlib.ExitStack() as stack:
        may_start = not membership.in_group()
        yield Parallelizer(functools.partial(spark.find_session, stack if may_start else None))


@contextlib.contextmanager
def temporary_workspace(folder: str) -> Iterator[Workspace]:
    with spark_on_demand() as parallelizer:
        workspace = Workspace(folder, parallelizer)
        try:
            yield workspace
        finally:
            workspace.discard_new_snapshots()


def open_source(
    settings: SourceSettings,
    task: Task | None,
    workspace: Workspace,
    classes: Classes | None = None,
    snapshot: str | None = None,
    grouping: Grouping | None = None,
) -> tuple[Source, Decoder]:
    """Without a task, the labels say which it is."""
    names = classes.stored_names if classes else None
    if task and not (names or settings.label_map or settings.label_offset):
        names = task.target.class_names
    kind = task.target.kind if task else None
    request = Request(
        workspace=workspace,
        label_kind=kind,
        class_names=names,
        is_numbered=bool(classes and classes.are_numbered and not classes.stored_names),
        group_column=grouping.column if grouping else None,
        snapshot=snapshot,
        is_literal=bool(classes and classes.scaling and classes.scaling.is_literal),
    )
    source = open_chosen(settings, request)
    if grouping:
        groups, group_names = grouping.number(source.texts(grouping.column))
        source = replace(source, groups=groups, group_names=group_names)
    target = task.target if task else _target_of(source)
    target = replace(target, num_classes=(classes and classes.count) or target.num_classes)
    if classes and classes.mapping and isinstance(target, ClassTarget):
        settings = _mapped_like_training(source, settings, classes, task, target)
    palette = classes.palette if classes else None
    return source, make_decoder(source, settings, target, palette, is_literal=request.is_literal)


def _mapped_like_training(
    source: Source, own: SourceSettings, train: Classes, task: Task | None, target: Target
) -> SourceSettings:
    """A stored label means the same class in every split, and what cannot be told is refused."""
    assert train.mapping
    names, theirs = source.class_names, train.stored_names
    if bool(names) == bool(theirs):
        return inherit_mapping(source, own, train.mapping, target)
    if own.label_map or (task and task.target.class_names) or not (names or source.labels):
        return own
    if names and all(name.isdecimal() for name in names):  # folders that are named by number
        offset, known = train.mapping.label_offset, train.mapping.label_map
        classes = {n: known.get(int(name), int(name) + offset) for n, name in enumerate(names)}
        return replace(own, label_map=dict(classes.items()))
    if names:
        raise InputError(
            f"The training data numbers its {train.count} classes, but this names them, so nothing "
            "tells which is which. Give it a label_map from each name to its class, or list "
            "task.class_names."
        )
    if own.label_offset or (source.labels and source.labels.distinct() <= {-1}):
        return own
    raise InputError(
        "The training data names its classes, but this has numbers, so nothing tells which is "
        "which. List task.class_names in the order of those numbers, or give it a label_map from "
        "each number to its class."
    )


def _target_of(source: Source) -> Target:
    if source.labels is None:
        return _ANY_MASKS
    if isinstance(source.labels, BoxLabels):
        return Boxes()
    return OneClass() if source.labels.ends is None else ClassSet()


def tell_range(key: str, settings: SourceSettings, split: Split) -> None:
    if (ranges := split.decoder.scaling.pixel_range) and not settings.ranges:
        console.say(f"{key}: taking {describe_range(ranges)} (pixel_range).")


def open_settings(
    settings: SourceSettings,
    key: str,
    task: Task | None,
    workspace: Workspace,
    classes: Classes | None = None,
    snapshot: str | None = None,
    *,
    training: bool,
    grouping: Grouping | None = None,
    pictures: PictureKeys | None = None,
) -> Split:
    pictures = pictures or PictureKeys()
    try:
        source, decoder = open_source(settings, task, workspace, classes, snapshot, grouping)
        if not (decoder.scaling.is_literal or (training and workspace.has_trained)):
            refuse_mixed_splits(source, settings)
        if key == "test_data" or not (training or workspace.has_trained):
            source = replace(source, left_out=find_gaps(source))  # a score must count every row
        source = pictures.cut(source, decoder, training=training)
        split = check_sample(
            source,
            decoder,
            skip_unreadable=settings.skip_unreadable,
            training=training,
            request=pictures.request(settings, source, classes),
        )
    except InputError as error:
        raise InputError(f"{key}: {error}") from None
    except PermissionError as error:
        raise InputError(f"{key}: Cannot read the data: {error}. Grant read access.") from None
    tell_range(key, settings, split)
    for doubt in split.doubts:
        console.warn(f"{key}: {doubt}")
    for note in source.notes:
        console.say(f"{key}: {note}")
    sizes = source.block_sizes
    if (
        not pictures.tiles
        and min(MAX_LANES, len(sizes)) * int(sizes.max()) * source.example_bytes > staging.MAX_BYTES
    ):
        console.warn(
            f"{key}: its blocks are too large to stage side by side, so with few workers each "
            "will be read many times an epoch. Use `dbx-lib pack`."
        )
    if source.left_out:
        console.warn(
            f"{key}: skipped {len(source.left_out)} file(s), or their ends. {source.left_out[0]}"
        )
    return split


def open_split(
    experiment: Experiment,
    key: str,
    workspace: Workspace,
    classes: Classes | None = None,
    snapshot: str | None = None,
) -> Split:
    """`key` is `train_data`, or another split with the training data's `classes`."""
    settings, task, training = getattr(experiment, key), experiment.task, key == "train_data"
    grouping = experiment.validation_groups if training else None
    split = open_settings(
        settings,
        key,
        task,
        workspace,
        classes,
        snapshot,
        training=training,
        grouping=grouping,
        pictures=PictureKeys.of(experiment),
    )
    if training and (note := describe_colour_steps(experiment.augment, split.image.bands)):
        console.say(note)
    return split


def with_code_loaded(experiment: Experiment) -> Experiment:
    """The user's code as functions, which travel to ranks that lack their files."""
    if isinstance(model := experiment.model, Custom):
        model = replace(model, builder=find_builder(model.builder))
    augment, loss = (
        with_functions_loaded(experiment.augment),
        [x.loaded() for x in experiment.losses],
    )
    return replace(experiment, model=model, augment=augment, loss=tuple(loss))


def for_ranks(experiment: Experiment) -> Experiment:
    return without_data_objects(with_code_loaded(experiment))


def check_callbacks(callbacks: object) -> tuple[Any, ...]:
    """By their classes' names, since the driver may not have loaded Keras."""
    callbacks = tuple(callbacks) if isinstance(callbacks, list | tuple) else (callbacks,)
    for callback in callbacks:
        homes = {(cls.__module__.split(".")[0], cls.__name__) for cls in type(callback).__mro__}
        name = type(callback).__name__
        if any(home == "horovod" for home, _ in homes):
            raise InputError(
                f"Remove Horovod's {name}: train broadcasts weights and pools metrics itself, and "
                "warms up by optimizer.schedule."
            )
        if ("keras", "Callback") not in homes:
            raise InputError(f"callbacks takes instances of Keras 3's Callback, not a {name}.")
    return callbacks
