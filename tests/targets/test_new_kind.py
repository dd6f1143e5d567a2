"""A kind of label that the loader has never heard of keeps its shape and its fractions."""

from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from dbx_lib.data.augment import RandomFlip
from dbx_lib.data.loading.cache import open_cache
from dbx_lib.data.loading.loader import Loader
from dbx_lib.data.loading.settings import LoaderSettings
from dbx_lib.targets import Target
from tests import splits
from tests.pictures import write_image_folder

BOX = [0.1, 0.2, 0.4, 0.7]  # left, top, right and bottom, as shares of the sides


@dataclass(frozen=True, kw_only=True)
class Boxes(Target):
    """One box for the first class, and two for the second."""

    kind, dtype, blank = "boxes", "float32", np.nan

    def code(self, stored, name):
        return np.array([BOX] * (stored + 1))

    def shape(self, size):
        return 3, 4

    def array(self, label):
        return np.float32([*label, *[[self.blank] * 4] * (3 - len(label))])

    def transposed(self, label, how):
        assert how == Image.Transpose.FLIP_LEFT_RIGHT
        return np.column_stack([1 - label[:, 2], label[:, 1], 1 - label[:, 0], label[:, 3]])


def test_boxes_are_flipped_padded_and_cached_but_never_resized(tmp_path):
    split = splits.open_split(write_image_folder(tmp_path, 6))
    split = replace(split, decoder=replace(split.decoder, target=Boxes()))
    loader = Loader(
        split=split,
        image_size=(10, 7),
        global_batch_size=6,
        augmentations=[RandomFlip(probability=1)],
        cache=open_cache(LoaderSettings(cache="memory"), split),
    )
    for epoch in range(2):
        ((_, labels, *_),) = loader.training_batches(epoch)
        is_box = np.isfinite(labels).all(axis=-1)
        assert sorted(is_box.sum(axis=1)) == [1, 1, 1, 2, 2, 2] and len(loader.cache) == 6
        np.testing.assert_allclose(labels[is_box], [[0.6, 0.2, 0.9, 0.7]] * 9, rtol=1e-6)
