"""`dbx-lib check`."""

import os
from collections.abc import Sequence

from dbx_lib import storage
from dbx_lib.experiment.definition import ExperimentLike, load_experiment
from dbx_lib.tools.check.checking import check_data
from dbx_lib.tools.check.report import CheckReport


def check(
    experiment: ExperimentLike,
    *,
    output: str | os.PathLike[str] = "runs/check",
    overrides: Sequence[str] = (),
) -> CheckReport:
    """Decode every example of an experiment, and say whether training would fail.

    Example:
        assert dbx_lib.check("pets.yaml").ok

    Args:
        output: The folder for a contact sheet of augmented training examples.
        experiment, overrides: As in `train`.

    Returns:
        A report on each split. Faults of the data are listed in it, and are not raised.

    Raises:
        InputError: The experiment itself is wrong.
    """
    return check_data(load_experiment(experiment, overrides), storage.absolute(output))
