"""Looks at a user's data, and learns what a first experiment needs to know of it."""

import contextlib
import os
import posixpath
import re
from collections.abc import Iterator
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
from dbx_lib.data.sources.tiles import open_tiles
from dbx_lib.data.stated import TRAIN, split_of
from dbx_lib.driver import preparation
from dbx_lib.errors import InputError
from dbx_lib.redaction import redact_setting
from dbx_lib.targets.box_index import BoxFormatError
from dbx_lib.targets.classes import ListError, count_values
from dbx_lib.targets.index import NO_DATA, NO_LABEL
from dbx_lib.targets.values import Values, has_fractions
from dbx_lib.tasks import Detection, Multilabel, Regression
from dbx_lib.tasks.base import Task
from dbx_lib.tools.init.boxes import means_boxes
from dbx_lib.tools.init.known import Known
from dbx_lib.tools.init.layouts import read_layout
from dbx_lib.tools.init.masks import name_numbers, propose_mask_keys
from dbx_lib.tools.init.measures import measure
from dbx_lib.tools.init.pictures import TILE_SIDE, propose_pixels, wants_tiles
from dbx_lib.tools.init.readings import Findings, Keys, Listing, Sources, in_order
from dbx_lib.tools.init.size import typical_pixels
from dbx_lib.tools.init.splits import divide, find_groups
from dbx_lib.tools.init.text import Facts, Starter, classes_by_value
from dbx_lib.tools.init.tree import Folder

_CODING = {"colors", "snap", "label_map", "label_offset"}
_PLACES, _MOST_UNUSED = ("path", "images", "masks", "root", "list"), 12


def study_data(
    data: str,
    masks: str | os.PathLike[str] | None,
    output: str,
    workspace: Workspace,
    asked: str | None = None,
) -> Starter:
    """Lists that the experiment needs are written beside `output`. `asked` names a task."""
    findings, advice = Findings(), ""
    if data.lstrip().startswith("{") and not storage.exists(data):
        sources, known = _given_sources(data), Known()
        name, home = sources[TRAIN].get("name", "experiment"), _home_of(sources[TRAIN])
        beside = storage.list_names(home) if sources[TRAIN]["type"] == "csv" else ()
        root = Folder(home, files=dict.fromkeys(beside, 0))
    else:
        path = storage.absolute(data)
        sources, root, known = read_layout(
            path, storage.absolute(masks) if masks else None, findings, asked
        )
        name = posixpath.splitext(posixpath.basename(path))[0]
        advice = (
            " If init has misread the layout, give it --masks DIR, or a source such as "
            f"'{{type: {sources[TRAIN]['type']}, ...}}' with the keys that it needs."
        )
    if known.classes:
        findings.class_names = tuple(known.classes.values())
        findings.assume(
            f"This is {known.name}. Its usual classes are learned, and other ids ignored."
        )
        mapped = dict.fromkeys(range(known.ids), 255) | {
            id_: n for n, id_ in enumerate(known.classes)
        }
        sources = {split: keys | {"label_map": mapped} for split, keys in sources.items()}
    with contextlib.ExitStack() as undo:
        try:
            _save_listings(sources, output, findings, undo)
            sources = divide(sources, root, known, findings, workspace)
            _save_listings(sources, output, findings, undo)
            find_groups(sources[TRAIN], root, findings, workspace)
            facts, task = _study_any(sources[TRAIN], asked, findings, workspace)
        except InputError as error:
            raise InputError(f"{error}{advice}") from None
        undo.pop_all()
    sources = {
        s: keys | facts.source_keys for s, keys in _labelled(sources, task, findings, workspace)
    }
    _tell_unused(sources, findings)
    if keys := sources.get("validation"):
        facts = replace(facts, validated=_count_examples(keys, task, facts, workspace))
    name = re.sub(r"\W+", "-", name).strip("-") or "experiment"
    sources = document.map_text({f"{s}_data": keys for s, keys in sources.items()}, redact_setting)
    return Starter(name, sources, facts, findings)


