"""Whether a converted model gives the logits that the Keras model gives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from dbx_lib.errors import RunError

Logits = Callable[[np.ndarray], np.ndarray]  # of a batch of float32 pictures

# Of the largest logit. Rounding gives about 1e-6, and a wrong padding or resize 1e-2 or more.
TOLERANCE = 1e-3
_BATCH_SIZE = 3


@dataclass(frozen=True, kw_only=True)
class Agreement:
    examples: int
    largest_difference: float
    largest_logit: float  # of the Keras model, without its sign

    def __str__(self) -> str:
        return (
            f"logits of up to {self.largest_logit:.3g} differ from Keras' by up to "
            f"{self.largest_difference:.2g} on {self.examples} examples"
        )


def compare(title: str, converted: Logits, keras: Logits, views: Sequence[np.ndarray]) -> Agreement:
    """The first picture goes alone and the others in batches, to show that any batch works."""
    difference = largest = np.float32(0)
    for batch in np.split(np.stack(views), range(1, len(views), _BATCH_SIZE)):
        found, wanted = converted(batch), keras(batch)
        if not np.isfinite(wanted).all():
            raise RunError(
                f"The Keras model's own logits are not finite, so the {title} file cannot be "
                "checked, and nothing was exported. Export another checkpoint."
            )
        if found.shape != wanted.shape:
            raise _disagreement(title, f"its logits are shaped {found.shape}, not {wanted.shape}")
        # NumPy's maximum keeps a NaN, which Python's may drop.
        difference = np.maximum(difference, np.abs(found - wanted).max())
        largest = np.maximum(largest, np.abs(wanted).max())
    return Agreement(
        examples=len(views), largest_difference=float(difference), largest_logit=float(largest)
    )


def require_close(title: str, agreement: Agreement) -> None:
    if not agreement.largest_difference <= (allowed := TOLERANCE * agreement.largest_logit):
        raise _disagreement(title, f"{agreement}, and only {allowed:.2g} is allowed")


def _disagreement(title: str, how: str) -> RunError:
    return RunError(
        f"The {title} file disagrees with the Keras model: {how}. Nothing was exported. Look for "
        "a layer that is random outside training or that the converter changes, or leave this "
        "format out."
    )
