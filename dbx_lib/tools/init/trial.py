"""Where no fact decides between two recipes, a short run of each on the same split does."""

import tempfile
from collections.abc import Callable
from dataclasses import replace

import yaml

from dbx_lib import console
from dbx_lib.experiment.definition import load_experiment
from dbx_lib.reports.result import Result
from dbx_lib.tools.init.budget import Budget
from dbx_lib.tools.init.text import Draft, Starter

_SHARE = 0.2  # of the budget, for each recipe


def draft_by_trial(starter: Starter, budget: Budget, train: Callable[..., Result]) -> Draft:
    """Nothing of the short runs is kept, and they never read the test data."""
    if (count := starter.write(budget).recipes) == 1:
        return starter.write(
            budget,
            trial="Trial: None was made, since only one recipe suits, or nothing can validate it.",
        )
    short, scores, found = replace(budget, minutes=_SHARE * budget.minutes), [], []
    with tempfile.TemporaryDirectory() as folder:
        store = {"tracking_uri": f"sqlite:///{folder}/mlflow.db"}
        changes = {"mlflow": store, "reports": {"pictures": False}, "test_data": None}
        for number in range(count):
            text = starter.write(budget, number, fitted_to=short).text
            experiment = load_experiment(yaml.safe_load(text) | changes)
            is_frozen = getattr(experiment.model, "freeze_backbone", False)
            name = "frozen features" if is_frozen else "fine-tuning"
            console.say(f"Trying {name}.")
            best = train(experiment, f"{folder}/{number}").best or {}
            scores.append(best["value"])
            found.append(f"{scores[-1]:.4g} with {name}")
    pick = min if experiment.task.lower_is_better(experiment.monitor) else max
    why = f"Trial: After short runs, {experiment.monitor} was {' and '.join(found)}."
    return starter.write(budget, scores.index(pick(scores)), trial=why)
