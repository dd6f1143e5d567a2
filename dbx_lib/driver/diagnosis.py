"""Says what this machine or cluster can run, and proves that two ranks average a gradient."""

import contextlib
import os
import socket
from dataclasses import dataclass
from typing import Any

from dbx_lib.compat import patching
from dbx_lib.driver.versions import find_versions, judge
from dbx_lib.errors import InputError, RunError
from dbx_lib.launch import shipping, spark
from dbx_lib.launch.devices import asks_for_cpu, check_own_gpu, find_gpus
from dbx_lib.launch.launchers import LAUNCHERS, claim_slots, open_launcher
from dbx_lib.launch.membership import current_worker
from dbx_lib.launch.options import LaunchOptions
from dbx_lib.launch.supervisor import supervise
from dbx_lib.reports.notebook import NotebookResult

# One step of SGD at 0.1 on (w - target)^2, from 0, with the targets 1 and 3. Alone: 0.2 and 0.6.
_AVERAGED = 0.4


@dataclass(frozen=True, kw_only=True)
class Diagnosis(NotebookResult):
    ok: bool
    errors: list[str]
    warnings: list[str]
    versions: dict[str, str | None]
    gpus: list[str]  # of this machine
    launchers: dict[str, str | None]  # what each lacks; None if it is usable
    launcher: str | None  # the one that was tried
    ranks: list[dict[str, Any]]  # each has `host`, `gpu` and `weight`

    def __str__(self) -> str:
        lines = ["Versions"]
        lines += [f"  {name:20}{version or '-'}" for name, version in self.versions.items()]
        lines += [f"GPUs of this machine: {', '.join(self.gpus) or 'none'}", "Launchers"]
        lines += [f"  {name:20}{lack or 'usable'}" for name, lack in self.launchers.items()]
        if self.ranks:
            lines.append(f"One step with {self.launcher}, which should give {_AVERAGED}")
        lines += [
            f"  rank {n}: {rank['weight']:.6g}, on {rank['gpu'] or 'the CPU'} of {rank['host']}"
            for n, rank in enumerate(self.ranks)
        ]
        lines += [f"Warning: {warning}" for warning in self.warnings]
        lines += [f"Error: {error}" for error in self.errors]
        return "\n".join([*lines, "Ready to train." if self.ok else "Not ready to train."])


def diagnose_setup(options: LaunchOptions) -> Diagnosis:
    versions, gpus = find_versions(), find_gpus()
    errors, warnings = judge(versions, os.environ)
    expects_gpus = bool(gpus) and not asks_for_cpu()
    name, ranks = None, []
    try:
        with open_launcher(options) as (name, opened), contextlib.ExitStack() as stack:
            if len(gpus) == 1 and (name == "local" or opened.context is None):
                check_own_gpu(thoroughly=True)  # since no rank will try it
                warnings.append("Two ranks cannot share this machine's one GPU, so they took none.")
                stack.enter_context(patching.environment(CUDA_VISIBLE_DEVICES=""))
                expects_gpus = False
            claim_slots(opened, wanted=2, least=2)
            ranks = supervise(opened, shipping.pack(_take_a_step), 2, options)
    except (InputError, RunError) as error:
        errors.append(str(error))
    if any(abs(rank["weight"] - _AVERAGED) > 1e-6 for rank in ranks):
        errors.append("The ranks did not average their gradients. Try another launcher.")
    if expects_gpus and not all(rank["gpu"] for rank in ranks):
        errors.append(
            "This machine has a GPU, but a rank saw none. Give the workers GPUs, or set "
            'CUDA_VISIBLE_DEVICES="" to train on CPUs.'
        )
    return Diagnosis(
        ok=not errors,
        errors=list(dict.fromkeys(errors)),
        warnings=warnings,
        versions=versions,
        gpus=gpus,
        launchers={title: _missing_requirement(title) for title in LAUNCHERS},
        launcher=name,
        ranks=ranks,
    )


def _missing_requirement(name: str) -> str | None:
    try:
        LAUNCHERS[name].require()
    except InputError as error:
        return str(error).split(". ")[0]
    return None if name == "local" or spark.has_java() else "Spark needs Java 17"


def _take_a_step() -> dict[str, Any]:
    import keras
    import numpy as np
    import tensorflow as tf

    from dbx_lib.training.distribute import distribute

    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((1,)), layer])
    model.compile(keras.optimizers.SGD(0.1), "mse")
    target = np.full((1, 1), 1.0 + 2 * current_worker().rank)
    distribute(model).fit(np.ones((1, 1)), target, verbose=0)
    details = map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU"))
    return {
        "host": socket.gethostname(),
        "gpu": next((gpu.get("device_name", "a GPU") for gpu in details), None),
        "weight": model.get_weights()[0].item(),
    }
