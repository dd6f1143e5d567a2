"""`dbx-lib register`."""

import os
from collections.abc import Sequence

from dbx_lib import extras
from dbx_lib.config.schema import convert
from dbx_lib.driver.registration import Registration, register_if_good
from dbx_lib.inference.trained import find_trained
from dbx_lib.models.builders import Builder
from dbx_lib.reports.result import Result, folder_of
from dbx_lib.runs.registry import check_names


def register(
    run_dir: str | os.PathLike[str] | Result,
    name: str,
    *,
    alias: str | None = None,
    threshold: float | None = None,
    metric: str | None = None,
    overrides: Sequence[str] = (),
    builder: str | Builder | None = None,
) -> Registration:
    """Make a finished run's best model a version in MLflow's registry, if it is good enough.

    Example:
        dbx_lib.register("runs/pets", "pets", alias="champion", threshold=0.7)

    Args:
        name: The registered model's name. For Unity Catalog it is `catalog.schema.model`.
        alias: An alias to point at the new version, such as `champion`.
        threshold: The least that the metric may be; for `val_loss`, the most.
        metric: The metric that the threshold is for. The default is the experiment's `monitor`.
        run_dir, overrides, builder: As in `evaluate`.

    Returns:
        Whether the model passed, and its version. A second call adds no second version.

    Raises:
        InputError: The run is not finished, or MLflow refuses the name.
        RunError: MLflow's server failed.
    """
    extras.require("mlflow")
    check_names(name, alias)
    threshold = convert(threshold, float | None, "threshold")
    trained = find_trained(folder_of(run_dir), "best", overrides, builder)
    return register_if_good(trained, name, alias, metric, threshold)
