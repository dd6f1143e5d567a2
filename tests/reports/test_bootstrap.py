import numpy as np
import pytest
from scipy import sparse, stats
from sklearn import metrics

from dbx_lib.inference.records import ExampleRecords
from dbx_lib.reports import bootstrap
from dbx_lib.reports.bootstrap import Resampled, difference
from dbx_lib.tasks import Classification, Multilabel, Segmentation


def scored(truth, said, classes=2, groups=None):
    rows, is_right = np.arange(len(truth)), truth == said
    true, predicted = (
        sparse.csr_matrix((np.ones_like(rows), (rows, own)), (len(rows), classes))
        for own in (truth, said)
    )
    records = ExampleRecords(
        **dict.fromkeys(("positions", "identities", "files", "details", "confidences"), rows),
        groups=groups,
        totals=np.column_stack([2.0 - is_right, is_right, np.ones(len(rows))]),
        counts=sparse.hstack([true.multiply(predicted), true, predicted], "csr"),
    )
    tasks = Classification(), Multilabel(), Segmentation(num_classes=2)
    return Resampled(records, {n: m for t in tasks for n, m in t.headline_metrics(2).items()})


def with_hits(is_right, groups=None):
    truth = np.arange(len(is_right)) % 2
    return scored(truth, np.where(is_right, truth, 1 - truth), groups=groups)


@pytest.fixture
def random(monkeypatch):
    monkeypatch.setattr(bootstrap, "_MOST_DRAWS", 100)  # for the tests that repeat it often
    return np.random.RandomState(0)


def test_values_are_scikit_learns_and_an_interval_is_the_textbooks():
    random = np.random.RandomState(0)
    truth = random.randint(4, size=2000)
    said = np.where(random.rand(2000) < 0.6, truth, random.randint(4, size=2000))
    found = scored(truth, said, classes=5)
    for name, score in (("val_f1", metrics.f1_score), ("val_miou", metrics.jaccard_score)):
        assert found.estimate(name).value == pytest.approx(score(truth, said, average="macro"))
    wilson = stats.binomtest((truth == said).sum(), 2000).proportion_ci(method="wilson")
    assert found.estimate("val_accuracy")[1:] == pytest.approx(tuple(wilson), abs=0.003)
    recalls = found.by_class("recall")
    wilson = stats.binomtest(sum(said[truth == 1] == 1), sum(truth == 1)).proportion_ci()
    assert (recalls.low[1], recalls.high[1]) == pytest.approx(tuple(wilson), abs=0.006)
    assert np.isnan([part[4] for part in recalls]).all()
    assert scored(truth, said, classes=5).estimate("val_f1") == found.estimate("val_f1")


def test_little_data_gives_a_wide_interval_or_none():
    perfect = with_hits(np.ones(10, bool))
    wilson = stats.binomtest(5, 5).proportion_ci(method="wilson")
    assert perfect.by_class("recall").low == pytest.approx([wilson.low] * 2)
    for hits in (np.arange(30) < 20, np.ones(30, bool)):
        alone = with_hits(hits, groups=np.zeros(30, int))
        assert np.isnan(alone.estimate("val_accuracy")[1:]).all()
    few = difference(perfect, with_hits(np.arange(10) >= 5), "val_accuracy")
    assert (few.value, few.differing, few.is_clear) == (0.5, 5, False)


@pytest.mark.slow
@pytest.mark.parametrize(("metric", "count"), [("val_accuracy", 40), ("val_f1", 300)])
def test_equal_models_seldom_raise_a_false_alarm(random, metric, count):
    pairs = (map(with_hits, random.rand(2, count) < 0.8) for _ in range(300))
    assert 0.01 <= np.mean([difference(*pair, metric).is_clear for pair in pairs]) <= 0.075


def test_groups_widen_an_interval_and_keep_false_alarms_rare(random):
    groups, alarms = np.repeat(np.arange(12), 25), []
    for _ in range(120):
        hits = random.rand(2, 300) < random.beta(2, 1, (2, 12))[:, groups]
        both = ([with_hits(own, given) for own in hits] for given in (None, groups))
        alarms.append([difference(*pair, "val_accuracy").is_clear for pair in both])
    by_example, by_group = np.mean(alarms, axis=0)
    assert by_group <= 0.085 and by_example > 0.3
    narrow, wide = (with_hits(hits[0], own).by_class("recall") for own in (None, groups))
    assert (wide.high - wide.low > 1.5 * (narrow.high - narrow.low)).all()


def test_pairing_finds_a_lead_that_the_runs_own_intervals_hide(random):
    chances = random.rand(500)
    better, worse = with_hits(chances < 0.73), with_hits(chances < 0.7)
    assert better.estimate("val_accuracy").low < worse.estimate("val_accuracy").high
    lead = difference(better, worse, "val_accuracy")
    assert 0 < lead.low < lead.value == pytest.approx(np.mean(abs(chances - 0.715) < 0.015))
    assert difference(better, worse, "val_loss").high == pytest.approx(-lead.low)
    assert difference(better, worse, "val_accuracy", runs=5).low < lead.low
    assert difference(better, better, "val_f1").differing == 0


def test_a_class_that_is_only_predicted_is_in_no_draws_mean():
    truth = np.arange(400) % 2
    found = scored(truth, np.where(np.arange(400) < 40, 2, truth), classes=3)
    value, low, high = found.estimate("val_f1")
    assert value == pytest.approx(18 / 19) and 0.92 < low < value < high < 0.98
    assert np.isnan([part[2] for part in found.by_class("f1")]).all()
