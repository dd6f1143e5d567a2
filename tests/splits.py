"""Opens a source the way that the driver does, and looks at what it gives."""

import itertools
import os
from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from dbx_lib.config.schema import convert
from dbx_lib.data.augment import framing_after
from dbx_lib.data.decode.decoder import Decoder
from dbx_lib.data.loading.fetching import fetch_in_order
from dbx_lib.data.loading.framing import evaluation_views
from dbx_lib.data.loading.helpers import borrowed_stream
from dbx_lib.data.loading.settings import LoaderSettings
from dbx_lib.data.record import Identity, Record
from dbx_lib.data.scratch.workspace import Workspace
from dbx_lib.data.sources import AnySource
from dbx_lib.data.sources.tiles import Tiling
from dbx_lib.driver.preparation import Classes, PictureKeys, open_settings, spark_on_demand
from dbx_lib.driver.splitting import Scored, find_sides
from dbx_lib.driver.training_data import divide
from dbx_lib.portable.scaling import Scaling
from dbx_lib.runs.records import EDITION
from dbx_lib.targets.base import UNLABELLED
from dbx_lib.tasks import Classification, Segmentation
from dbx_lib.tools.init.layouts import read_layout
from dbx_lib.tools.init.readings import Findings


def open_split(keys, num_classes=2, *, masks=None, training=True, class_names=None, **options):
    """`options` are `task`, `ignore_label`, a stored run's `scaling`, and the folder `work`."""
    settings = convert(keys, AnySource, "train_data")
    task = options.get("task") or Classification(num_classes=num_classes)
    if masks or ("mask" in settings.label_kinds and not task.target.per_box):
        task = Segmentation(num_classes=num_classes, ignore_label=options.get("ignore_label", 255))
    classes = class_names and Classes(stored_names=class_names, count=num_classes)
    if scaling := options.get("scaling"):
        classes = Classes(stored_names=None, count=0, scaling=scaling, are_numbered=False)
    with spark_on_demand() as parallelizer:
        workspace = Workspace(str(options.get("work", f"{os.getcwd()}/work")), parallelizer)
        return open_settings(settings, "train_data", task, workspace, classes, training=training)


def open_tiled(keys, side, num_classes=2):
    settings, task = convert(keys, AnySource, "train_data"), Segmentation(num_classes=num_classes)
    pictures = PictureKeys(image_size=(side, side), tiles=Tiling())
    return open_settings(
        settings, "data", task, Workspace("work"), training=True, pictures=pictures
    )


def divided(split, fraction):
    keys = {"edition": EDITION, "validation_fold": None, "leave_out": None}
    experiment = SimpleNamespace(validation_fraction=fraction, **keys)
    sides = find_sides(experiment, split, Workspace("work"), Scored())
    return divide({"train_data": split}, sides)


def examples(split):
    return list(fetch_in_order(split.source, range(len(split)), lambda _, r: split.decoder(r)))


def numbers(split):
    return [int(example.pixels()[0, 0, 0]) for example in examples(split)]


def labels(split):
    return [example.label for example in examples(split)]


def ranks(loader, world_size):
    return [replace(loader, rank=rank, world_size=world_size) for rank in range(world_size)]


def global_batches(loader, world_size, epoch=0, first_step=0):
    """The parts of a batch, each shaped (steps, global batch size, ...)."""
    shares = [list(rank.training_batches(epoch, first_step)) for rank in ranks(loader, world_size)]
    return [
        np.concatenate([np.stack([batch[part] for batch in share]) for share in shares], axis=1)
        for part in range(len(shares[0][0].parts))
    ]


def take(stream, count):
    """Copies, since a stream may only lend its batches."""
    return [batch.map(np.copy) for batch in itertools.islice(stream, count)]


def epoch_by_epoch(loader, first, count):
    every = itertools.chain.from_iterable(map(loader.training_batches, itertools.count()))
    return list(itertools.islice(every, first, first + count))


def assert_helpers_agree(loader, capsys):
    helped = replace(loader, settings=LoaderSettings(processes=2))
    np.testing.assert_equal(take(borrowed_stream(helped, 1), 6), epoch_by_epoch(loader, 1, 6))
    assert "helper processes" not in capsys.readouterr().err


def evaluated(loader):
    """The pixels and labels of this rank's share, as pairs."""
    size, framing = loader.image_size, framing_after(loader.augmentations, loader.split.target)
    views = loader.evaluated(lambda example, *_: evaluation_views(example, size, framing))
    return [view[:2] for own in views for view in own]


def pixels_of(content, name="a", **scaling):
    """Of one file, as a run with that scaling gets them."""
    record = Record.unlabelled(content, Identity(name))
    return Decoder(target=UNLABELLED, scaling=Scaling(**scaling))(record).pixels()


def guessed(path):
    """The sources that `init` takes a folder for, by split, before it opens them."""
    return read_layout(str(path), None, Findings())[0]
