"""Any source as this rank's `tf.data.Dataset`, for people who keep their own training loop."""

import atexit
import os
import tempfile
from dataclasses import dataclass
from typing import Any

from dbx_lib import storage
from dbx_lib.config.schema import BatchSize, Location, PictureSize, Settings, Whole
from dbx_lib.data.augment import Augmentation, with_functions_loaded
from dbx_lib.data.loading.cache import open_cache
from dbx_lib.data.loading.loader import Loader
from dbx_lib.data.loading.settings import LoaderSettings
from dbx_lib.data.loading.skips import SkipLog
from dbx_lib.data.loading.tf_dataset import evaluation_dataset, training_dataset
from dbx_lib.data.prepare.pixels import Bands
from dbx_lib.data.scratch.workspace import Workspace
from dbx_lib.data.sources import AnySource
from dbx_lib.data.sources.tiles import Tiling
from dbx_lib.data.split import Split
from dbx_lib.driver import launching, preparation
from dbx_lib.errors import InputError
from dbx_lib.experiment.definition import Seed, check_pictures_fit, check_source_fits
from dbx_lib.launch.membership import current_worker
from dbx_lib.specs import Size, as_size
from dbx_lib.tasks import AnyTask


@dataclass(frozen=True, kw_only=True)
class DatasetRequest(Settings):
    source: AnySource
    image_size: PictureSize
    global_batch_size: BatchSize
    training: bool
    augment: tuple[Augmentation, ...]
    loader: LoaderSettings | None
    seed: Seed
    initial_epoch: Whole
    task: AnyTask | None
    work_dir: Location | None
    bands: Bands | None
    tiles: Tiling | None

    @property
    def height_width(self) -> Size:
        return as_size(self.image_size)

    def check(self) -> None:
        check_pictures_fit(self.bands, self.tiles, self.task)
        if self.task:
            check_source_fits(self.source, "source", self.task)


def open_dataset(request: DatasetRequest, classes_from: Any) -> Any:
    classes = getattr(classes_from, "_classes", None)
    if classes is None and classes_from is not None:
        raise InputError("classes_from takes a data set as `load` returned it.")
    worker = current_worker()
    if worker.size > request.global_batch_size:
        raise InputError(
            f"{worker.size} workers cannot share a global_batch_size of "
            f"{request.global_batch_size}. Use fewer workers, or a larger batch."
        )
    if request.source.type == "arrays" and request.source.objects():
        split = _open(request, classes)  # each rank holds them already
    else:
        split = launching.on_rank_zero(worker, lambda: _open(request, classes))
    skips, settings = SkipLog(), request.loader or LoaderSettings()
    batches = Loader(
        split=split,
        image_size=request.height_width,
        global_batch_size=request.global_batch_size,
        augmentations=with_functions_loaded(request.augment),
        settings=settings,
        cache=open_cache(settings, split, worker.rank, worker.gather) if request.training else None,
        seed=request.seed,
        rank=worker.rank,
        world_size=worker.size,
        neighbours=worker.local_size,
        on_skip=skips,
    )
    if batches.mixings and split.target.per_pixel and request.task is None:
        raise InputError("Mixing masks gives a probability for each class. Pass `task` too.")
    if request.training:
        dataset = training_dataset(batches, request.initial_epoch)
    else:
        dataset = evaluation_dataset(batches)
    dataset.num_examples, dataset._classes = len(split), preparation.Classes.of(split)
    dataset.class_names = None if split.target.per_pixel else split.class_names()
    dataset.skipped = skips.problems
    return dataset


def _open(request: DatasetRequest, classes: preparation.Classes | None) -> Split:
    folder = request.work_dir or storage.join(tempfile.gettempdir(), f"dbx-lib-{os.getpid()}")
    with preparation.spark_on_demand() as parallelizer:
        workspace = Workspace(folder, parallelizer, is_driver=False)
        atexit.register(workspace.discard_new_snapshots)
        pictures = preparation.PictureKeys(
            image_size=request.height_width, bands=request.bands, tiles=request.tiles
        )
        split = preparation.open_settings(
            request.source,
            "source",
            request.task,
            workspace,
            classes,
            training=request.training,
            pictures=pictures,
        )
    if request.training and len(split) < request.global_batch_size:
        raise InputError(
            f"The source has {len(split)} examples, fewer than the global_batch_size of "
            f"{request.global_batch_size}. Lower global_batch_size, or add examples."
        )
    return split
