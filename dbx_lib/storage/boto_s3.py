"""As much of an fsspec file system as `storage` uses, on boto3.

Databricks runtimes have boto3 but no s3fs, and installing that would replace their botocore.
"""

import contextlib
import errno
import tempfile
from collections.abc import Iterator
from typing import IO, NotRequired, TypedDict

import boto3
from botocore.config import Config
from botocore.exceptions import ClientError

from dbx_lib.storage.object_store import ObjectStore

_BAD_TOKEN_CODES = ("ExpiredToken", "InvalidToken", "TokenRefreshRequired")


class _Entry(TypedDict):
    """A file or a folder, as fsspec describes one."""

    name: str
    type: str
    size: int
    ETag: NotRequired[str]


@contextlib.contextmanager
def _as_os_errors(path: str) -> Iterator[tuple[str, str]]:
    """Gives the bucket and the key. A transient failure is left for `with_retries`."""
    bucket, _, key = path.partition("/")
    try:
        yield bucket, key
    except ClientError as error:
        status, code = error.response["ResponseMetadata"]["HTTPStatusCode"], str(error)
        if status == 404:
            raise FileNotFoundError(errno.ENOENT, code, path) from None
        if status == 403 or error.response["Error"].get("Code") in _BAD_TOKEN_CODES:
            raise PermissionError(errno.EACCES, code, path) from None
        if status < 500 and status not in (408, 429):
            raise OSError(errno.EINVAL, code, path) from None
        raise


class BotoS3(ObjectStore):
    protocol = "s3"
    cachable = False

    def __init__(self, endpoint: str | None, connections: int, **fsspecs: object) -> None:
        """fsspec adds its own settings, which may name another store or other keys."""
        super().__init__()
        url = fsspecs.pop("endpoint_url", endpoint)
        if fsspecs:
            raise ValueError(
                f"fsspec's settings for S3 ({', '.join(fsspecs)}) need s3fs. Install it, or use "
                "AWS's own variables in their place."
            )
        config = Config(max_pool_connections=connections, retries={"mode": "standard"})
        self._client = boto3.session.Session().client("s3", endpoint_url=url, config=config)

    def _entries(self, path: str, **options: str | int) -> Iterator[_Entry]:
        with _as_os_errors(path) as (bucket, key):
            pages = self._client.get_paginator("list_objects_v2")
            for page in pages.paginate(Bucket=bucket, Prefix=key and f"{key}/", **options):
                for folder in page.get("CommonPrefixes", ()):
                    yield {"name": f"{bucket}/{folder['Prefix']}", "type": "directory", "size": 0}
                for file in page.get("Contents", ()):
                    yield _file(f"{bucket}/{file['Key']}", file["Size"], file["ETag"])

    def ls(self, path: str, detail: bool = False) -> list[_Entry | str]:
        return [e if detail else e["name"] for e in self._entries(path, Delimiter="/")]

    def find(self, path: str, detail: bool = True) -> dict[str, _Entry]:
        found = {entry["name"]: entry for entry in self._entries(path)}
        return found or ({path: self.info(path)} if self.exists(path) else {})

    def info(self, path: str) -> _Entry:
        with contextlib.suppress(FileNotFoundError), _as_os_errors(path) as (bucket, key):
            if key:
                head = self._client.head_object(Bucket=bucket, Key=key)
                return _file(path, head["ContentLength"], head["ETag"])
        if next(self._entries(path, MaxKeys=1), None) or not key:
            return {"name": path, "type": "directory", "size": 0}
        raise FileNotFoundError(errno.ENOENT, "No such file or directory", path)

    def cat_file(self, path: str, start: int = 0, end: int | None = None) -> bytes:
        part = {} if end is None else {"Range": f"bytes={start}-{end - 1}"}
        with _as_os_errors(path) as (bucket, key):
            try:
                return bytes(self._client.get_object(Bucket=bucket, Key=key, **part)["Body"].read())
            except ClientError as error:
                if error.response["Error"].get("Code") == "InvalidRange":  # past the end
                    return b""
                raise

    def rm_file(self, path: str) -> None:
        with _as_os_errors(path) as (bucket, key):
            self._client.delete_object(Bucket=bucket, Key=key)

    @contextlib.contextmanager
    def open(self, path: str, mode: str = "wb") -> Iterator[IO[bytes]]:
        with tempfile.SpooledTemporaryFile(16 << 20) as file:
            yield file
            file.seek(0)
            with _as_os_errors(path) as (bucket, key):
                self._client.upload_fileobj(file, bucket, key)


def _file(name: str, size: int, tag: str) -> _Entry:
    return {"name": name, "type": "file", "size": size, "ETag": tag}
