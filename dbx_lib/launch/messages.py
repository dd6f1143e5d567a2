"""What a rank and its driver say to each other."""

import traceback
from dataclasses import dataclass, field
from typing import Literal

from dbx_lib import errors
from dbx_lib.compat.tensorflow import is_peer_failure
from dbx_lib.redaction import redact

Backend = Literal["horovod", "tensorflow", "loopback"]
# The driver's answer to each heartbeat. `stop` asks for a checkpoint; `abort` ends the process.
Command = Literal["go", "stop", "exit", "abort"]

# The driver raises these again as they are. The more specific come first.
_OWN_ERRORS = {
    kind.__name__: kind for kind in (errors.InputError, errors.SupersededError, errors.RunError)
}


@dataclass(frozen=True, kw_only=True)
class Rendezvous:
    """All that a launcher hands to a rank. The rest comes from the driver itself."""

    address: tuple[str, int]
    key: bytes = field(repr=False)
    interface: str | None
    driver: tuple[str, int]  # host name and process id


@dataclass(frozen=True, kw_only=True)
class Hello:
    rank: int
    host: str
    process_id: int
    started: float
    gpu_mask: str | None
    endpoint: str  # where this rank's collective server will listen
    gpus: tuple[str, ...] = ()  # the addresses that Spark gave its task
    gloo_address: str | None = None  # under Gloo, that of its host's name; empty if it has none


@dataclass(frozen=True, kw_only=True)
class Assignment:
    payload: bytes
    backend: Backend
    peers: list[Hello]
    environment: dict[str, str]
    import_paths: list[str]
    timeout_seconds: float


@dataclass(frozen=True, kw_only=True)
class Beat:
    idle_seconds: float = 0.0  # 0 while nothing is expected of the rank
    waiting: bool = False
    slow_phase: bool = True
    stack: str = ""
    wants_command: bool = True


@dataclass(frozen=True)
class Output:
    line: str


@dataclass(frozen=True)
class Report:
    message: object


@dataclass(frozen=True)
class Returned:
    content: bytes


@dataclass(frozen=True, kw_only=True)
class Raised:
    rank: int
    kind: str  # the name of one of our errors, `peer` for a failed collective, or `other`
    message: str
    traceback: str

    @classmethod
    def of(cls, error: BaseException, rank: int) -> "Raised":
        kind = "peer" if is_peer_failure(error) else "other"
        is_ours = type(error).__module__.startswith("dbx_lib.")
        if is_ours and not isinstance(error, errors.WorkerError):
            kind = next((name for name, own in _OWN_ERRORS.items() if isinstance(error, own)), kind)
        trace = "".join(traceback.format_exception(error))
        return cls(rank=rank, kind=kind, message=redact(str(error)), traceback=redact(trace))

    def to_error(self) -> Exception:
        if self.kind in _OWN_ERRORS:
            return _OWN_ERRORS[self.kind](f"{self.message} (rank {self.rank})")
        if self.kind == "peer":
            text = f"Rank {self.rank} was cut off from its peers:\n{self.traceback}"
            return errors.WorkerLostError(text.rstrip(), self.rank)
        return errors.WorkerError(f"Rank {self.rank} failed:\n{self.traceback}".rstrip(), self.rank)


RankMessage = Hello | Beat | Output | Report | Returned | Raised