def _count_examples(keys: Keys, task: Task | None, facts: Facts, workspace: Workspace) -> int:
    """Of another split, whose faults are for `check` to report."""
    pictures = facts.pictures // 10
    with contextlib.suppress(InputError):
        pictures = len(
            preparation.open_source(convert(keys, AnySource, "data"), task, workspace)[0]
        )
    return max(1, pictures * facts.examples // facts.pictures)


def _tell_unused(sources: Sources, findings: Findings) -> None:
    """Of the folders and files that are named after a split."""
    used = [
        f"{own}".rstrip("*")
        for keys in sources.values()
        for key, own in keys.items()
        if key in _PLACES
    ]
    whole = tuple(f"{keys['path']}/" for keys in sources.values() if keys["type"] == "image_folder")
    whole += tuple(
        f"{posixpath.dirname(keys['path'])}/" for keys in sources.values() if "split" in keys
    )
    for path in findings.unused[:_MOST_UNUSED]:
        if not path.startswith(whole) and not any(f"{own}/".startswith(f"{path}/") for own in used):
            if split_of(posixpath.basename(path)) not in sources:
                findings.leave_out(path)
            elif storage.is_folder(path) and not any(path.startswith(f"{own}/") for own in used):
                findings.ask(f"Should {path} be used too? Its split has another source.")


def _given_sources(text: str) -> Sources:
    """One source, or several under the experiment's keys."""
    given, sources = document.expand_variables(document.parse_value(text, text)), {}
    for key, source in (given if "train_data" in given else {"train_data": given}).items():
        anchored = to_plain(convert(source, AnySource, key))
        sources[key.removesuffix("_data")] = {name: anchored[name] for name in source}
    return in_order(sources)


def _home_of(keys: Keys) -> str:
    """The folder of the labels."""
    path = keys.get("masks") or keys.get("path") or ""
    return path if not path or storage.is_folder(path) else posixpath.dirname(path)


def _save_listings(
    sources: Sources, output: str, findings: Findings, undo: contextlib.ExitStack
) -> None:
    for split, source in sources.items():
        for key, listing in [(k, v) for k, v in source.items() if isinstance(v, Listing)]:
            if storage.exists(path := f"{posixpath.splitext(output)[0]}_{split}.{listing.suffix}"):
                raise InputError(
                    f"{path} exists, and init overwrites nothing. Give another output."
                )
            with storage.writing_to(path):
                storage.write_bytes(path, listing.text.encode(errors="replace"))
            undo.callback(storage.remove, path)
            source[key] = path
            findings.assume(f"{split}_data is the list that init wrote to {path}. Keep that file.")


def _labelled(
    sources: Sources, task: Task | None, findings: Findings, workspace: Workspace
) -> Iterator[tuple[str, Keys]]:
    """A sheet or a table may have rows for a test split, and leave their labels blank."""
    for split, keys in sources.items():
        is_labelled = split == TRAIN or "where" not in keys
        with contextlib.suppress(InputError):
            if not is_labelled:
                source, _ = preparation.open_source(
                    convert(keys, AnySource, "data"), task, workspace
                )
                is_labelled = not source.labels or bool(source.labels.distinct() - {-1})
        if is_labelled:
            yield split, keys
        else:
            findings.leave_out(f"The {split} split")


def _study_any(
    keys: Keys, asked: str | None, findings: Findings, workspace: Workspace
) -> tuple[Facts, Task | None]:
    """Labels that are neither classes nor masks may be sets of classes, numbers, or boxes."""
    errors, kinds = [], convert(keys, AnySource, "data").label_kinds
    wanted = asked and ("boxes" if asked == "detection" else "mask")
    unsuited = InputError(
        f"This source of type {keys['type']} has no labels for {asked}. Drop task."
    )
    if wanted and kinds and wanted not in kinds:
        raise unsuited
    tasks: list[Task | None] = [None] if kinds else [None, Multilabel(), Regression(), Detection()]
    if (
        asked == "detection"
        or kinds == ("boxes",)
        or (kinds[1:] and not asked and means_boxes(keys, findings))
    ):
        tasks = [Detection()]
    for task in tasks:
        try:
            facts = _study(keys, task, workspace, findings)
        except BoxFormatError:
            raise
        except InputError as error:
            errors.append(error)
            continue
        if wanted and facts.kind != wanted:
            raise unsuited
        return facts, task
    raise errors[isinstance(errors[0], ListError) and len(errors) > 1]


def _study(keys: Keys, task: Task | None, workspace: Workspace, findings: Findings) -> Facts:
    settings, more = convert(keys, AnySource, "data"), Keys()
    whole, decoder = preparation.open_source(settings, task, workspace)
    is_coded, home = bool(keys.keys() & _CODING), keys.get("root") or _home_of(keys)
    if (
        (is_sheet := keys["type"] == "csv")
        and not (task or is_coded)
        and has_fractions(whole.class_names or ())
    ):
        return _study(keys, Regression(), workspace, findings)
    if isinstance(settings, MaskSettings) and len(whole) and not (is_coded or whole.labels):
        more = propose_mask_keys(Subset.of(whole, sample_positions(whole)), home, findings)
        whole.release()
    if more:
        facts = _study(keys | more, task, workspace, findings)
        return replace(facts, source_keys=more | facts.source_keys)
    is_tiled = wants_tiles(whole, decoder, findings)
    source = open_tiles(whole, decoder, (TILE_SIDE, TILE_SIDE), 0) if is_tiled else whole
    if len(source) < 3:
        raise InputError(" ".join([*source.left_out[:1], f"There are {len(source)} examples."]))
    request = PixelRequest.of(settings, source, None, None)
    scaling, more = propose_pixels(source, decoder, request, findings)
    sample, decoder = Subset.of(source, sample_positions(source)), replace(decoder, scaling=scaling)
    stats = collect_statistics(sample, decoder, workspace.parallelizer, "a sample")
    if stats.misconfigured or not stats.sizes:
        raise InputError(stats.misconfigured or stats.unreadable[0])
    labels = source.labels
    values = (
        {*labels.distinct(), *range(labels.width or 0)} if labels else {*stats.values} - {NO_DATA}
    )
    if labels and isinstance(decoder.target, Values):
        if not (np.array([*labels.distinct()], np.int64).view(np.float64) % 1).any():
            raise InputError("Whole numbers may be classes. Write the experiment by hand.")
        findings.assume("The labels have fractions, so they are amounts and not classes.")
    elif len(values) == 1 and stats.values[NO_DATA] and not is_coded:
        values = {0, min(values) or 255}
        more["label_map"] = {0: 0, max(values): 1}
        findings.assume("The masks have one value beside their no-data, so that is a class too.")
    elif home and not (is_coded or source.class_names):
        more |= name_numbers(values, {} if labels else stats.values, home, findings)
    if len(values) < decoder.target.least_classes:
        raise InputError("The data has a single class. Give the folder that holds all of them.")
    counts = [1]
    if labels and decoder.target.kind in ("class", "boxes"):
        counts = [n for v, n in zip(*count_values(labels.values), strict=True) if v != NO_LABEL]
    elif labels and labels.ends is not None and decoder.target.kind == "set":
        _explain_sets(np.diff(labels.ends, prepend=0), findings, is_guess=bool(task) and is_sheet)
    return Facts(
        examples=len(source),
        pictures=len(whole),
        is_tiled=is_tiled,
        bands=scaling.count if scaling.bands else None,
        source_keys=more,
        sizes=stats.sizes,
        kind=decoder.target.kind,
        values=values,
        imbalance=max(counts) / min(counts),
        class_names=source.class_names,
        problems=(*source.left_out, *stats.unreadable),
        measures=measure(
            sample, decoder, typical_pixels(stats.sizes), classes_by_value(keys | more, values)
        ),
    )


def _explain_sets(counts: np.ndarray, findings: Findings, *, is_guess: bool) -> None:
    """`counts` are of each picture's classes."""
    if is_guess and counts.max() < 2:  # then the sheet's fault as one of classes is what matters
        raise InputError("No picture has two labels.")
    if (counts == 1).all():
        findings.assume(
            "The task is multilabel, though each picture has exactly one class. For "
            "classification, store one column with the class's name."
        )
    else:
        findings.assume(f"The task is multilabel, since a picture has up to {counts.max()} labels.")
