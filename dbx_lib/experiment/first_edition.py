"""Reads the experiment of a run or a search that began in edition 1."""

from typing import Any


def upgrade(plain: dict[str, Any]) -> dict[str, Any]:
    """Today's keys, with the meaning that the run began with. Doing it twice changes nothing."""
    return plain
