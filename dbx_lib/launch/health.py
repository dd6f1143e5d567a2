"""Judges from the ranks' last signs of life whether the group has failed, and whose fault it is."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from dbx_lib.errors import WorkerError, WorkerLostError
from dbx_lib.launch.messages import Beat, Raised

# Importing TensorFlow and tracing a graph may take longer than a short stall time-out.
START_SECONDS = 300.0
# When a rank dies its peers' collectives fail too, and their errors may arrive first.
_BLAME_SECONDS = 1.0
_AFTER_RETURN_SECONDS = 20.0
# A rank beats five times a second. Its peers may give up on a silent one before the driver does.
_SILENT_SECONDS = 10.0


@dataclass(kw_only=True)
class RankState:
    host: str
    heard_at: float
    beat: Beat = field(default_factory=Beat)
    result: bytes | None = None
    raised: Raised | None = None
    ended_at: float = 0.0  # when it returned or raised
    disconnected: bool = False


def diagnose(ranks: Sequence[RankState], *, now: float, stall_seconds: float) -> Exception | None:
    for number, rank in enumerate(ranks):
        if rank.disconnected and rank.raised is None:
            return WorkerLostError(
                f"Rank {number} on {rank.host} was lost: it was killed, crashed, ran out of "
                "memory, or its machine went away.",
                number,
            )
    if failed := [(rank.raised, rank.ended_at) for rank in ranks if rank.raised]:
        if now - min(ended for _, ended in failed) < _BLAME_SECONDS:
            return None
        cause, failed_at = min(failed, key=lambda failure: (failure[0].kind == "peer", failure[1]))
        for number, rank in enumerate(ranks if cause.kind == "peer" else ()):
            if rank.raised is None and rank.heard_at < failed_at:
                if now - rank.heard_at < _SILENT_SECONDS:
                    return None  # it may yet be heard
                return WorkerLostError(
                    f"Rank {number} on {rank.host} was lost: neither the driver nor its peers "
                    "can reach it.",
                    number,
                )
        return cause.to_error()
    return _find_stall(ranks, now, stall_seconds)


def _find_stall(ranks: Sequence[RankState], now: float, stall_seconds: float) -> Exception | None:
    working = {number: rank for number, rank in enumerate(ranks) if rank.result is None}
    slow_phase = any(rank.beat.slow_phase for rank in working.values())
    allowed = max(stall_seconds, START_SECONDS) if slow_phase else stall_seconds
    waits = [rank.beat.idle_seconds for rank in working.values() if rank.beat.waiting]
    for number, rank in enumerate(ranks):
        overdue = min(max(waits, default=0), now - rank.ended_at)
        if rank.result is not None and overdue > min(allowed, _AFTER_RETURN_SECONDS):
            return WorkerError(
                f"Rank {number} has returned while the others still wait for it. "
                "Every rank must call the same collectives.",
                number,
            )
    silence = {number: now - rank.heard_at for number, rank in working.items()}
    if all(max(silence[n], rank.beat.idle_seconds) <= allowed for n, rank in working.items()):
        return None
    advice = f"no progress for {allowed:g} s. If it is only slow, raise --stall-timeout-seconds."
    is_hidden = all(r.beat.waiting and silence[n] <= allowed / 2 for n, r in working.items())
    if is_hidden and len(working) > 1:
        places = "".join(f"\nRank {n} was last at:\n{r.beat.stack}" for n, r in working.items())
        return WorkerLostError(
            f"All ranks have stalled in a shared step: {advice}{places}".rstrip()
        )
    # The culprit has gone silent, or else is the one that is not waiting for the others.
    number = max(
        working,
        key=lambda n: (
            silence[n] > allowed / 2,
            not working[n].beat.waiting,
            working[n].beat.idle_seconds,
        ),
    )
    rank = working[number]
    last_seen = f"\nIt was last at:\n{rank.beat.stack}" if rank.beat.stack else ""
    message = f"Rank {number} on {rank.host} has stalled: {advice}{last_seen}"
    return WorkerLostError(message.rstrip(), number)
