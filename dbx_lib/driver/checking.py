"""Reads all of an experiment's data, and says whether training on it would fail."""

import contextlib
from dataclasses import dataclass, replace

import numpy as np

from dbx_lib import storage
from dbx_lib.data.augment import with_functions_loaded
from dbx_lib.data.labels.coding import LabelCoding
from dbx_lib.data.loading.loader import Loader
from dbx_lib.data.prepare.decoders import doubt_coding
from dbx_lib.data.prepare.sampling import check_sample, sample_scaling
from dbx_lib.data.prepare.statistics import BLANK_HASH, NO_HASH, Statistics, collect_statistics
from dbx_lib.data.scratch.workspace import Workspace
from dbx_lib.data.sources.base import Source
from dbx_lib.data.sources.tiles import Tiles
from dbx_lib.data.split import Split
from dbx_lib.driver import preparation
from dbx_lib.driver.doubts import doubt_framing, doubt_split
from dbx_lib.driver.worker_count import check_worker_count
from dbx_lib.errors import InputError
from dbx_lib.experiment.class_weights import weights_by_class
from dbx_lib.experiment.definition import SPLIT_KEYS, Experiment
from dbx_lib.redaction import redact_setting
from dbx_lib.reports.check_report import CheckReport, Overlap, SplitReport, report_split

SHEET_EXAMPLES = 24
_NAMED_PAIRS = 20


@dataclass(frozen=True, kw_only=True)
class _Read:
    split: Split
    stats: Statistics
    errors: list[str]


def check_data(loaded: Experiment, folder: str) -> CheckReport:
    preparation.check_apart(loaded, folder, only_pictures=True)
    reads: dict[str, _Read] = {}
    errors: list[str] = []
    warnings: list[str] = []
    with preparation.temporary_workspace(storage.join(folder, "_work")) as workspace:
        for key in (key for key in SPLIT_KEYS if getattr(loaded, key)):
            try:
                reads[key] = _read(loaded, key, workspace, reads.get("train_data"))
                found = reads[key].errors
            except (InputError, PermissionError) as error:
                found = [str(error)]
            is_spare = key == "test_data" and not getattr(loaded, key).objects()
            (warnings if is_spare else errors).extend(f"{key}: {e}" for e in found)
        splits = {key: report_split(read.split, read.stats) for key, read in reads.items()}
        for key, read in reads.items():
            warnings += (f"{key}: {doubt}" for doubt in doubt_split(read.split, read.stats))
        overlaps, sheet = [], None
        if train := reads.get("train_data"):
            with contextlib.suppress(
                InputError
            ):  # too few groups or a wrong list: that is reported below
                overlaps = _find_overlaps(loaded, reads)
            doubts = (
                doubt_coding(loaded.train_data, getattr(loaded, k), k, read.split)
                for k, read in reads.items()
            )
            warnings += filter(None, doubts)
            warnings += _describe_gaps(splits["train_data"])
            warnings += doubt_framing(loaded, train.split, train.stats)
            try:
                sheet = _draw(loaded, train.split, folder, has_faults=bool(train.errors))
            except InputError as error:
                errors.append(str(error))
    errors += _check_the_rest(loaded, train.split if train else None)
    return CheckReport(
        ok=not errors,
        errors=list(dict.fromkeys(errors)),
        warnings=warnings,
        splits=splits,
        overlaps=overlaps,
        contact_sheet=sheet and redact_setting(sheet),
    )


