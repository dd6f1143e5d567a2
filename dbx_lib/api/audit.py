"""`dbx-lib audit`."""

import os
from collections.abc import Sequence

from dbx_lib import storage
from dbx_lib.driver.addresses import find_run
from dbx_lib.experiment.definition import ExperimentLike, load_experiment
from dbx_lib.inference.trained import find_trained
from dbx_lib.launch.options import LauncherName, LaunchOptions
from dbx_lib.models.builders import Builder
from dbx_lib.reports.result import Result
from dbx_lib.tools.audit.auditing import AuditRequest, audit_data
from dbx_lib.tools.audit.report import Audit


def audit(
    experiment: ExperimentLike,
    output: str | os.PathLike[str],
    *,
    run_dir: str | os.PathLike[str] | Result | None = None,
    backbone: str = "dinov2_small",
    weights: str | None = None,
    image_size: int | tuple[int, int] | None = None,
    batch_size: int = 32,
    overrides: Sequence[str] = (),
    builder: str | Builder | None = None,
    workers: int | None = None,
    launcher: LauncherName = "auto",
    stall_timeout_seconds: float | None = None,
    network_interface: str | None = None,
) -> Audit:
    """Find labels that are probably wrong, duplicates and outliers. The data does not change.

    Example:
        found = dbx_lib.audit("pets.yaml", "runs/audit")
        dbx_lib.train("pets.yaml", "runs/cleaned", overrides=[f"leave_out={found.leave_out}"])

    Args:
        output: The folder for `labels.csv`, the other lists and a page of pictures.
        run_dir: For segmentation, a trained run. Masks are ranked by its disagreement with them.
        backbone: The pretrained network whose features the pictures are compared by.
        weights, image_size, batch_size: As in `embed`.
        builder: As in `evaluate`.
        experiment, overrides: As in `train`.
        workers, launcher, stall_timeout_seconds, network_interface: As in `train`.

    Returns:
        What it found, as counts and as the paths of its files.

    Raises:
        InputError: The experiment or its data is wrong, the data is too large, or `output` has a
            file of yours that would be replaced.
    """
    options, request = LaunchOptions.from_arguments(locals()), AuditRequest.from_arguments(locals())
    loaded = load_experiment(experiment, overrides)
    trained = find_trained(*find_run(run_dir, "best"), (), builder) if run_dir else None
    return audit_data(loaded, storage.absolute(output), request, trained, options)
