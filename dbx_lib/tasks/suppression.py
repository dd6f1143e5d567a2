"""From a detector's cells to final boxes. It is TensorFlow, so that every export can hold it.

Boxes are rows as in `targets.boxes`, the surest first, and padded.
"""

from collections.abc import Sequence

from dbx_lib.targets.boxes import CLASS, CORNERS, PADDING, SCORE
from dbx_lib.tasks.cells import split_cells
from dbx_lib.tasks.tensors import Tensor, tf

LEAST_SCORE = 0.001
_CANDIDATES = 20  # for each box that may be found
_FULL_VOTE = 0.4  # of the way from the suppression's IoU to 1
_MOST_VOTES = 2**23  # of a picture: its boxes times the candidates that are asked
_SEAM_IOU = 0.5  # two windows may each see only most of an object
_CUT_WORTH = 0.7  # of the score of a box that ends at a seam, so that a whole one wins
_SEAM_SLACK = 1 / 32  # of a window, so that a centre on the border between two is lost by neither


def _blanked(rows: Tensor, is_kept: Tensor) -> Tensor:
    kept = tf.cast(is_kept, tf.float32)[..., None]
    return rows * kept + (1 - kept) * tf.constant(PADDING, tf.float32)


def suppress(rows: Tensor, iou: float, most: Tensor) -> Tensor:
    """Of one picture's boxes, those that no surer one of their class overlaps by more."""
    apart = rows[:, CORNERS] + 2 * rows[:, CLASS, None]
    kept, scores = tf.image.non_max_suppression_with_scores(
        apart, rows[:, SCORE], most, iou, LEAST_SCORE
    )
    return _blanked(tf.gather(rows, kept), scores > 0)  # TFLite fills them up to `most`


def _voted(kept: Tensor, voters: Tensor, iou: float) -> Tensor:
    """Each box becomes a mean with those that it suppressed (Gidaris and Komodakis, 2015).

    A vote grows smoothly with the overlap, so that rounding hardly moves the result.
    """
    own, others = tf.split(kept, len(PADDING), 1), tf.split(tf.transpose(voters), len(PADDING))
    width, height = (
        tf.nn.relu(tf.minimum(own[n + 2], others[n + 2]) - tf.maximum(own[n], others[n]))
        for n in (1, 2)
    )
    shared = width * height * tf.cast(own[CLASS] == others[CLASS], tf.float32)
    both = sum((x[3] - x[1]) * (x[4] - x[2]) for x in (own, others))
    beyond = shared / tf.maximum(both - shared, 1e-12) - iou
    votes = tf.clip_by_value(beyond / (_FULL_VOTE * (1 - iou) + 1e-6), 0, 1)
    votes *= tf.square(others[SCORE])
    weight = tf.square(own[SCORE]) + 1e-12  # a vote more, since it may be no voter
    corners = tf.matmul(votes, voters[:, CORNERS]) + weight * kept[:, CORNERS]
    corners /= tf.reduce_sum(votes, axis=1, keepdims=True) + weight
    return tf.concat([own[CLASS], tf.minimum(corners, 1), own[SCORE]], axis=1)


def final_boxes(logits: Tensor, iou: float, most: int) -> Tensor:
    """Shaped (pictures, `most`, 6)."""
    corners, _, scores = split_cells(logits)
    cells, classes = scores.shape[1:]
    scores = tf.reshape(scores, [-1, cells * classes])
    scores, places = tf.math.top_k(scores, min(cells * classes, _CANDIDATES * most))
    corners = tf.clip_by_value(corners, 0, 1)
    padding = tf.constant([PADDING] * most, tf.float32)

    def of_picture(own: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        cell = own[1] // classes
        boxes, kinds = tf.gather(own[0], cell), tf.cast(own[1] - cell * classes, tf.float32)
        has_area = tf.reduce_min(boxes[:, 2:] - boxes[:, :2], axis=1) > 0
        chances = tf.sigmoid(own[2]) * tf.cast(has_area, tf.float32)
        rows = tf.concat([kinds[:, None], boxes, chances[:, None]], axis=1)
        filled = tf.concat([suppress(rows, iou, most), padding], axis=0)
        return _voted(tf.reshape(filled[:most], padding.shape), rows[: _MOST_VOTES // most], iou)

    kind = tf.TensorSpec(padding.shape, tf.float32)
    return tf.map_fn(of_picture, (corners, places, scores), fn_output_signature=kind)


def sure_boxes(found: Tensor, thresholds: Sequence[float]) -> Tensor:
    """Only those that reach their class's threshold."""
    least = tf.gather(thresholds, tf.cast(tf.maximum(found[..., CLASS], 0), tf.int32))
    found = _blanked(found, (found[..., SCORE] >= least) & (found[..., CLASS] >= 0))
    _, order = tf.math.top_k(found[..., SCORE], tf.shape(found)[1])
    return tf.gather(found, order, batch_dims=1)


def join_windows(
    found: Tensor, starts: Sequence[Tensor], window: Sequence[int], size: Tensor
) -> Tensor:
    """One picture's boxes, from those of its windows, row by row. `starts` are tops and lefts.

    A box is taken from the window in which its centre is furthest from the edges. There an object
    is whole if it is no larger than the overlap, and the pieces that others see are left out.
    """
    grid = tf.reshape(found, [tf.size(starts[0]), tf.size(starts[1]), -1, len(PADDING)])
    columns, is_kept = tf.unstack(grid, axis=-1), grid[..., CLASS] >= 0
    is_cut = tf.zeros_like(is_kept)
    for axis, (first, last) in enumerate(((2, 4), (1, 3))):
        own, side = tf.cast(starts[axis], tf.float32), window[axis]
        length = tf.cast(size[axis], tf.float32)
        shape, borders = [1] * axis + [-1] + [1] * (2 - axis), (own[:-1] + own[1:] + side) / 2
        is_cut |= (columns[first] < _SEAM_SLACK) & tf.reshape(own > 0, shape)
        is_cut |= (columns[last] > 1 - _SEAM_SLACK) & tf.reshape(own + side < length, shape)
        for column in (first, last):
            columns[column] = tf.minimum(tf.reshape(own, shape) + side * columns[column], length)
        centres, slack = (columns[first] + columns[last]) / 2, _SEAM_SLACK * side
        is_kept &= centres >= tf.reshape(tf.concat([[0.0], borders - slack], 0), shape)
        is_kept &= centres <= tf.reshape(tf.concat([borders + slack, [length]], 0), shape)
        is_kept &= columns[last] > columns[first]
        columns[first], columns[last] = columns[first] / length, columns[last] / length
    columns[SCORE] *= tf.where(is_cut, _CUT_WORTH, 1.0)
    return merge(tf.boolean_mask(tf.stack(columns, axis=-1), is_kept))


def merge(rows: Tensor) -> Tensor:
    """Several views' boxes of one picture, with each object once."""
    return suppress(rows, _SEAM_IOU, tf.shape(rows)[0])
