"""TFRecord files of `tf.train.Example`, compressed or not."""

from dataclasses import dataclass
from typing import Literal

from dbx_lib.config.schema import Location
from dbx_lib.data.sources.base import ContainerSettings, Request, Source
from dbx_lib.data.sources.shard_listing import find_shards


@dataclass(frozen=True, kw_only=True)
class TFRecord(ContainerSettings):
    type: Literal["tfrecord"] = "tfrecord"  # records of `tf.train.Example`: plain, GZIP or ZLIB
    path: Location  # a file, a folder or a pattern
    image_key: str = "image"  # the feature that holds the picture
    label_key: str = "label"  # the feature that holds the label

    def open(self, request: Request) -> Source:
        from dbx_lib.data.sources.record_files import Scan, open_records

        scan = Scan(self.image_key, self.label_key, self.shape, request.label_kind)
        return open_records(find_shards(self.path), scan, request)[0]
