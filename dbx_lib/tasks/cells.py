"""A detector's cells beside the labelled boxes: which cell should find which, and at what loss.

A model gives a row for each cell: the corners of its box, its own centre and its own sides, all as
shares of the picture's sides, and then a logit for each class.
"""

from functools import cached_property
from typing import NamedTuple

from dbx_lib.targets import Target
from dbx_lib.targets.boxes import CLASS, CORNERS, PADDING, SCORE
from dbx_lib.tasks.scores import Outputs
from dbx_lib.tasks.tensors import Tensor, tf

# A box goes to the levels on which it is so many cells wide. One that is narrower than the first
# end on every level counts as that wide on the finest, and likewise for the second.
_FITTING, _AT_THE_ENDS = (3.0, 9.0), (4.0, 6.0)
_CENTRAL = 0.3  # of a box's side, either way from its centre
_CELLS_OF_A_BOX = 10  # about
_TINY = 1e-12


def split_cells(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Their boxes, their own places, and their classes' logits."""
    return logits[..., :4], logits[..., 4:8], logits[..., 8:]


def count_boxes(labels: Tensor) -> Tensor:
    """For each example, those that are not ignored."""
    return tf.reduce_sum(tf.cast(labels[..., SCORE] > 0, tf.float32), axis=1)


def is_labelled(labels: Tensor) -> Tensor:
    """For each example: 0 if it was skipped."""
    return tf.cast(tf.math.is_finite(labels[:, 0, CLASS]), tf.float32)


def _area(starts: Tensor, ends: Tensor) -> Tensor:
    sides = tf.nn.relu(ends - starts)
    return sides[..., 0] * sides[..., 1]


class Assigned(NamedTuple):
    """For each cell."""

    boxes: Tensor  # the row of the labels that it should find; any, where it should find none
    is_positive: Tensor
    shares: Tensor  # one over the cells that share its box, or 0
    is_excused: Tensor  # by class: whether it lies in an area that is ignored


class Cells(Outputs):
    """The labels alone decide the assignment, so that rounding cannot change it."""

    def __init__(self, logits: Tensor, labels: Tensor, target: Target | None = None) -> None:
        padding = tf.constant(PADDING, tf.float32)
        super().__init__(logits, tf.where(tf.math.is_finite(labels), labels, padding))
        self._is_labelled = is_labelled(labels)
        self._boxes, places, self._logits = split_cells(self.logits)
        self._places, self.classes = tf.stop_gradient(places[:1]), self._logits.shape[-1]

    @cached_property
    def assigned(self) -> Assigned:
        """A box's central cells, on the levels that suit its size. The nearest centre wins."""
        x, y, cell_width, cell_height = tf.unstack(self._places[:, :, None], axis=-1)
        left, top, right, bottom = tf.unstack(self.labels[:, None, :, CORNERS], axis=-1)
        width, height, cell = right - left, bottom - top, tf.sqrt(cell_width * cell_height)
        ends = _AT_THE_ENDS[0] * tf.reduce_min(cell), _AT_THE_ENDS[1] * tf.reduce_max(cell)
        span = tf.minimum(tf.maximum(tf.sqrt(width * height), ends[0]), ends[1]) / cell
        # Just over half a cell, so that even the least box has its nearest.
        across = tf.abs(x - (left + right) / 2) / tf.maximum(_CENTRAL * width, 0.501 * cell_width)
        down = tf.abs(y - (top + bottom) / 2) / tf.maximum(_CENTRAL * height, 0.501 * cell_height)
        is_object = self.labels[:, None, :, SCORE] > 0
        fits = (tf.maximum(across, down) <= 1) & (span >= _FITTING[0]) & (span < _FITTING[1])
        distances = tf.where(fits & is_object, across**2 + down**2, 3.0)
        nearest = tf.argmin(distances, axis=2)
        is_positive = tf.cast(tf.reduce_min(distances, axis=2) < 3, tf.float32)
        taken = tf.one_hot(nearest, tf.shape(self.labels)[1]) * is_positive[..., None]
        sharing = tf.gather(tf.reduce_sum(taken, axis=1), nearest, batch_dims=1)
        is_inside = (x >= left) & (x < right) & (y >= top) & (y < bottom) & ~is_object
        classes = tf.one_hot(tf.cast(self.labels[..., CLASS], tf.int64), self.classes)
        return Assigned(
            boxes=tf.gather(self.labels, nearest, batch_dims=1),
            is_positive=is_positive,
            shares=is_positive / tf.maximum(sharing, 1),
            is_excused=tf.matmul(tf.cast(is_inside, tf.float32), classes) > 0,
        )

    @cached_property
    def overlaps(self) -> tuple[Tensor, Tensor]:
        """Of each cell's box with its labelled one: the IoU, and the GIoU (Rezatofighi, 2019)."""
        said, true = (
            tf.split(x, 2, axis=-1) for x in (self._boxes, self.assigned.boxes[..., CORNERS])
        )
        shared = _area(tf.maximum(said[0], true[0]), tf.minimum(said[1], true[1]))
        union = _area(*said) + _area(*true) - shared + _TINY
        hull = _area(tf.minimum(said[0], true[0]), tf.maximum(said[1], true[1])) + _TINY
        return shared / union, shared / union - (hull - union) / hull

    def class_losses(self) -> Tensor:
        """The quality focal loss (Li et al., 2020): a cell's score should be its box's IoU."""
        assigned = self.assigned
        own = tf.one_hot(tf.cast(assigned.boxes[..., CLASS], tf.int64), self.classes)
        own *= assigned.is_positive[..., None]
        wanted = own * tf.stop_gradient(self.overlaps[0])[..., None]
        losses = tf.nn.sigmoid_cross_entropy_with_logits(wanted, self._logits)
        losses *= tf.square(tf.sigmoid(self._logits) - wanted)
        losses = tf.where(assigned.is_excused & (own == 0), 0.0, losses)
        # Or a small box, which has few cells, would be learned long after the large ones.
        weights = own * assigned.shares[..., None] + (1 - own) / _CELLS_OF_A_BOX
        return losses * weights * self._is_labelled[:, None, None]

    def box_losses(self) -> Tensor:
        """Each box counts alike, however many cells it has."""
        return (1 - self.overlaps[1]) * self.assigned.shares
