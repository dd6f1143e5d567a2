"""Judges each label by a linear model on the embeddings that has never seen that example.

Only the examples that are trained on teach the model, so that no validation or test label has a
say in what is left out of training. cleanlab turns its probabilities into scores and verdicts.
"""

import warnings
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from dbx_lib.specs import IGNORED

if TYPE_CHECKING:
    from sklearn.linear_model import LogisticRegression

FOLDS = 5
FEWEST = 5  # training examples of a class, below which its labels are not judged
_PENALTIES = (0.1, 0.3, 1, 3, 10, 30, 100)  # scikit-learn's C, the strongest first
_TRIED_EXAMPLES = 2000  # enough to choose a penalty by
_SLACK = 1.1  # a loss within this factor of the best is nearly as good
# cleanlab doubts some examples that are only hard, and spares some that are plainly wrong. So the
# suggestion must lead the label, in log odds, by the model's usual lead, or if cleanlab doubts it
# by this share of that. The usual lead shrinks as more labels are wrong.
_LEAST_LEAD = 0.7

_Fold = tuple[np.ndarray, np.ndarray]  # the places to learn from, and those to judge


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


def _folds(labels: np.ndarray, groups: np.ndarray) -> list[_Fold]:
    """No group is split, so a single group gives no folds."""
    # StratifiedGroupKFold would serve both cases, but it takes seconds for every 10,000 groups,
    # and `judge_sets` needs folds for each class.
    from sklearn.model_selection import GroupKFold, StratifiedKFold

    _, firsts, numbers = np.unique(groups, return_index=True, return_inverse=True)
    if len(firsts) > len(groups) / 2 and np.bincount(labels[firsts]).max() >= FOLDS:
        # Most groups are single examples, so each class can be spread evenly.
        splitter = StratifiedKFold(FOLDS, shuffle=True, random_state=0)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of a class with fewer groups than folds
            are_held = [np.isin(numbers, own) for _, own in splitter.split(firsts, labels[firsts])]
        return [(np.flatnonzero(~is_held), np.flatnonzero(is_held)) for is_held in are_held]
    if len(firsts) < 2:
        return []
    # GroupKFold deals equal groups in turn, so classes that take turns could get a fold each.
    shuffled = np.random.RandomState(0).permutation(len(firsts))[numbers]
    return list(GroupKFold(min(FOLDS, len(firsts))).split(labels, groups=shuffled))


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
    vectors: np.ndarray, rows: np.ndarray, labels: np.ndarray, folds: list[_Fold]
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


def _probe() -> "LogisticRegression":
    from sklearn.linear_model import LogisticRegression

    # Balanced, or every example of a rare class would look wrong.
    return LogisticRegression(class_weight="balanced", warm_start=True, max_iter=200)


def _fit(
    model: "LogisticRegression", penalty: float, vectors: np.ndarray, labels: np.ndarray
) -> "LogisticRegression":
    from sklearn.exceptions import ConvergenceWarning

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # a ranking needs no last digits
        return model.set_params(C=penalty).fit(vectors, labels)
