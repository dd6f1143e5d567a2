"""Refuses a split that has pictures of one group, such as one patient, on both of its sides."""

import contextlib
from collections.abc import Mapping

import numpy as np

from dbx_lib.data.holdout import Grouping
from dbx_lib.data.sides import Sides
from dbx_lib.data.sources.base import Source
from dbx_lib.data.stated import group_rank, surely_names_groups
from dbx_lib.errors import InputError


def _names(source: Source, grouping: Grouping) -> np.ndarray:
    """Each example's group. It is empty where the example or the source says none."""
    with contextlib.suppress(InputError):
        if grouping.pattern:
            numbers, names = grouping.number(source.texts(grouping.column))
            return np.array(names, object)[numbers]
        return np.array([*source.texts(grouping.column)], object)
    return np.full(len(source), "", object)


def _reuses_names(train: Source, other: Source) -> bool:
    """Then each split numbers its files afresh, and a pattern's groups cannot be matched."""
    ours, theirs = ({*_names(source, Grouping(pattern=".+"))} for source in (train, other))
    return 2 * len(ours & theirs) > min(len(ours), len(theirs))


def refuse_shared_groups(
    train: Source, scored: Mapping[str, Source], sides: Sides, given: Grouping | None
) -> None:
    """`scored` has the other splits' pictures by key. Without `given`, a column's title tells."""
    titles = sorted(filter(surely_names_groups, train.columns), key=lambda t: group_rank(t) or 0)
    for grouping in [given] if given else [Grouping(column=title) for title in titles]:
        if given and not scored:
            return  # the hold-out has kept them together
        own = _names(train, grouping)
        others = {
            key: _names(source, grouping)
            for key, source in scored.items()
            if grouping.column or not _reuses_names(train, source)
        }
        if len({*own}) < 2:  # it tells nothing apart
            continue
        trained = {*own[sides.trained]} - {""}
        what = f"'{grouping.column}'" if grouping.column else "validation_groups"
        for key, names in others.items():
            if shared := sorted(trained & {*names}):
                raise InputError(
                    f"{len(shared):,} group(s) of {what} are in both train_data and {key}, such as "
                    f"'{shared[0]}', so the scores would flatter. Keep each on one side. If those "
                    "are not the groups, name the right column in validation_groups."
                )
        if shared := sorted(trained & {*own[sides.held]}):
            raise InputError(
                f"{len(shared):,} group(s) of {what} would be both trained on and held out, such "
                f"as '{shared[0]}'. Set validation_groups: {{column: {grouping.column!r}}}, or "
                "name the right column there."
            )
