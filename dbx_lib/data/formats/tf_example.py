"""`tf.train.Example` through protobuf alone: a Spark task should not have to load TensorFlow."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

_Field = descriptor_pb2.FieldDescriptorProto
_LISTS = {
    "bytes_list": _Field.TYPE_BYTES,
    "float_list": _Field.TYPE_FLOAT,
    "int64_list": _Field.TYPE_INT64,
}


def _example_class() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    many, one = _Field.LABEL_REPEATED, _Field.LABEL_OPTIONAL

    def add(holder: Any, name: str, number: int, type_name: str, label: Any, **more: int) -> None:
        holder.field.add(
            name=name, number=number, type=_Field.TYPE_MESSAGE, type_name=type_name, label=label
        ).MergeFrom(_Field(**more))

    feature = file.message_type.add(name="Feature", oneof_decl=[{"name": "kind"}])
    for number, (name, kind) in enumerate(_LISTS.items(), 1):
        values = file.message_type.add(name=name.title())
        values.field.add(name="value", number=1, type=kind, label=many)
        add(feature, name, number, name.title(), one, oneof_index=0)
    # On the wire a map is a list of entries. As a list, it is written in the order given.
    entry = file.message_type.add(name="Entry")
    entry.field.add(name="key", number=1, type=_Field.TYPE_BYTES, label=one)
    add(entry, "value", 2, "Feature", one)
    add(file.message_type.add(name="Features"), "feature", 1, "Entry", many)
    add(file.message_type.add(name="Example"), "features", 1, "Features", one)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


_Example = _example_class()


class Features:
    """One record's features, each converted when it is asked for."""

    def __init__(self, payload: bytes) -> None:
        try:
            entries = _Example.FromString(payload).features.feature
        except message.DecodeError:
            raise ValueError("is not a tf.train.Example") from None
        self.by_key = {entry.key.decode(errors="replace"): entry.value for entry in entries}

    def get(self, key: str, if_empty: Any = None) -> Any:
        """Bytes, a list of several, an array of numbers, or None for a key that is absent."""
        feature = self.by_key.get(key)
        kind = None if feature is None else feature.WhichOneof("kind")
        values: Any = getattr(feature, kind).value if kind else ()
        if not len(values):
            return None if feature is None else if_empty
        if kind == "bytes_list":
            return values[0] if len(values) == 1 else list(values)
        return np.fromiter(values, np.int64 if kind == "int64_list" else np.float32, len(values))


def serialise(values: Mapping[str, bytes | str | int | list[int]]) -> bytes:
    example = _Example()
    for key, value in values.items():
        feature = example.features.feature.add(key=key.encode()).value
        if isinstance(value, int | list):
            feature.int64_list.value.extend(np.ravel(value).tolist())
        else:
            feature.bytes_list.value.append(value.encode() if isinstance(value, str) else value)
    return bytes(example.SerializeToString())
