"""Takes the part of a source that its key `where` chooses, and refuses one that mixes splits."""

import hashlib
from dataclasses import replace

import numpy as np

from dbx_lib.data.sources.base import Request, Source, SourceSettings, Subset
from dbx_lib.data.sources.fields import require
from dbx_lib.data.sources.files import FileSource
from dbx_lib.data.stated import FOLDER, Where, split_folders, stated_splits
from dbx_lib.errors import InputError
from dbx_lib.targets.box_index import BoxLabels


def open_chosen(settings: SourceSettings, request: Request) -> Source:
    """Files are chosen before they are indexed, since those of another split may lack labels."""
    where = Where(settings.where)
    source = settings.open(replace(request, where=where))
    if isinstance(source.labels, BoxLabels):
        labels, notes = source.labels.settled(getattr(settings, "box_format", None))
        source = replace(source, labels=labels, notes=source.notes + notes)
    if isinstance(source, FileSource):
        for title in where.columns if not hasattr(settings, "image_column") else ():
            require(title, "where", [FOLDER], source.images.folder)
    elif where.given:
        source = _rows_where(source, where)
    if where.given and not (len(source) or source.left_out):
        raise InputError(f"where: {_shown(where)} leaves no example. Correct its values.")
    return source


def _shown(where: Where) -> str:
    return str({title: list(values) for title, values in where.given.items()})


def _rows_where(source: Source, where: Where) -> Source:
    is_kept = np.ones(len(source), bool)
    for title in where.given:
        cells = list(source.texts(title))
        taken = {cell for cell in {*cells} if where.takes(title, cell)}
        is_kept &= np.array([cell in taken for cell in cells], bool)
    digest = hashlib.sha256(source.listing_digest.encode() + is_kept.tobytes()).hexdigest()
    part = Subset.of(source, np.flatnonzero(is_kept), listing_digest=digest)
    return part if source.groups is None else replace(part, groups=source.groups[is_kept])


def find_stated_splits(
    source: Source, settings: SourceSettings
) -> tuple[str, dict[str, list[str]]]:
    """The key for `where`, and each split's values. None are found where it has that key."""
    labels = np.ravel(getattr(settings, "label_column", ())).tolist()
    chosen = {title.casefold() for title in (*settings.where, *labels)}
    for title in source.columns:
        cells = () if title.casefold() in chosen else source.texts(title)
        if sides := stated_splits(title, cells):
            return title, sides
    if isinstance(source, FileSource) and FOLDER not in settings.where:
        names = (name for name, _ in source.images.between(range(len(source))))
        return FOLDER, split_folders(names, skipped=int(settings.label_kinds == ("class",)))
    return "", {}


def refuse_mixed_splits(source: Source, settings: SourceSettings) -> None:
    title, sides = find_stated_splits(source, settings)
    if not sides:
        return
    place = "pictures' folders state" if title == FOLDER else f"column '{title}' states"
    one, every = next(iter(sides.values())), [c for own in sides.values() for c in own]
    raise InputError(
        f"The {place} the splits {' and '.join(sides)}, which must not mix. Give each a source, "
        f"with a key such as where: {_shown(Where({title: one}))}, or let `dbx-lib init` write "
        f"them. To read them as one, write where: {_shown(Where({title: every}))}."
    )
