"""Gives validation or test data the experiment's groups, so that whole groups are resampled."""

from dataclasses import replace

import numpy as np

from dbx_lib import console
from dbx_lib.data.scratch.workspace import Workspace
from dbx_lib.data.sources.base import Source, Subset
from dbx_lib.data.sources.tiles import Tiles
from dbx_lib.data.split import Split
from dbx_lib.driver.preparation import Classes, open_source
from dbx_lib.errors import InputError
from dbx_lib.experiment.definition import Experiment
from dbx_lib.training.example_records import UNKNOWN_GROUP
from dbx_lib.training.origins import find_origins


def with_groups(data: Split, experiment: Experiment, split: str, workspace: Workspace) -> Split:
    """A held-out part has them already. Other data may lack their column or their pattern.

    It is then one group, which gives no interval, since any would be too narrow.
    """
    settings = getattr(experiment, f"{split}_data")
    if not (settings and experiment.validation_groups):
        return data
    whole = find_origins(data.source).whole
    parts = settings, experiment.task, workspace, Classes.of(data), whole.snapshot
    groups = np.full(len(whole), UNKNOWN_GROUP)
    try:
        # What is opened may itself be a part of the whole, such as a slice of a TFDS split.
        grouped = find_origins(open_source(*parts, experiment.validation_groups)[0])
        groups[grouped.pictures] = grouped.groups
    except InputError as error:
        console.warn(
            f"{split}_data has no groups, so its scores get no intervals. {error} If its pictures "
            "are independent of each other, pass --set validation_groups=null."
        )
    return replace(data, source=_grouped(data.source, groups))


def _grouped(source: Source, groups: np.ndarray) -> Source:
    if isinstance(source, Subset | Tiles):
        return replace(source, whole=_grouped(source.whole, groups))
    return replace(source, groups=groups)
