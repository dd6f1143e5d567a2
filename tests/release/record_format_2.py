"""How `stored/format_2/` was written, on dbr15: `python -m tests.release.record_format_2`.

Those files must never be regenerated, so this writes only the ones that are missing.
"""

from tests.release import record_979e385
from tests.release.pinned import STORED


def held_out_run():
    """Without the kink of relu, at which another stack's rounding can flip a gradient."""
    record_979e385.held_out_run(freeze_backbone=False, activation="gelu")


if __name__ == "__main__":
    record_979e385.record([held_out_run], STORED / "format_2")
