"""Guesses the sources from how a data set's files are named and laid out.

Folders are taken for classes last, when no other reading fits.
"""

import posixpath

from dbx_lib import storage
from dbx_lib.errors import InputError
from dbx_lib.tools.init import annotations, classes, containers, folders, pairs, sheets
from dbx_lib.tools.init.columns import Evidence
from dbx_lib.tools.init.findings import Keys, LayoutFindings, Sources
from dbx_lib.tools.init.masks import read_palette

# What a sheet needs in order to overrule folders that can be read without it.
_TO_OVERRULE = {"image_folder": Evidence.HINT, "mask_folder": Evidence.MASKS}
_MOST_BESIDE = 8  # folders without pictures, beside the one that has them all


def guess_sources(
    path: str, masks: str | None, findings: LayoutFindings | None = None
) -> list[Sources]:
    """The readings of `path` that are worth trying, the likeliest first."""
    if not storage.exists(path):
        raise InputError(f"{path} does not exist. Give the data's folder or file, or a source.")
    findings = findings or LayoutFindings()
    if masks:
        findings.palette = read_palette(posixpath.dirname(masks))
        return [pairs.pair_folders(path, masks, None, findings)]
    return containers.with_usual_fields(_lay_out(path, findings))


def _lay_out(path: str, findings: LayoutFindings) -> Sources:
    """Weighs what the folders say against what sheets say."""
    if not storage.is_folder(path):
        return _file(path, findings)
    findings.palette = read_palette(path) or findings.palette
    of_sheets = LayoutFindings(notes=list(findings.notes), palette=findings.palette)
    try:
        found = _without_sheets(path, findings)
    except InputError:
        if not (found := sheets.find_sheets(path, of_sheets)):
            raise
    else:
        least = _TO_OVERRULE.get(found["train_data"]["type"])
        if not least or (least is Evidence.MASKS and folders.by_split(path)):
            return found
        if len(in_sheets := sheets.find_sheets(path, of_sheets, least)) < len(found):
            _note_unused_sheets(path, findings)
            return found
        found = in_sheets
    vars(findings).update(vars(of_sheets))
    for key, part in folders.by_split(path).items():
        if key not in found:
            findings.leave_out(part)
    return found


def _without_sheets(path: str, findings: LayoutFindings) -> Sources:
    if not storage.is_folder(path):
        return _file(path, findings)
    findings.palette = read_palette(path) or findings.palette
    if found := containers.find_delta(path):
        return found
    try:
        return _by_folders(path, findings)
    except InputError:
        # Only now, since class folders often come with boxes too.
        for home in filter(None, (folders.find(path, [n]) for n in ("annotations", "labels", ""))):
            annotations.refuse_detections(home)
        raise


def _note_unused_sheets(path: str, findings: LayoutFindings) -> None:
    for name in storage.list_names(path):
        if name.lower().endswith(sheets.SUFFIXES) and not (findings.palette or name[0] == "."):
            findings.assume(f"The folders give the labels, so {name} is not used.")


def _by_folders(path: str, findings: LayoutFindings) -> Sources:
    classes.refuse_anomalies(path)
    if found := pairs.find_pairs(path, findings) or annotations.find_annotations(path):
        return found
    if parts := folders.by_split(path):
        return _by_split(parts, findings)
    if found := containers.find_containers(path) or pairs.find_mixed(path):
        return found
    if inner := _wrapped(path):
        if labels := folders.find(path, ["labels"]):
            annotations.refuse_detections(labels)
        classes.note_split_lists(path, findings)
        return _lay_out(inner, findings)
    if found := pairs.find_nested(path, findings):
        return found
    nested = [name for name in folders.first_files(path) if name.lower().endswith(".json")]
    if nested and (kind := annotations.kind_of(storage.join(path, nested[0]))) == "labelme":
        return {"train_data": {"type": kind, "path": path}}
    if nested and kind == "coco":
        raise InputError(f"{path} holds COCO exports in several folders. Give one of them.")
    return {"train_data": classes.read_classes(path, findings)}


def _wrapped(path: str) -> str | None:
    """The one folder that holds all the data, unless it is just a class."""
    if len(names := folders.data_names(path)) > _MOST_BESIDE:
        return None
    inner = [storage.join(path, name) for name in names]
    if len(inner) > 1:
        inner = [p for p in inner if any(map(folders.is_picture, [p, *folders.first_files(p)]))]
    if len(inner) != 1 or not storage.is_folder(inner[0]):
        return None
    is_named = posixpath.basename(inner[0]).lower() in folders.IMAGES
    is_class = len(names) == 1 and all(map(folders.is_picture, storage.list_names(inner[0])))
    is_labelled = any(name.lower().endswith(sheets.SUFFIXES) for name in storage.list_names(path))
    return None if is_class and not (is_named or is_labelled) else inner[0]


def _by_split(parts: dict[str, str], findings: LayoutFindings) -> Sources:
    # Sheets are left to the folder above, which reads all splits by the same columns.
    found = _without_sheets(parts.pop("train_data"), findings)
    train = found["train_data"]
    for key, part in parts.items():
        if source := _other_split(part, train):
            found[key] = source
        else:
            findings.leave_out(part)
    return found


def _other_split(path: str, train: Keys) -> Keys | None:
    if train["type"] == "image_folder":
        return classes.read_other_split(path, train["path"])
    try:
        source = _lay_out(path, LayoutFindings())["train_data"]
    except InputError:
        return None
    # DRIVE's test split may have only its folder `mask`, which holds no labels.
    ours, theirs = (posixpath.basename(keys.get("masks", "")).lower() for keys in (train, source))
    has_other_masks = ours != theirs and ours == folders.MASKS[0]
    return None if has_other_masks or source["type"] == "image_folder" else source


def _file(path: str, findings: LayoutFindings) -> Sources:
    if path.lower().endswith(".json"):
        return {"train_data": annotations.coco_source(path)}
    if path.lower().endswith(sheets.SUFFIXES):
        findings.palette = read_palette(posixpath.dirname(path))
        return sheets.read_given_sheet(path, findings)
    if folders.is_picture(path):
        raise InputError(f"{path} is one picture. Give the folder that holds the whole data set.")
    return containers.read_container(path)
