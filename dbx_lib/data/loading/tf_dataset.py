"""A loader as a `tf.data.Dataset`. No batch is empty, since some kernels fail on those."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from dbx_lib.data.augment import RandomCrop, find_crop
from dbx_lib.data.augment.mixing import Mixed
from dbx_lib.data.labels.coding import IGNORED
from dbx_lib.data.loading.loader import Arrays, Batch, Loader
from dbx_lib.data.order import share


def training_dataset(loader: Loader, first_epoch: int) -> Any:
    steps, upcoming = loader.order.steps_per_epoch, first_epoch

    def one_epoch() -> Iterator[Arrays]:
        nonlocal upcoming
        epoch = upcoming
        with contextlib.closing(loader.training_batches(epoch)) as batches:
            whole: Iterator[Arrays] = (_softened(batch, loader) for batch in batches)
            if loader.split.skip_unreadable:
                whole = _without_blanks(whole)
            for step, batch in enumerate(whole):
                # Not at the first, or a rank that looked at one batch would be an epoch ahead.
                if step == min(1, steps - 1):
                    upcoming = epoch + 1
                yield batch

    return _as_dataset(one_epoch, loader, steps, is_exact=True, is_soft=bool(loader.mixings))


def _softened(batch: Batch, loader: Loader) -> Arrays:
    """Mixed labels as a probability for each class; all zero where the label is ignored."""
    if not isinstance(batch, Mixed):
        return batch
    classes = np.arange(loader.split.coding.num_classes)
    own, other = (labels[..., None] == classes for labels in (batch.labels, batch.other_labels))
    share = batch.share.reshape(-1, *[1] * batch.labels.ndim)
    return batch.pixels, share * own + (1 - share) * other


def _without_blanks(batches: Iterator[Arrays]) -> Iterator[Arrays]:
    """A batch that loses every example repeats one of its neighbour's, to keep the rank in step."""
    spare, owed = None, 0
    for images, labels in batches:
        pairs = zip(images, labels, strict=True)
        kept = [
            image.any() or (label > (0 if label.dtype.kind == "f" else IGNORED)).any()
            for image, label in pairs
        ]
        if any(kept):
            spare = images[kept][:1], labels[kept][:1]
            yield images[kept], labels[kept]
        else:
            owed += 1
        if spare is not None:
            yield from [spare] * owed
            owed = 0


def evaluation_dataset(loader: Loader) -> Any:
    """Each rank cuts its share into as many batches as the others, if it has that many examples."""
    is_tiled = (
        isinstance(find_crop(loader.augmentations), RandomCrop) and loader.split.source.has_masks
    )
    global_batch_size = loader.world_size if is_tiled else loader.global_batch_size
    own = len(loader.evaluation_positions)
    steps = min(own, -(-len(loader.split) // global_batch_size))

    def batches() -> Iterator[Arrays]:
        with contextlib.closing(loader.evaluation_examples()) as examples:
            for step in range(steps):
                part = itertools.islice(examples, len(share(own, rank=step, world_size=steps)))
                if views := [view for views in part for view in views]:
                    yield np.stack([v[0] for v in views]), np.stack([v[1] for v in views])

    return _as_dataset(batches, loader, steps, is_exact=not loader.split.skip_unreadable)


def _as_dataset(
    batches: Callable[[], Iterator[Arrays]],
    loader: Loader,
    steps: int,
    *,
    is_exact: bool,
    is_soft: bool = False,
) -> Any:
    import tensorflow as tf

    size, ignore_label = loader.image_size, loader.split.coding.ignore_label

    def converted() -> Iterator[Arrays]:
        for images, labels in batches():
            if ignore_label is not None and not is_soft:
                labels = np.where(labels == IGNORED, np.int32(ignore_label), labels)
            yield images.astype(np.float32), labels

    shape = (None, *size) if loader.split.source.has_masks else (None,)
    soft = tf.TensorSpec((*shape, loader.split.coding.num_classes), tf.float32)
    labels = soft if is_soft else tf.TensorSpec(shape, tf.int32)
    signature = tf.TensorSpec((None, *size, 3), tf.float32), labels
    dataset = tf.data.Dataset.from_generator(converted, output_signature=signature)
    if is_exact:
        dataset = dataset.apply(tf.data.experimental.assert_cardinality(steps))
    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False  # the loader reads ahead itself
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    dataset = dataset.with_options(options)
    dataset.steps_per_epoch = steps
    return dataset
