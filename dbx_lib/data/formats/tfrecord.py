"""TFRecord files, and the `tf.train.Example` in each record, without TensorFlow.

A record is its length, the length's checksum, its payload and the payload's checksum. TensorFlow's
own reader can neither tell where a record lies nor read through fsspec.
"""

import contextlib
import io
import math
import struct
import zlib
from collections.abc import Iterator, Mapping
from typing import IO, TYPE_CHECKING, Any

import google_crc32c
import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

HEADER_BYTES = 12
_Field = descriptor_pb2.FieldDescriptorProto
_FEATURE_TYPES = {
    "bytes_list": _Field.TYPE_BYTES,
    "float_list": _Field.TYPE_FLOAT,
    "int64_list": _Field.TYPE_INT64,
}
# By TensorFlow's number for it.
_TENSOR_TYPES = {1: "<f4", 2: "<f8", 3: "<i4", 4: "u1", 5: "<i2", 6: "i1", 9: "<i8", 10: "?"}
_TENSOR_TYPES |= {17: "<u2", 19: "<f2", 22: "<u4", 23: "<u8"}
_TEXT = 7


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
        self._inflater: zlib._Decompress | None = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        room = memoryview(buffer)
        while True:
            self._pending = self._pending or self._file.read(1 << 16)
            has_input = bool(self._pending)
            if self._inflater is None or self._inflater.eof:
                if not has_input:
                    return 0
                self._inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)
            try:
                content = self._inflater.decompress(self._pending, len(room))
            except zlib.error:
                raise FramingError("is damaged") from None
            is_ended = self._inflater.eof
            self._pending = (
                self._inflater.unused_data if is_ended else self._inflater.unconsumed_tail
            )
            if content:
                room[: len(content)] = content
                return len(content)
            if not has_input and not is_ended:
                raise CutShortError("is cut short")


def _message_classes() -> list[Any]:
    """`tf.train.Example` and a tensor through protobuf alone, so no task need load TensorFlow."""
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    many, one = _Field.LABEL_REPEATED, _Field.LABEL_OPTIONAL

    def add(
        holder: descriptor_pb2.DescriptorProto,
        name: str,
        number: int,
        type_name: str,
        label: int,
        **more: int,
    ) -> None:
        holder.field.add(
            name=name, number=number, type=_Field.TYPE_MESSAGE, type_name=type_name, label=label
        ).MergeFrom(_Field(**more))

    feature = file.message_type.add(name="Feature", oneof_decl=[{"name": "kind"}])
    for number, (name, kind) in enumerate(_FEATURE_TYPES.items(), 1):
        values = file.message_type.add(name=name.title())
        values.field.add(name="value", number=1, type=kind, label=many)
        add(feature, name, number, name.title(), one, oneof_index=0)
    # On the wire a map is a list of entries. As a list, it is written in the order given.
    entry = file.message_type.add(name="Entry")
    entry.field.add(name="key", number=1, type=_Field.TYPE_BYTES, label=one)
    add(entry, "value", 2, "Feature", one)
    add(file.message_type.add(name="Features"), "feature", 1, "Entry", many)
    add(file.message_type.add(name="Example"), "features", 1, "Features", one)
    file.message_type.add(name="Side").field.add(name="size", number=1, type=_Field.TYPE_INT64)
    add(file.message_type.add(name="Shape"), "sides", 2, "Side", many)
    add(tensor := file.message_type.add(name="Tensor"), "shape", 2, "Shape", one)
    tensor.field.add(name="dtype", number=1, type=_Field.TYPE_INT32)
    tensor.field.add(name="content", number=4, type=_Field.TYPE_BYTES)
    tensor.field.add(name="texts", number=8, type=_Field.TYPE_BYTES, label=many)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    found = map(pool.FindMessageTypeByName, ("Example", "Tensor"))
    return list(map(message_factory.GetMessageClass, found))


_Example, _Tensor = _message_classes()


def _unserialised(content: bytes) -> Any:
    """What `tf.io.serialize_tensor` was given. Other bytes stay as they are."""
    if content[:3:2] != b"\x08\x12":  # its type and its shape come first
        return content
    with contextlib.suppress(message.DecodeError, KeyError, ValueError):
        tensor = _Tensor.FromString(content)
        shape = [side.size for side in tensor.shape.sides]
        if tensor.dtype == _TEXT and len(tensor.texts) == math.prod(shape):
            return tensor.texts[0] if len(tensor.texts) == 1 else list(tensor.texts)
        return np.frombuffer(tensor.content, _TENSOR_TYPES[tensor.dtype]).reshape(shape or 1)
    return content


class Features:
    """One record's features, each converted when it is asked for."""

    def __init__(self, payload: bytes) -> None:
        try:
            entries = _Example.FromString(payload).features.feature
        except message.DecodeError:
            raise ValueError("is not a tf.train.Example") from None
        self.by_key = {entry.key.decode(errors="replace"): entry.value for entry in entries}

    def get(self, key: str, if_empty: object = None) -> Any:
        """Bytes, a list of several, an array of numbers, or None for a key that is absent."""
        feature = self.by_key.get(key)
        kind = None if feature is None else feature.WhichOneof("kind")
        values: Any = getattr(feature, kind).value if kind else ()
        if not len(values):
            return None if feature is None else if_empty
        if kind == "bytes_list":
            return _unserialised(values[0]) if len(values) == 1 else list(values)
        return np.fromiter(values, np.int64 if kind == "int64_list" else np.float32, len(values))


def serialise(values: Mapping[str, bytes | str | int | list[int] | list[float]]) -> bytes:
    example = _Example()
    for key, value in values.items():
        feature = example.features.feature.add(key=key.encode()).value
        if isinstance(value, list) and value and isinstance(value[0], float):
            feature.float_list.value.extend(value)
        elif isinstance(value, int | list):
            feature.int64_list.value.extend(np.ravel(value).tolist())
        else:
            feature.bytes_list.value.append(value.encode() if isinstance(value, str) else value)
    return bytes(example.SerializeToString())
