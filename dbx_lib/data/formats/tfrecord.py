"""TFRecord framing: length, its checksum, payload, its checksum.

TensorFlow's own reader can neither tell where a record lies nor read through fsspec.
"""

import io
import struct
import zlib
from collections.abc import Iterator
from typing import IO, Any

import google_crc32c

HEADER_BYTES = 12


class FramingError(Exception):
    """The file cannot be followed beyond this point."""


class CutShortError(FramingError):
    """The file ends in the middle of a record."""


def _checksum(content: bytes) -> bytes:
    crc = google_crc32c.value(content)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def frame(payload: bytes) -> bytes:
    length = struct.pack("<Q", len(payload))
    return length + _checksum(length) + payload + _checksum(payload)


def unframe(framed: bytes) -> bytes | None:
    """The payload; None if it does not match its checksum."""
    payload = framed[HEADER_BYTES:-4]
    is_whole = _is_header(framed[:HEADER_BYTES]) and framed[-4:] == _checksum(payload)
    return payload if is_whole else None


def _is_header(head: bytes) -> bool:
    return head[8:] == _checksum(head[:8])


def compression_of(head: bytes) -> str | None:
    """GZIP, ZLIB or None, from a file's first `HEADER_BYTES`."""
    if len(head) < 2 or _is_header(head):  # first, since a length may look like either magic
        return None
    if head.startswith(b"\x1f\x8b"):
        return "GZIP"
    return "ZLIB" if head[0] & 0x8F == 8 and int.from_bytes(head[:2]) % 31 == 0 else None


def read_frames(file: IO[bytes], *, compressed: bool, limit: int) -> Iterator[bytes]:
    """Each record with its framing. Raises `OverflowError` at one of more than `limit` bytes."""
    stream = io.BufferedReader(_Inflated(file), 1 << 16) if compressed else file
    while head := stream.read(HEADER_BYTES):
        if len(head) < HEADER_BYTES:
            raise CutShortError("is cut short")
        if not _is_header(head):
            raise FramingError("is damaged")
        length = int.from_bytes(head[:8], "little")
        if length > limit:
            raise OverflowError(length)
        rest = stream.read(length + 4)
        if len(rest) < length + 4:
            raise CutShortError("is cut short")
        yield head + rest


class _Inflated(io.RawIOBase):
    """GZIP or ZLIB, also several streams end to end, inflated only as far as it is read."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._pending = file, b""
        self._inflater: Any = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            self._pending = self._pending or self._file.read(1 << 16)
            has_input = bool(self._pending)
            if self._inflater is None or self._inflater.eof:
                if not has_input:
                    return 0
                self._inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)
            try:
                content = self._inflater.decompress(self._pending, len(buffer))
            except zlib.error:
                raise FramingError("is damaged") from None
            is_ended = self._inflater.eof
            self._pending = getattr(
                self._inflater, "unused_data" if is_ended else "unconsumed_tail"
            )
            if content:
                buffer[: len(content)] = content
                return len(content)
            if not has_input and not is_ended:
                raise CutShortError("is cut short")
