"""The arithmetic of detection: matching and AP, the cells' assignment, suppression and seams."""

import numpy as np
import pytest
import tensorflow as tf

from dbx_lib.inference.records import stack_rows
from dbx_lib.portable.tiling import window_corners, window_starts
from dbx_lib.targets.boxes import PADDING, Boxes
from dbx_lib.tasks.cells import Cells
from dbx_lib.tasks.losses.base import Weighting
from dbx_lib.tasks.losses.boxes import BoxLoss
from dbx_lib.tasks.metrics.boxes import AveragePrecision
from dbx_lib.tasks.metrics.matching import OTHER, OUTCOME, Matches, Outcome, match
from dbx_lib.tasks.suppression import final_boxes, join_windows, sure_boxes
from tests.box_data import coco_scores

CLASSES = 4


def random_case(seed):
    """On a coarse grid with few scores, so that IoUs and scores tie. Class 3 has no label."""
    random, pictures = np.random.default_rng(seed), []

    def boxes(count, classes):
        starts = random.integers(0, 5, (count, 2))
        corners = np.hstack([starts, starts + random.integers(2, 6, (count, 2))]) / 16
        return np.column_stack([random.integers(classes, size=count), corners, np.ones(count)])

    for _ in range(12):
        labels = boxes(random.integers(7), CLASSES - 1)
        labels[:, 5] = random.random(len(labels)) > 0.2
        found = np.concatenate([boxes(random.integers(14), CLASSES), labels[::2], labels[::3]])
        found[:, 5] = random.integers(1, 8, len(found)) / 8
        pictures.append((found.astype(np.float32), labels.astype(np.float32)))
    return pictures


def rows_of(pictures):
    target = Boxes(num_classes=CLASSES)
    return stack_rows(
        [Matches(x[None], target.array(y)[None], target).rows.numpy() for x, y in pictures]
    )


def by_pycocotools(pictures):
    def entry(number, row):
        bbox = np.array([*row[1:3], *row[3:5] - row[1:3]], float).tolist()
        return {"image_id": number, "category_id": int(row[0]) + 1, "bbox": bbox, "area": 1}

    labels = [
        entry(n, x) | {"iscrowd": int(not x[5])} for n, (_, own) in enumerate(pictures) for x in own
    ]
    document = {
        "info": {},
        "images": [{"id": number} for number in range(len(pictures))],
        "categories": [{"id": number + 1, "name": str(number)} for number in range(CLASSES)],
        "annotations": [one | {"id": number} for number, one in enumerate(labels, 1)],
    }
    found = [
        entry(n, x) | {"score": float(x[5])} for n, (own, _) in enumerate(pictures) for x in own
    ]
    return coco_scores(document, found)


@pytest.mark.parametrize("seed", range(20))
def test_ap_is_that_of_pycocotools_with_crowds_and_ties(seed):
    values = AveragePrecision().values(rows_of(pictures := random_case(seed)))
    scores = {name: value for name, value in values.items() if name.startswith("ap")}
    assert scores == pytest.approx(by_pycocotools(pictures), abs=1e-9)


def test_a_draw_that_repeats_pictures_scores_as_those_pictures_would():
    random, pictures = np.random.default_rng(0), random_case(0)
    for found, _ in pictures:  # without ties, whose order a repeat would change
        found[:, 5] = random.random(len(found))
    weights = random.integers(3, size=len(pictures))
    repeated = [own for own, count in zip(pictures, weights, strict=True) for _ in range(count)]
    wanted = by_pycocotools(repeated)
    found = AveragePrecision("ap", CLASSES).weigher(rows_of(pictures))(weights)
    np.testing.assert_allclose(found, [wanted.get(f"ap_{n}", np.nan) for n in range(CLASSES)])


def test_each_error_is_named_and_the_threshold_parts_hits_from_errors():
    labels = np.array([[0, 0, 0, 2, 2, 1], [1, 4, 0, 6, 2, 1], [0, 0, 4, 4, 8, 0]]) / [
        1,
        8,
        8,
        8,
        8,
        1,
    ]
    said = {
        Outcome.HIT: [0, 0, 0, 2, 2, 0.9],
        Outcome.EXCUSED: [0, 1, 5, 2, 6, 0.8],
        Outcome.DUPLICATE: [0, 0, 0, 2, 1.5, 0.7],
        Outcome.CLASS: [0, 4, 0, 6, 2, 0.6],
        Outcome.PLACE: [1, 5, 0, 7, 2, 0.5],
        Outcome.BACKGROUND: [1, 6, 6, 8, 8, 0.4],
    }
    entries = match(found := np.array([*said.values()]) / [1, 8, 8, 8, 8, 1], labels)
    assert entries[3:, OUTCOME].tolist() == [*said] and entries[6, OTHER] == 1
    assert entries[:3, 5].tolist() == [0.9, 0, 0]
    values = AveragePrecision().values(rows_of([(found.astype(np.float32), labels)]))
    assert values["threshold_0"] == pytest.approx(0.85) and "threshold_1" not in values


