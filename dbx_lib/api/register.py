"""`dbx-lib register`."""

import os
from collections.abc import Sequence

from dbx_lib import extras
from dbx_lib.config.schema import convert
from dbx_lib.driver.addresses import find_run
from dbx_lib.errors import InputError
from dbx_lib.inference.trained import find_trained
from dbx_lib.launch.options import LauncherName, LaunchOptions
from dbx_lib.models.builders import Builder
from dbx_lib.reports.result import Result
from dbx_lib.runs.registry import check_names
from dbx_lib.tools.register import Registration, Terms, register_if_good


def register(
    run_dir: str | os.PathLike[str] | Result,
    name: str,
    *,
    alias: str | None = None,
    threshold: float | None = None,
    metric: str | None = None,
    force: bool = False,
    workers: int | None = None,
    launcher: LauncherName = "auto",
    overrides: Sequence[str] = (),
    builder: str | Builder | None = None,
    stall_timeout_seconds: float | None = None,
    network_interface: str | None = None,
) -> Registration:
    """Make a finished run's best model a version in MLflow's registry, if it is good enough.

    Example:
        dbx_lib.register("runs/pets", "pets", alias="champion", threshold=0.7)

    Args:
        name: The registered model's name. For Unity Catalog it is `catalog.schema.model`.
        alias: An alias, such as `champion`. If another version has it, both are scored on the same
            validation pictures, and it moves only if this model is no worse.
        threshold: The least that the metric may be on the validation data; for `val_loss`, the
            most.
        metric: The metric for the threshold and the alias. The default is the experiment's
            `monitor`. Where that is `val_loss`, the alias goes by the default of `compare`.
        force: Move the alias even if the model is worse, or cannot be compared.
        run_dir, overrides, builder: As in `evaluate`.
        workers, launcher, stall_timeout_seconds, network_interface: As in `train`.

    Returns:
        Whether the model passed, its version, and in `promotion` both scores and whether the alias
        `moved`. A second call adds no second version.

    Raises:
        InputError: The run is not finished, or MLflow refuses the name.
        RunError: A rank or MLflow's server failed.
    """
    options = LaunchOptions.from_arguments(locals())
    extras.require("mlflow")
    check_names(name, alias)
    terms = Terms(
        name=name,
        alias=alias,
        metric=convert(metric or None, str | None, "metric"),  # a job can only leave it empty
        threshold=convert(threshold, float | None, "threshold"),
        force=convert(force, bool, "force"),
    )
    if force and alias is None:
        raise InputError(
            "force moves an alias, and passes no threshold. Give an alias, or drop it."
        )
    trained = find_trained(*find_run(run_dir, "best", overrides), overrides, builder)
    return register_if_good(trained, terms, options)
