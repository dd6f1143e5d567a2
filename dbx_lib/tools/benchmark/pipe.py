"""TFRecords from a named pipe. It has no length to shard or resume by, so only for benchmarks."""

import contextlib
import functools
import io
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from dbx_lib import storage
from dbx_lib.data.decode.decoder import Decoder
from dbx_lib.data.formats import tfrecord
from dbx_lib.data.loading.fetching import Due
from dbx_lib.data.loading.loader import Loader
from dbx_lib.data.prepare.decoders import make_decoder
from dbx_lib.data.prepare.pixels import with_given_range
from dbx_lib.data.record import MAX_RECORD_BYTES
from dbx_lib.data.sources import TFRecord
from dbx_lib.data.sources.base import Source
from dbx_lib.data.sources.tfrecord import Scan
from dbx_lib.data.split import Split
from dbx_lib.data.threads import in_groups
from dbx_lib.errors import InputError
from dbx_lib.portable.scaling import Scaling
from dbx_lib.targets import Target
from dbx_lib.targets.base import UNLABELLED


def find_pipe(path: str, epoch: int = 0) -> str | None:
    """`path` itself, or one for each epoch as SageMaker numbers them: `train_0`, `train_1`."""
    local = storage.local_path(path)
    if local and Path(local).is_fifo():
        return local
    is_numbered = local and not os.path.exists(local) and Path(f"{local}_0").is_fifo()
    return f"{local}_{epoch}" if is_numbered else None


@dataclass(frozen=True, kw_only=True, eq=False)
class Pipe(Source):
    paths: tuple[str, ...]  # by epoch
    scan: Scan
    record_bytes: list[int]  # of the latest epoch


def open_pipe(settings: TFRecord, epochs: int, target: Target) -> Split:
    """Only masks are read, since nothing can number the other labels beforehand."""
    source = Pipe(
        block_sizes=np.zeros(0, np.int64),
        example_bytes=0,
        listing_digest="",
        labels=None if target.per_pixel else UNLABELLED.index(1),
        paths=tuple(find_pipe(settings.path, epoch) or "" for epoch in range(epochs)),
        scan=Scan(settings.image_key, settings.label_key, settings.shape, target.kind),
        record_bytes=[],
    )
    decoder = Decoder(target=UNLABELLED, has_range=bool(settings.ranges))
    if target.per_pixel:
        decoder = make_decoder(source, settings, target)
    if settings.ranges:
        scaling = with_given_range(Scaling(dtype="float32"), settings.ranges)
        decoder = replace(decoder, scaling=scaling)
    return Split(
        source=source, decoder=decoder, skip_unreadable=settings.skip_unreadable, fingerprint={}
    )


class PipeLoader(Loader):
    """An epoch lasts until the writer closes the pipe."""

    @contextlib.contextmanager
    def due(self, epoch: int, first_step: int, *, goes_on: bool = False) -> Iterator[Iterator[Due]]:
        pipe = self.split.source
        assert isinstance(pipe, Pipe)
        path, size = pipe.paths[epoch], self.global_batch_size
        pipe.record_bytes.clear()

        def records(frames: Iterator[bytes]) -> Iterator[Due]:
            for number, framed in enumerate(frames):
                if not number:
                    pipe.scan.check_keys_of(framed, path)
                pipe.record_bytes.append(len(framed))
                place = f"record {number} of {path}"
                yield number, functools.partial(pipe.scan.record, place, framed, pipe.labels, 0)

        try:
            with io.BufferedReader(io.FileIO(path), 1 << 20) as file:
                is_packed = tfrecord.compression_of(file.peek()[: tfrecord.HEADER_BYTES])
                frames = tfrecord.read_frames(
                    file, compressed=bool(is_packed), limit=MAX_RECORD_BYTES
                )
                groups = in_groups(records(frames), size)
                yield (due for group in groups if len(group) == size for due in group)
        except FileNotFoundError:
            raise InputError(
                f"There is no pipe {path}. Make it, or ask for fewer epochs."
            ) from None
        except (tfrecord.FramingError, OverflowError):
            raise InputError(
                f"{path} stops being TFRecords after {len(pipe.record_bytes)} record(s). Write "
                "whole TFRecord files into it."
            ) from None