def cells(levels=(16, 8, 4), classes=2):
    places = [
        ((x + 0.5) / n, (y + 0.5) / n, 1 / n, 1 / n)
        for n in levels
        for y in range(n)
        for x in range(n)
    ]
    places = np.array(places, np.float32)
    boxes = np.hstack([places[:, :2] - places[:, 2:], places[:, :2] + places[:, 2:]])
    return np.hstack([boxes, places, np.zeros((len(places), classes), np.float32)])


def test_every_box_has_cells_whatever_its_size_and_shape():
    random = np.random.default_rng(0)
    sides = np.exp(random.uniform(np.log(0.004), 0, (500, 2)))
    starts = random.random((500, 2)) * (1 - sides)
    labels = np.column_stack([np.zeros(500), starts, starts + sides, np.ones(500)])[:, None]
    assigned = Cells(np.stack([cells()] * 500), labels.astype(np.float32)).assigned
    np.testing.assert_allclose(np.sum(assigned.shares, axis=1), 1, rtol=1e-5)
    finest = np.sum(assigned.is_positive[:, :256], axis=1) / np.sum(assigned.is_positive, axis=1)
    assert (finest[sides.max(axis=1) < 0.2] == 1).all() and not finest[
        sides.min(axis=1) > 0.6
    ].any()


def test_the_loss_is_each_pictures_own_and_spares_what_is_ignored_or_skipped():
    box, crowd = [1, 0.25, 0.25, 0.5, 0.75, 1], [0, 0, 0, 1, 1, 0]
    labels = np.array([[box, PADDING], [box, crowd], [PADDING] * 2, [[np.nan] * 6] * 2], np.float32)
    logits, loss = tf.constant(np.stack([cells()] * 4)), BoxLoss()
    with tf.GradientTape() as tape:
        tape.watch(logits)
        sums = loss.sums(Cells(logits, labels), Weighting())
    pulls = tape.gradient(sums, logits).numpy()
    alone = [loss.sums(Cells(logits[:1], own[None]), Weighting())[0] for own in labels]
    np.testing.assert_allclose(sums, alone, rtol=1e-6)
    assert loss.counts(labels).numpy().tolist() == [1, 1, 1, 0] and sums[3] == 0
    assert pulls[0, :, 8].all() and not pulls[1, :, 8].any() and not pulls[3].any()
    assert (pulls[2, :, 8:] > 0).all() and not pulls[2, :, :8].any()
    compiled = tf.function(lambda x: loss.sums(Cells(x, labels), Weighting()), jit_compile=True)
    np.testing.assert_allclose(compiled(logits), sums, rtol=1e-5)


def test_suppression_is_by_class_and_thresholds_leave_the_rest_in_order():
    logits = np.full((1, 4, 10), -20, np.float32)
    logits[0, :, :4] = [[0, 0, 0.5, 0.5], [0, 0, 0.5, 0.45], [0.6, 0.6, 1.2, 1], [1.1, 0, 1.2, 1]]
    logits[0, :, 8:] = [[3, -20], [2, 1], [0, -20], [5, 5]]
    found = final_boxes(tf.constant(logits), 0.6, 5)
    bottom = np.average([0.5, 0.45], weights=[2 * 0.9526**2, 0.8808**2])  # within a class alone
    wanted = [
        [0, 0, 0, 0.5, bottom, 0.9526],
        [1, 0, 0, 0.5, 0.45, 0.7311],
        [0, 0.6, 0.6, 1, 1, 0.5],
    ]
    np.testing.assert_allclose(found[0], [*wanted, PADDING, PADDING], atol=1e-4)
    np.testing.assert_allclose(
        sure_boxes(found, [0.4, 0.8])[0, :3], [*wanted[::2], PADDING], atol=1e-4
    )


@pytest.mark.parametrize("seed", range(5))
def test_an_object_on_a_seam_is_found_once_and_whole(seed):
    """Each window reports whatever part of an object it sees, and is surest of the least."""
    random, size, window = np.random.default_rng(seed), (300, 410), (96, 96)
    starts = np.array([(x, y) for x in range(0, 370, 45) for y in range(0, 260, 45)], float)
    starts += random.uniform(0, 14, starts.shape)
    objects = np.hstack([starts, starts + random.uniform(4, 20, starts.shape)])
    found = []
    for top, left in window_corners(size, window, 1 / 3):
        parts = ((objects - [left, top] * 2) / 96).clip(0, 1)
        areas = (parts[:, 2:] - parts[:, :2]).prod(axis=1)
        rows = np.column_stack([areas * 0, parts, 1 - areas])
        found.append(np.where(areas[:, None] > 0, rows, PADDING))
    corners = [window_starts(length, 96, 1 / 3) for length in size]
    joined = join_windows(np.array(found, np.float32), corners, window, size).numpy()
    boxes = joined[:, 1:5] * (size[::-1] * 2)
    np.testing.assert_allclose(
        boxes[boxes[:, 0].argsort()], objects[objects[:, 0].argsort()], atol=1e-3
    )
