"""What every task in `AnyTask` that has classes must do."""

import numpy as np
import pytest
import tensorflow as tf

from dbx_lib.config.schema import convert, to_plain
from dbx_lib.errors import InputError
from dbx_lib.portable.predictions import NAME_SEPARATOR, TYPES
from dbx_lib.tasks import AnyTask

NAMES = list("abcdefg")


def test_a_task_is_read_back_and_takes_class_names(task):
    assert convert(to_plain(task), AnyTask, "task") == task
    named = convert({"type": task.type, "class_names": ["b", "a", "c"]}, AnyTask, "task")
    assert (named.target.num_classes, named.target.class_names) == (3, ("b", "a", "c"))
    for keys, message in [
        ({"class_names": ["a", "a"]}, "has 'a' twice"),
        ({"class_names": ["a"]}, "two or more names"),
        ({"class_names": ["a", "b"], "num_classes": 3}, "2 names, but num_classes is 3"),
    ]:
        with pytest.raises(InputError, match=message):
            convert({"type": task.type} | keys, AnyTask, "task")


def test_scores_agree_with_the_target_and_with_one_another(task, logits, labels):
    scores, truth = task.scores(logits, labels), task.target.dense(labels)
    np.testing.assert_array_equal(scores.by_class()[1], truth)
    assert scores.decisions.shape == scores.cross_entropies().shape == labels.shape
    said = task.target.dense(np.where(labels >= 0, scores.decisions, -1))
    counts = [part.reshape(-1, len(NAMES)).sum(0) for part in (truth & said, truth, said)]
    np.testing.assert_array_equal(scores.class_counts(), counts)
    sure = task.scores(np.where(truth, 30, -30).astype(np.float32), labels)
    np.testing.assert_array_equal(sure.is_right, labels >= 0)
    assert np.max(sure.cross_entropies()) < 1e-6 < np.min(scores.cross_entropies()[labels >= 0])


def test_extreme_half_precision_logits_give_a_finite_loss(task, labels):
    wrong = np.where(task.target.dense(labels), -60000, 60000).astype(np.float16)
    losses = task.scores(wrong, labels).cross_entropies().numpy()[labels >= 0]
    assert np.isfinite(losses).all() and losses.min() >= 60000


def test_several_views_average_probabilities(task, logits):
    chances = task.scores.probabilities
    mean = task.scores.mean_of(logits[0], logits[1], 0.25)
    expected = 0.75 * chances(logits[0]) + 0.25 * chances(logits[1])
    np.testing.assert_allclose(chances(mean), expected, atol=1e-6)


def test_a_prediction_fills_every_outlet_and_agrees_with_the_saved_model(task, logits):
    prediction = task.prediction(NAMES, top_k=3)
    served = task.served(tf.constant(logits), tf.constant(NAMES))
    for number, own in enumerate(logits):
        fields = prediction.fields(own)
        assert {*prediction.table_columns, *prediction.served_columns} <= {*fields} <= {*TYPES}
        assert len(prediction.sheet_cells(fields)) == len(prediction.sheet_titles())
        for name, values in served.items():
            found, wanted = (
                values.numpy()[number],
                fields[{"mask": "predicted_mask"}.get(name, name)],
            )
            if isinstance(found, bytes):
                assert found.decode() == NAME_SEPARATOR.join(wanted)
            else:
                np.testing.assert_allclose(found, wanted, atol=1e-6)


def test_a_label_is_shown_as_words_or_as_a_mask(task, labels):
    shown = task.show(labels[0], NAMES)
    if task.target.per_pixel:
        np.testing.assert_array_equal(shown, labels[0])
    else:
        assert shown.split(", ") == list(np.compress(task.target.dense(labels[0]), NAMES))
