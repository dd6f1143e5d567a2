"""Judges each label by a linear model on the embeddings that has never seen that example.

Only the examples that are trained on teach the model, so that no validation or test label has a
say in what is left out of training. cleanlab turns its probabilities into scores and verdicts.
"""

import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from dbx_lib.data.first_holdout import first_hold_out
from dbx_lib.specs import IGNORED

FOLDS = 5
FEWEST = 5  # training examples of a class, below which its labels are not judged
_PENALTIES = (0.1, 0.3, 1, 3, 10, 30, 100)  # scikit-learn's C, the strongest first
_TRIED_EXAMPLES, _SLACK = 2000, 1.1
# cleanlab doubts some examples that are only hard, and spares some that are plainly wrong. So the
# suggestion must lead the label, in log odds, by the model's usual lead, or if cleanlab doubts it
# by this share of that. The usual lead shrinks as more labels are wrong.
_LEAST_LEAD = 0.7


class Verdicts(NamedTuple):
    scores: np.ndarray  # from 0 to 1, the higher the more suspect; NaN where not judged
    suggested: np.ndarray  # shaped like the labels
    are_wrong: np.ndarray
    agreement: float | None = None  # the share of judged labels that the model would have given

    @classmethod
    def unjudged(cls, labels: np.ndarray) -> "Verdicts":
        return cls(np.full(len(labels), np.nan), labels.copy(), np.zeros(len(labels), bool))


def judge_classes(
    vectors: np.ndarray, labels: np.ndarray, trained: np.ndarray, groups: np.ndarray
) -> Verdicts:
    """`trained` says which examples are trained on. A group is never split between folds."""
    from cleanlab import filter, rank

    classes, counts = np.unique(labels[trained], return_counts=True)
    found, classes = Verdicts.unjudged(labels), classes[(counts >= FEWEST) & (classes != IGNORED)]
    judged = np.flatnonzero(np.isin(labels, classes))
    if len(classes) < 2:
        return found
    given = np.searchsorted(classes, labels[judged])
    chances = _out_of_fold(vectors, judged, given, trained[judged], groups[judged])
    is_known = ~np.isnan(chances[:, 0])
    judged, given, chances = judged[is_known], given[is_known], chances[is_known]
    if len(np.unique(given)) < 2:
        return found
    quality = rank.get_label_quality_scores(given, chances, method="self_confidence")
    found.scores[judged] = 1 - quality
    found.suggested[judged] = classes[chances.argmax(axis=1)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of classes with few examples
        are_doubted = filter.find_label_issues(given, chances, n_jobs=1)
    second, best, own = np.log(np.maximum([*np.partition(chances, -2)[:, -2:].T, quality], 1e-12))
    least = np.where(are_doubted, _LEAST_LEAD, 1) * np.median(best - second)
    found.are_wrong[judged] = best - own > least
    return found._replace(agreement=float(np.mean(found.suggested[judged] == labels[judged])))


def judge_sets(
    vectors: np.ndarray, labels: np.ndarray, trained: np.ndarray, groups: np.ndarray
) -> Verdicts:
    """Each class is a yes or no of its own. An example is as suspect as its worst answer."""
    found, agreements = Verdicts.unjudged(labels), []
    for place, answers in enumerate(labels.T):
        own = judge_classes(vectors, answers, trained, groups)
        np.fmax(found.scores, own.scores, out=found.scores)
        found.suggested[own.are_wrong, place] = own.suggested[own.are_wrong]
        found.are_wrong[own.are_wrong] = True
        agreements += [] if own.agreement is None else [own.agreement]
    return found._replace(agreement=float(np.mean(agreements)) if agreements else None)


def _folds(labels: np.ndarray, groups: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Places to learn from, and to judge."""
    from sklearn.model_selection import StratifiedKFold

    _, firsts, numbers = np.unique(groups, return_index=True, return_inverse=True)
    if len(firsts) > len(groups) / 2 and np.bincount(labels[firsts]).max() >= FOLDS:
        # Most groups are single examples, so each class can be spread evenly.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of a class with fewer groups than folds
            dealt = [
                *StratifiedKFold(FOLDS, shuffle=True, random_state=0).split(firsts, labels[firsts])
            ]
        for _, held in dealt:
            is_held = np.isin(numbers, held)
            yield np.flatnonzero(~is_held), np.flatnonzero(is_held)
    elif (count := min(FOLDS, len(firsts))) > 1:
        for fold in range(count):
            is_held = first_hold_out(len(labels), 1 / count, fold, numbers)
            yield np.flatnonzero(~is_held), np.flatnonzero(is_held)


def _out_of_fold(
    vectors: np.ndarray,
    rows: np.ndarray,
    labels: np.ndarray,
    trained: np.ndarray,
    groups: np.ndarray,
) -> np.ndarray:
    """Probabilities for those `rows`; NaN where the other folds have nothing of the class."""
    own, others = np.flatnonzero(trained), np.flatnonzero(~trained)
    folds = [(own[learn], own[held]) for learn, held in _folds(labels[own], groups[own])]
    folds = [(learn, held) for learn, held in folds if len(np.unique(labels[learn])) > 1]
    chances = np.full((len(labels), labels.max() + 1), np.nan, np.float32)
    if not folds:
        return chances
    penalty = _choose_penalty(vectors, rows, labels, folds)
    chances[others] = 0
    for learn, held in folds:
        model = _fit(_probe(), penalty, vectors[rows[learn]], labels[learn])
        held = held[np.isin(labels[held], model.classes_)]
        chances[held] = 0
        for places, weight in ((held, 1), (others, 1 / len(folds))):
            if len(places):
                found = model.predict_proba(vectors[rows[places]])
                chances[np.ix_(places, model.classes_)] += weight * found
    return chances


def _choose_penalty(
    vectors: np.ndarray,
    rows: np.ndarray,
    labels: np.ndarray,
    folds: list[tuple[np.ndarray, np.ndarray]],
) -> float:
    """The strongest that predicts nearly as well as the best, since it learns fewer mistakes."""
    losses, tried = np.zeros(len(_PENALTIES)), 0
    for learn, held in folds:
        model, known = _probe(), vectors[rows[learn]]
        if not len(held := held[np.isin(labels[held], labels[learn])]):
            continue
        for place, penalty in enumerate(_PENALTIES):
            chances = _fit(model, penalty, known, labels[learn]).predict_proba(vectors[rows[held]])
            given = chances[np.arange(len(held)), np.searchsorted(model.classes_, labels[held])]
            losses[place] -= np.log(np.maximum(given, 1e-6)).sum()
        if (tried := tried + len(held)) >= _TRIED_EXAMPLES:
            break
    return _PENALTIES[int(np.argmax(losses <= _SLACK * losses.min()))]


def _probe() -> Any:
    from sklearn.linear_model import LogisticRegression

    # Balanced, or every example of a rare class would look wrong.
    return LogisticRegression(class_weight="balanced", warm_start=True, max_iter=200)


def _fit(model: Any, penalty: float, vectors: np.ndarray, labels: np.ndarray) -> Any:
    from sklearn.exceptions import ConvergenceWarning

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # a ranking needs no last digits
        return model.set_params(C=penalty).fit(vectors, labels)
