"""TensorFlow Datasets. The driver prepares one; ranks read its TFRecord files without TFDS."""

import contextlib
import hashlib
import os
import posixpath
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from dbx_lib import console, extras, storage
from dbx_lib.config.schema import Location
from dbx_lib.data.sources import fields
from dbx_lib.data.sources.base import ContainerSettings, Request, Source, Subset
from dbx_lib.data.sources.sharded import Shards
from dbx_lib.errors import InputError, RunError

# Finds a TFDS data set on any store, and prepares it if it is not there. TFDS renames folders and
# knows few stores, so away from a local disk it works on a local copy of the metadata, and what it
# prepares is copied over, with the file that marks it as whole going last.

_INFO = "dataset_info.json"


@contextlib.contextmanager
def open_prepared(name: str, data_dir: str, is_driver: bool) -> Iterator[tuple[Any, str]]:
    """The data set's `DatasetInfo`, and the folder that has its files."""
    with contextlib.ExitStack() as stack:
        is_direct = storage.is_own_disk(data_dir)
        if is_direct:
            local = storage.local_path(data_dir) or data_dir
        else:
            local = stack.enter_context(tempfile.TemporaryDirectory())
            _copy_metadata(data_dir, re.split("[/:]", name)[0], local)
        builder = _find_builder(name, local, data_dir)
        folder = storage.join(data_dir, os.path.relpath(builder.data_dir, local))
        if not os.path.exists(os.path.join(builder.data_dir, _INFO)):
            console.say(f"Preparing {name} in {data_dir}.")
            _prepare(builder, name, data_dir, is_driver)
            if not is_direct:
                _upload(os.fspath(builder.data_dir), folder)
        yield builder.info, folder


def _find_builder(name: str, local: str, data_dir: str) -> Any:
    try:
        import tensorflow_datasets as tfds
    except ImportError as error:
        raise InputError(f"{extras.describe_missing('tensorflow_datasets')} ({error})") from None
    try:
        return tfds.builder(name, data_dir=local)
    except (ValueError, AssertionError, TypeError) as error:
        if isinstance(error, tfds.core.DatasetNotFoundError):
            guess = re.search(r"Did you mean: \S+ -> (\S+)", str(error))
            reason = "Check the name, or import the module of its builder first."
            reason += f" Did you mean '{guess[1]}'?" if guess else ""
        else:
            reason = str(error).strip()[:500]
        raise InputError(f"TFDS has no data set {name}, and {data_dir} none. {reason}") from None


def _prepare(builder: Any, name: str, data_dir: str, is_driver: bool) -> None:
    import tensorflow as tf
    import tensorflow_datasets as tfds

    if is_driver:  # builders run TensorFlow operations, which would take every GPU's memory
        with contextlib.suppress(RuntimeError):
            tf.config.set_visible_devices([], "GPU")
    mounted = storage.local_path(storage.join(data_dir, "downloads", "manual"))
    try:
        builder.download_and_prepare(
            download_config=tfds.download.DownloadConfig(manual_dir=mounted, try_download_gcs=False)
        )
    except Exception as error:
        reason = f"{type(error).__name__}: {str(error).strip()[:1000]}"
        kind = InputError if isinstance(error, AssertionError | FileNotFoundError) else RunError
        raise kind(
            f"TFDS could not prepare {name} ({reason}). Mend that, or prepare it elsewhere and "
            f"copy it to {data_dir}."
        ) from error


def _copy_metadata(data_dir: str, name: str, local: str) -> None:
    folder = storage.join(data_dir, name)
    names = [file.name for file in storage.walk_files(folder)] if storage.exists(folder) else []
    whole = {os.path.dirname(path) for path in names if os.path.basename(path) == _INFO}
    for path in names:
        inner = os.path.dirname(path)
        if path.endswith((".json", ".txt")) and (inner in whole or inner == ".config"):
            content = storage.read_bytes(storage.join(folder, path))
            storage.write_bytes(os.path.join(local, name, path), content)


def _upload(local: str, folder: str) -> None:
    for name in sorted((file.name for file in storage.walk_files(local)), key=_INFO.__eq__):
        storage.remove(path := storage.join(folder, name))
        with open(os.path.join(local, name), "rb") as file:
            storage.write_file(path, file)


