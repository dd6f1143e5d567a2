"""What a search may vary, and Optuna's choice for the next trial."""

import json
import math
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from dbx_lib import extras
from dbx_lib.config.document import map_text, parse_value
from dbx_lib.config.schema import Positive, Settings, convert, to_plain
from dbx_lib.errors import InputError
from dbx_lib.experiment.definition import HOLD_OUT_KEYS
from dbx_lib.redaction import redact_setting

if TYPE_CHECKING:
    from optuna.distributions import BaseDistribution

_EXAMPLE = "optimizer.learning_rate={low: 1e-4, high: 1e-1, log: true}"
_RANDOM_TRIALS = 5


@dataclass(frozen=True, kw_only=True)
class Range(Settings):
    low: float
    high: float
    log: bool = False
    step: Positive | None = None

    def check(self) -> None:
        if self.low >= self.high:
            raise InputError(f"low ({self.low:g}) must be less than high ({self.high:g}).")
        if self.log and (self.low <= 0 or self.step):
            raise InputError("log needs a low that is more than 0, and takes no step.")


@dataclass(frozen=True, kw_only=True)
class StoredRange(Range):
    whole: bool  # whether the key takes only whole numbers


Space = dict[str, list[Any] | StoredRange]  # by dotted key, its choices or its range
# By dotted key, a number. A choice is its place in the list, so that it may be any value.
Point = dict[str, Any]


def as_overrides(settings: Mapping[str, object]) -> list[str]:
    return [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in settings.items()]


def read_space(
    search: Mapping[str, Any] | Sequence[str], load: Callable[[list[str]], object]
) -> Space:
    """`load` applies overrides to the experiment: that shows which keys exist and are whole."""
    given = dict(to_plain(search)) if isinstance(search, Mapping) else dict(map(_parse, search))
    if not given:
        raise InputError(f"There is nothing to search. Add a key, such as --search '{_EXAMPLE}'.")

    def refusal(key: str, value: object) -> InputError | None:
        try:
            load(as_overrides({key: value}))
        except InputError as error:
            return error
        return None

    space: Space = {}
    for key, values in given.items():
        if key.split(".")[0] in ("monitor", "mlflow", "validation_data", *HOLD_OUT_KEYS):
            raise InputError(f"Trials that differ in {key} cannot be compared. Leave it out.")
        if isinstance(values, Mapping):
            span = convert(values, Range, f"search.{key}")
            are_whole = all(n % 1 == 0 for n in (span.low, span.high, span.step or 1))
            is_whole = are_whole and refusal(key, span.low + 0.5) is not None
            space[key], values = StoredRange(**vars(span), whole=is_whole), [span.low, span.high]
        elif isinstance(values, list | tuple) and values:
            space[key] = json.loads(json.dumps(values, default=_refuse_object))
            if map_text(space[key], redact_setting) != space[key]:
                raise InputError(f"A choice of {key} has a secret, which would be stored. Drop it.")
        else:
            raise InputError(
                f"search.{key} is {values!r}. List choices, such as [16, 32], or give a range, "
                f"such as {_EXAMPLE}."
            )
        if all(errors := [refusal(key, value) for value in values]):
            raise InputError(f"No value of search.{key} fits the experiment. {errors[0]}")
    return space


def _parse(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"Cannot search '{text}'. Write it as '{_EXAMPLE}'.")
    return key.strip(), map_text(parse_value(value, text), _as_number)


def _as_number(text: str) -> str | float:
    """Such as `1e-3` and `0.10`, which the parser leaves as text."""
    return float(text) if re.fullmatch(r"-?\d*(\.\d+|\d(\.\d*)?e[-+]?\d+)", text) else text


def _refuse_object(value: object) -> None:
    raise InputError(
        f"A search's choices are stored, so {value!r} cannot be one. Use plain values."
    )


def settings_of(space: Space, point: Point) -> dict[str, Any]:
    """The experiment's values at that point, by dotted key."""
    return {k: own[v] if isinstance(own := space[k], list) else v for k, v in point.items()}


def suggest_point(
    space: Space, earlier: Sequence[tuple[Point, float | None]], seed: int
) -> Point | None:
    """From the earlier points and their scores alone, so a search that was killed goes on alike.

    A failed trial has no score, and counts as the worst. None if every combination has been tried.
    """
    extras.require("optuna")
    import optuna

    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        kinds = {key: _distribution(values) for key, values in space.items()}
        tried = [point for point, _ in earlier]
        if len(tried) >= math.prod(map(_count, space.values())):
            return None
        # Hashed, because the first draws of the seeds 0 to 3 lie close together.
        seed = zlib.crc32(f"{seed}/{len(earlier)}".encode())
        # Key by key, on every Optuna: the joint model that is the newer default needs more trials.
        sampler = optuna.samplers.TPESampler(
            n_startup_trials=_RANDOM_TRIALS, seed=seed, multivariate=False
        )
        study = optuna.create_study(direction="maximize", sampler=sampler)
        for point, score in earlier:
            value = -math.inf if score is None else score
            study.add_trial(
                optuna.trial.create_trial(params=point, distributions=kinds, value=value)
            )
        while (point := study.ask(kinds).params) in tried:  # a repeat would give the same run
            study.sampler = optuna.samplers.RandomSampler(seed := (seed + 1) % 2**32)
        return dict(point)
    finally:
        optuna.logging.set_verbosity(level)


def _distribution(values: list[Any] | StoredRange) -> "BaseDistribution":
    from optuna import distributions

    if isinstance(values, list):
        return distributions.CategoricalDistribution(list(range(len(values))))
    if values.whole:
        step = int(values.step or 1)
        return distributions.IntDistribution(int(values.low), int(values.high), values.log, step)
    return distributions.FloatDistribution(values.low, values.high, values.log, values.step)


def _count(values: list[Any] | StoredRange) -> float:
    if isinstance(values, list):
        return len(values)
    step = values.step or (1 if values.whole else 0)
    return int((values.high - values.low) / step + 1e-9) + 1 if step else math.inf
