"""Rewrites an experiment's data as evenly sized, shuffled shards."""

import contextlib
import re
from dataclasses import dataclass
from typing import Any, TypedDict

from dbx_lib import console, storage
from dbx_lib.config.schema import Count, Location, Settings
from dbx_lib.config.sizes import PictureSize, Side
from dbx_lib.data.prepare.packing import Format, Packer, pack_split
from dbx_lib.data.scratch import manifest
from dbx_lib.data.scratch.workspace import Workspace
from dbx_lib.data.sources.base import SourceSettings
from dbx_lib.data.split import Split
from dbx_lib.driver import preparation
from dbx_lib.errors import InputError
from dbx_lib.experiment.definition import HOLD_OUT_KEYS, SPLIT_KEYS, Experiment
from dbx_lib.redaction import redact_setting
from dbx_lib.specs import as_size

_NAMED_SKIPS = 20


class PackedData(TypedDict, total=False):
    """The keys of an experiment that read the packed splits."""

    train_data: dict[str, Any]
    validation_data: dict[str, Any]
    test_data: dict[str, Any]
    validation_fraction: None  # present if the held-out part has become `validation_data`
    validation_groups: None
    validation_fold: None
    leave_out: None  # present if its examples were left out of the shards


@dataclass(frozen=True, kw_only=True)
class PackRequest(Settings):
    output: Location
    format: Format
    shards: Count | None
    resize: PictureSize | None
    shorter_side: Side | None
    lossless: bool

    def check(self) -> None:
        if self.resize and self.shorter_side:
            raise InputError("Give resize or shorter_side, not both.")

    def folder(self, key: str) -> str:
        return storage.join(self.output, key.removesuffix("_data"))


def pack_experiment(loaded: Experiment, request: PackRequest) -> PackedData:
    if loaded.tiles and (request.resize or request.shorter_side):
        raise InputError("With tiles, pictures keep their scale. Drop resize and shorter_side.")
    settings = {key: source for key in SPLIT_KEYS if (source := getattr(loaded, key))}
    if loaded.validation_fraction:
        settings["validation_data"] = loaded.train_data
    folders = {key: request.folder(key) for key in settings}
    preparation.check_apart(loaded, request.output)
    for folder in folders.values():
        _check_free(folder)
    with preparation.temporary_workspace(storage.join(request.output, "_work")) as workspace:
        splits = _open(loaded, workspace)
        try:
            names = {
                key: _write(split, key, request, loaded.seed, workspace)
                for key, split in splits.items()
            }
            for key, split in splits.items():
                scaling = split.decoder.scaling
                pairs = {"pairs": scaling.pixel_range, "bands": scaling.bands or (1, 2, 3)}
                kept = {"pixel_range": pairs} if scaling.range_types else {}
                manifest.finish(
                    folders[key], names[key], class_names=split.source.class_names, **kept
                )
        except BaseException as error:
            with contextlib.suppress(OSError):
                for folder in folders.values():
                    storage.remove(folder)
            if isinstance(error, OSError):
                raise InputError(f"Cannot pack into {request.output}: {error}") from None
            raise
    entries: Any = {key: _entry(settings[key], request.format, folders[key]) for key in splits}
    applied = (*HOLD_OUT_KEYS, "leave_out")
    return entries | {key: None for key in applied if getattr(loaded, key) is not None}


def _check_free(folder: str) -> None:
    try:
        names = storage.list_names(folder)
    except PermissionError as error:
        raise InputError(
            f"Cannot list {folder}: {error}. Grant access, or pack elsewhere."
        ) from None
    others = [name for name in names if not re.fullmatch(r"part-\d+\.(parquet|tfrecord)", name)]
    is_ours = others == [manifest.UNFINISHED]
    if (names and not is_ours) or (storage.exists(folder) and not storage.is_folder(folder)):
        raise InputError(f"{folder} is in use, and packing overwrites nothing. Give a new output.")


def _open(experiment: Experiment, workspace: Workspace) -> dict[str, Split]:
    splits = {"train_data": preparation.open_split(experiment, "train_data", workspace)}
    classes = preparation.Classes.of(splits["train_data"])
    # Now, since the shuffle would change who is held out.
    splits["train_data"], held, _ = preparation.divide(experiment, splits["train_data"])
    if held is not None:
        splits["validation_data"] = held
    for key in (key for key in SPLIT_KEYS[1:] if getattr(experiment, key)):
        splits[key] = preparation.open_split(experiment, key, workspace, classes)
    return splits


def _write(
    split: Split, key: str, request: PackRequest, seed: int, workspace: Workspace
) -> list[str]:
    folder, size = request.folder(key), request.resize
    packer = Packer(
        split=split,
        format=request.format,
        size=None if size is None else as_size(size),
        shorter_side=request.shorter_side,
        lossless=request.lossless,
    )
    count = min(request.shards, len(split)) if request.shards else packer.count_shards()
    names = [f"part-{number:05d}.{request.format}" for number in range(count)]
    storage.remove(folder)  # what a killed command left
    manifest.begin(folder)
    paths = [storage.join(folder, name) for name in names]
    skipped = pack_split(packer, paths, seed=seed, parallelizer=workspace.parallelizer, title=key)
    for problem in skipped[:_NAMED_SKIPS]:
        console.warn(f"Skipped: {problem}")
    left = f", and skipped {len(skipped):,}" if skipped else ""
    console.say(f"{key}: packed {len(split) - len(skipped):,} examples in {count} shard(s){left}.")
    return names


def _entry(settings: SourceSettings, format: Format, folder: str) -> dict[str, Any]:
    """Labels are packed as they were stored, so what turns them into classes carries over."""
    labels = {"label_offset": settings.label_offset, "label_map": settings.label_map}
    return {"type": format, "path": redact_setting(folder)} | {k: v for k, v in labels.items() if v}