_MASK_KEYS = ("segmentation_mask", "segmentation_label", "mask")


@dataclass(frozen=True, kw_only=True)
class Tfds(ContainerSettings):
    type: Literal["tfds"] = "tfds"  # a data set of TensorFlow Datasets
    name: str  # the data set's name
    split: str = "train"  # a split, or a slice such as `train[:10%]`
    data_dir: Location | None = None  # where it is prepared; by default, where TFDS keeps it
    image_key: str = "image"  # the feature that holds the picture
    label_key: str | None = None  # by default `label`, or for segmentation the mask

    def open(self, request: Request) -> Source:
        from dbx_lib.data.sources.tfrecord import Scan, open_records

        usual = os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"
        data_dir = self.data_dir or storage.absolute(usual)
        with open_prepared(self.name, data_dir, request.workspace.is_driver) as (info, folder):
            label_key, shape, class_names = self._choose_features(info.features, request)
            parts = self._parts(info)
        names = sorted({posixpath.basename(os.fspath(part.filename)) for part in parts})
        present = {file.name: file for file in storage.walk_files(folder)}
        if missing := [name for name in names if name not in present]:
            raise InputError(f"{folder} lacks {missing[0]}. Remove the folder to prepare it again.")
        shards = Shards(folder=folder, files=[present[name] for name in names])
        scan = Scan(self.image_key, label_key, shape, request.label_kind)
        whole, counts = open_records(shards, scan, request, class_names)
        starts, runs = np.cumsum([0, *counts]), [np.zeros(0, np.int64)]
        for part in parts:
            shard = names.index(posixpath.basename(os.fspath(part.filename)))
            if counts[shard] != part.examples_in_shard and not whole.left_out:
                raise InputError(
                    f"{shards.path(shard)} has {counts[shard]} examples, not "
                    f"{part.examples_in_shard}. Remove {folder} to prepare it again."
                )
            runs.append(starts[shard] + np.arange(counts[shard])[part.skip :][: part.take])
        positions = np.unique(np.concatenate(runs))
        digest = hashlib.sha256(whole.listing_digest.encode() + positions.astype("<i8").tobytes())
        return Subset.of(whole, positions, listing_digest=digest.hexdigest())

    def _parts(self, info: Any) -> list[Any]:
        kind = getattr(info.file_format, "value", "tfrecord")
        if kind != "tfrecord":
            raise InputError(
                f"{self.name} was prepared as {kind}. Prepare it as tfrecord, in another data_dir."
            )
        try:
            return list(info.splits[self.split].file_instructions)
        except (KeyError, ValueError, AssertionError) as error:
            raise InputError(
                f"{self.name} has no split '{self.split}' ({str(error).splitlines()[0]}). Use one "
                f"of {', '.join(map(str, info.splits))}, or a slice such as train[:10%]."
            ) from None

    def _choose_features(self, tree: Any, request: Request) -> tuple[str, Any, list[str] | None]:
        """The label's key, the shape of raw pictures, and the classes' names."""
        features = _flatten(tree)
        usual = (key for key in _MASK_KEYS if request.target.per_pixel and key in features)
        label_key = next(usual, "label") if self.label_key is None else self.label_key
        label_key = label_key if request.wants_labels else ""
        fields.require(self.image_key, "image_key", features, self.name)
        fields.require(label_key, "label_key", features, self.name)
        image, shape = features[self.image_key], self.shape
        if type(image).__name__ == "Image" and np.dtype(image.np_dtype).kind == "f":
            raise InputError(
                f"'{self.image_key}' of {self.name} holds floats packed into a PNG, such as a "
                "depth map. Set 'image_key' to a picture."
            )
        if shape is None and type(image).__name__ == "Tensor" and None not in image.shape:
            shape = tuple(image.shape) or None
        names = list(getattr(features.get(label_key), "names", ()))
        is_numbered = names == [str(number) for number in range(len(names))]
        return label_key, shape, None if is_numbered else names


def _flatten(tree: Any, prefix: str = "") -> dict[str, Any]:
    """By the keys that the records have."""
    flat: dict[str, Any] = {}
    for name, feature in tree.items():
        is_group = type(feature).__name__ == "FeaturesDict"
        flat |= _flatten(feature, f"{prefix}{name}/") if is_group else {prefix + name: feature}
    return flat