def _read(experiment: Experiment, key: str, workspace: Workspace, train: _Read | None) -> _Read:
    settings = getattr(experiment, key)
    classes = preparation.Classes.of(train.split) if train else None
    grouping = experiment.validation_groups if key == "train_data" else None
    source, decoder = preparation.open_source(
        settings, experiment.task, workspace, classes, grouping=grouping
    )
    pictures, training = preparation.PictureKeys.of(experiment), key == "train_data"
    source = pictures.cut(source, decoder, training=training)
    request = pictures.request(settings, source, classes)
    split = Split(
        source=source, decoder=decoder, skip_unreadable=settings.skip_unreadable, fingerprint={}
    )
    verdict = []
    try:
        sampled = check_sample(
            source, decoder, skip_unreadable=True, training=training, request=request
        )
        split = replace(sampled, skip_unreadable=settings.skip_unreadable)
    except InputError as error:
        verdict = [str(error)]
        with contextlib.suppress(InputError):  # or a wrong label would make every picture wrong
            split = replace(
                split, decoder=replace(decoder, scaling=sample_scaling(source, decoder, request))
            )
    preparation.tell_range(key, settings, split)
    stats = collect_statistics(source, split.decoder, workspace.parallelizer, key)
    errors = _describe_wrong_labels(stats, decoder.coding)
    if stats.misconfigured:
        errors.append(
            f"{stats.misconfigured} ({stats.misconfigured_count} example(s) have such a fault.)"
        )
    errors = errors or verdict
    if (count := len(source.left_out) + len(stats.unreadable)) and not settings.skip_unreadable:
        errors.append(
            f"{count} file(s) or example(s) cannot be read, as listed. Mend or remove them, or "
            "give the source skip_unreadable: true."
        )
    elif not errors and len(stats.unreadable) > split.skip_limit * len(split):
        errors.append(f"{count} examples cannot be read, too many to skip. Mend or remove them.")
    return _Read(split=split, stats=stats, errors=errors)


def _describe_wrong_labels(stats: Statistics, coding: LabelCoding) -> list[str]:
    try:
        for value, holder in stats.holders.items():
            if coding.class_of(value) is None:
                coding.classes_of(sorted(stats.values), f"The data, with {value} in {holder},")
    except InputError as error:
        return [str(error)]
    return []


def _describe_gaps(train: SplitReport) -> list[str]:
    absent = [name for name, count in train.classes.items() if not count]
    shown = ", ".join(absent[:10]) + ", ..." * (len(absent) > 10)
    return [f"train_data has nothing of {len(absent)} class(es): {shown}"] if absent else []


def _check_the_rest(experiment: Experiment, train: Split | None) -> list[str]:
    try:
        check_worker_count(experiment, 1)
        preparation.with_code_loaded(experiment)
        if train:
            weights_by_class(
                experiment.class_weights, preparation.training_parts(experiment, train)[0]
            )
    except InputError as error:
        return [str(error)]
    return []


def _find_overlaps(experiment: Experiment, reads: dict[str, _Read]) -> list[Overlap]:
    """Pictures with the very same pixels, whatever their names and formats."""
    parts = {
        key: (read.split.source, read.stats.picture_hashes(), np.arange(len(read.split)))
        for key, read in reads.items()
    }
    source, hashes, trained = parts.pop("train_data")
    if experiment.validation_fraction and len(source):
        trained, held = source.held_out(experiment.validation_fraction, experiment.validation_fold)
        parts["validation_fraction"] = source, hashes, held
    if experiment.leave_out and len(source):
        left_out = preparation.parts_of(experiment, reads["train_data"].split).left_out
        owners = source.owners[trained] if isinstance(source, Tiles) else trained
        trained = trained[~np.isin(owners, left_out)]
    trained = trained[~np.isin(hashes[trained], (NO_HASH, BLANK_HASH))]
    overlaps = []
    for key, (other, other_hashes, positions) in parts.items():
        twins = positions[np.isin(other_hashes[positions], hashes[trained])].tolist()
        pairs = [
            (_name(other, n), _name(source, trained[hashes[trained] == other_hashes[n]][0]))
            for n in twins[:_NAMED_PAIRS]
        ]
        if twins:
            overlaps.append(Overlap(split=key, examples=len(twins), first_pairs=pairs))
    return overlaps


def _name(source: Source, position: int) -> str:
    return redact_setting(source.read([int(position)])[0].image_name)


def _draw(experiment: Experiment, train: Split, folder: str, *, has_faults: bool) -> str | None:
    from dbx_lib.reports.contact_sheet import draw_contact_sheet

    path = storage.join(folder, "contact_sheet.png")
    loader = Loader(
        split=replace(train, skip_unreadable=True),
        image_size=experiment.height_width,
        global_batch_size=min(SHEET_EXAMPLES, len(train)),
        augmentations=with_functions_loaded(experiment.augment),
        settings=experiment.loader,
        seed=experiment.seed,
    )
    try:
        storage.remove(path)
        if not len(train):
            return None
        try:
            with contextlib.closing(loader.training_batches(0)) as batches:
                batch = next(batches)
        except InputError:
            if has_faults:  # it is in the report already
                return None
            raise
        storage.write_bytes(path, draw_contact_sheet(batch, experiment.task, train.class_names()))
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error}. Give another output folder.") from None
    return path
