"""Gives validation or test data the experiment's groups, so that whole groups are resampled."""

from dataclasses import replace

from dbx_lib import console
from dbx_lib.data.scratch.workspace import Workspace
from dbx_lib.data.sources.tiles import Tiles
from dbx_lib.data.split import Split
from dbx_lib.driver.preparation import Classes, open_source
from dbx_lib.errors import InputError
from dbx_lib.experiment.definition import Experiment


def with_groups(data: Split, experiment: Experiment, split: str, workspace: Workspace) -> Split:
    """A held-out part has them already. Other data may lack their column or their pattern."""
    settings, source = getattr(experiment, f"{split}_data"), data.source
    if not (settings and experiment.validation_groups):
        return data
    parts = settings, experiment.task, workspace, Classes.of(data), source.snapshot
    try:
        groups = open_source(*parts, experiment.validation_groups)[0].groups
    except InputError as error:
        console.warn(f"{split}_data has no groups, so its intervals may be too narrow. {error}")
        return data
    if isinstance(source, Tiles):
        return replace(data, source=replace(source, whole=replace(source.whole, groups=groups)))
    return replace(data, source=replace(source, groups=groups))
