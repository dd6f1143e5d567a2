"""Looks at a user's data, and writes a commented experiment that trains on it."""

import os
import posixpath
import re
from dataclasses import replace

import numpy as np

from dbx_lib import storage
from dbx_lib.config import document
from dbx_lib.config.schema import convert, to_plain
from dbx_lib.data.prepare.pixels import PixelRequest
from dbx_lib.data.prepare.sampling import sample_positions
from dbx_lib.data.prepare.statistics import collect_statistics
from dbx_lib.data.scratch.workspace import Workspace
from dbx_lib.data.sources import AnySource
from dbx_lib.data.sources.base import MaskSettings, Subset
from dbx_lib.data.sources.fields import MissingFieldError
from dbx_lib.data.sources.tiles import open_tiles
from dbx_lib.driver import preparation
from dbx_lib.errors import InputError
from dbx_lib.redaction import redact_setting
from dbx_lib.targets.classes import count_values
from dbx_lib.targets.index import NO_LABEL
from dbx_lib.targets.values import Values, has_fractions
from dbx_lib.tasks import Multilabel, Regression
from dbx_lib.tasks.base import Task
from dbx_lib.tools.init.findings import Keys, LayoutFindings, Sources
from dbx_lib.tools.init.layouts import guess_sources
from dbx_lib.tools.init.listings import saved_listings
from dbx_lib.tools.init.masks import propose_mask_keys
from dbx_lib.tools.init.pictures import TILE_SIDE, propose_pixels, wants_tiles
from dbx_lib.tools.init.sheets import note_groups
from dbx_lib.tools.init.text import Draft, Facts, write_starter

_MAY_HOLD_SETS = ("parquet", "tfrecord", "arrays")
_MAY_HOLD_NUMBERS = (*_MAY_HOLD_SETS, "csv", "table")


def draft_experiment(
    data: str,
    masks: str | os.PathLike[str] | None,
    output: str,
    workspace: Workspace,
    *,
    has_gpu: bool,
) -> Draft:
    """Sheets that the experiment needs are written beside `output`."""
    findings = LayoutFindings()
    if data.lstrip().startswith("{") and not storage.exists(data):
        source = document.expand_variables(document.parse_value(data, data))
        anchored = to_plain(convert(source, AnySource, "data"))
        guesses = [{"train_data": {key: anchored[key] for key in source}}]
        name, advice = source.get("name", "experiment"), ""
        if anchored["type"] == "csv":
            note_groups(anchored, findings)
    else:
        path = storage.absolute(data)
        guesses = guess_sources(path, storage.absolute(masks) if masks else None, findings)
        name = posixpath.splitext(posixpath.basename(path))[0]
        advice = (
            " If init has misread the layout, give it --masks DIR, or a source such as "
            f"'{{type: {guesses[0]['train_data']['type']}, ...}}' with the keys that it needs."
        )
    with saved_listings(guesses[0], posixpath.splitext(output)[0], findings):
        sources, facts = _first_that_reads(guesses, findings, workspace, advice)
    name = re.sub(r"\W+", "-", name).strip("-") or "experiment"
    sources = document.map_text(sources, redact_setting)
    return write_starter(name, sources, facts, findings, has_gpu=has_gpu)


def _first_that_reads(
    guesses: list[Sources], findings: LayoutFindings, workspace: Workspace, advice: str
) -> tuple[Sources, Facts]:
    errors = []
    for sources in guesses:
        train = sources["train_data"]
        tasks: list[Task | None] = [Multilabel() if findings.is_multilabel else None]
        # Labels that are neither classes nor masks may be sets of classes, or numbers.
        tasks += [Multilabel()] * (train.get("type") in _MAY_HOLD_SETS)
        for task in [*tasks, *[Regression()] * (train.get("type") in _MAY_HOLD_NUMBERS)]:
            try:
                more = {} if task else _mask_keys(train, findings, workspace)
                facts = _study(train | more, task, workspace, findings)
            except InputError as error:
                errors.append(error)
                if isinstance(error, MissingFieldError):
                    break
            else:
                more |= facts.source_keys
                return {key: source | more for key, source in sources.items()}, facts
    # A guess that found its keys says more than one that did not.
    telling = next(
        (error for error in errors if not isinstance(error, MissingFieldError)), errors[0]
    )
    raise InputError(f"{telling}{advice}")


def _mask_keys(keys: Keys, findings: LayoutFindings, workspace: Workspace) -> Keys:
    settings = convert(keys, AnySource, "data")
    is_coded = keys.keys() & {"colors", "snap", "label_map", "label_offset"}
    is_copied = settings.object_keys and "path" not in keys  # each look would take a snapshot
    if is_coded or is_copied or not isinstance(settings, MaskSettings):
        return {}
    source, _ = preparation.open_source(settings, None, workspace)
    if source.labels or not len(source):
        return {}
    try:
        return propose_mask_keys(Subset.of(source, sample_positions(source)), findings)
    finally:
        source.release()


def _study(keys: Keys, task: Task | None, workspace: Workspace, findings: LayoutFindings) -> Facts:
    settings = convert(keys, AnySource, "data")
    whole, decoder = preparation.open_source(settings, task, workspace)
    if task is None and keys["type"] == "csv" and has_fractions(whole.class_names or ()):
        return _study(keys, Regression(), workspace, findings)
    is_tiled = wants_tiles(whole, decoder, findings)
    source = open_tiles(whole, decoder, (TILE_SIDE, TILE_SIDE), 0) if is_tiled else whole
    if len(source) < 3:
        raise InputError(" ".join([*source.left_out[:1], f"There are {len(source)} examples."]))
    request = PixelRequest.of(settings, source, None, None)
    scaling, source_keys = propose_pixels(source, decoder, request, findings)
    sample, decoder = Subset.of(source, sample_positions(source)), replace(decoder, scaling=scaling)
    stats = collect_statistics(sample, decoder, workspace.parallelizer, "a sample")
    if stats.misconfigured or not stats.sizes:
        raise InputError(stats.misconfigured or stats.unreadable[0])
    labels = source.labels
    values = {*labels.distinct(), *range(labels.width or 0)} if labels else set(stats.values)
    if labels and isinstance(decoder.target, Values):
        if not (np.array([*labels.distinct()], np.int64).view(np.float64) % 1).any():
            raise InputError("Whole numbers may be classes. Write the experiment by hand.")
        findings.assume("The labels have fractions, so they are amounts and not classes.")
    if len(values) < 2:
        raise InputError("The data has a single class. Give the folder that holds all of them.")
    counts = [1]
    if labels and decoder.target.kind == "class":
        counts = [n for v, n in zip(*count_values(labels.values), strict=True) if v != NO_LABEL]
    return Facts(
        examples=len(source),
        pictures=len(whole),
        is_tiled=is_tiled,
        bands=scaling.count if scaling.bands else None,
        source_keys=source_keys,
        sizes=stats.sizes,
        kind=decoder.target.kind,
        values=values,
        imbalance=max(counts) / min(counts),
        class_names=source.class_names,
        problems=(*source.left_out, *stats.unreadable),
    )
