"""As much of an fsspec file system as `storage` uses, on adlfs.

adlfs differs from the others in what it lists and what it raises, and this evens that out.
"""

import contextlib
import errno
import tempfile
from collections.abc import Iterator
from typing import IO
from urllib.parse import urlsplit

from azure.core.exceptions import AzureError, ClientAuthenticationError
from azure.storage.blob.aio import BlobServiceClient

from dbx_lib.compat.adlfs import PlainNames
from dbx_lib.errors import first_line
from dbx_lib.storage.object_store import ObjectStore

_PUBLIC = "core.windows.net"
_SERVICE_LABELS = {"blob", "dfs", "privatelink"}


@contextlib.contextmanager
def _as_os_errors(path: str) -> Iterator[None]:
    """A transient failure becomes a `ConnectionError`, for `with_retries`."""
    try:
        yield
    except (AzureError, RuntimeError) as raised:
        error = raised if isinstance(raised, AzureError) else raised.__context__  # as `rm` wraps it
        if not isinstance(error, AzureError):
            raise
        status, reason = getattr(error, "status_code", None) or 0, first_line(error)
        if status == 404:
            raise FileNotFoundError(errno.ENOENT, reason, path) from None
        if status in (401, 403) or isinstance(error, ClientAuthenticationError):
            raise PermissionError(errno.EACCES, reason, path) from None
        if status == 416:
            raise EOFError(path) from None
        if 400 <= status < 500 and status not in (408, 429):
            raise OSError(errno.EINVAL, reason, path) from None
        raise ConnectionError(reason) from error


def _unquoted(info: dict[str, object]) -> dict[str, object]:
    """Whether a tag has quotes depends on the request and on adlfs' version."""
    return info | {"etag": str(info.get("etag") or "").strip('"')}


def _split_host(host: str) -> tuple[str, str]:
    """The account, and the ending that tells in which cloud it is."""
    account, *labels = host.removesuffix(":443").rstrip(".").split(".")
    return account, ".".join(label for label in labels if label not in _SERVICE_LABELS)


def _destination(client: BlobServiceClient) -> tuple[str, str]:
    """The account and the ending that a client sends its requests to."""
    url = urlsplit(client.url)
    if _SERVICE_LABELS & set((url.hostname or "").split(".")[1:]):
        return _split_host(url.hostname or "")
    # An emulator has the account in its path. A domain of the user's own does not tell.
    return (url.path.strip("/").rpartition("/")[2] or client.account_name or "").lower(), _PUBLIC


class AzureBlobs(ObjectStore):
    protocol = "abfs"
    cachable = False

    def __init__(self, host: str, **_: object) -> None:
        """`host` is the path's, or empty. Raises `ValueError` if the settings lead elsewhere.

        fsspec adds its own settings to the arguments, and gives them to adlfs as well.
        """
        super().__init__()
        account, ending = _split_host(host)
        named = {"account_name": account} if account else {}
        self._blobs = PlainNames(use_listings_cache=False, **named)
        # By what adlfs has made of all its settings, of which a connection string beats the name.
        account = account or self._blobs.account_name
        used_account, used_ending = _destination(self._blobs.service_client)
        if account and account.lower() != used_account:
            raise ValueError(
                f"it is in the account {account}, but Azure's settings here lead to the account "
                f"{used_account or 'at another address'}. Set AZURE_STORAGE_CONNECTION_STRING to "
                f"that of {account}, or unset it and give a key or a SAS token for {account}."
            )
        if ending and ending != used_ending:
            raise ValueError(
                f"its host ends in {ending}, but Azure's settings here lead to {used_ending}. "
                "Correct the path, or set AZURE_STORAGE_CONNECTION_STRING to one that has "
                f"EndpointSuffix={ending}."
            )

    def ls(self, path: str, detail: bool = False) -> list[str]:
        with _as_os_errors(path):  # for a missing `run`, adlfs would list a neighbour `run-2/a`
            return [name for name in self._blobs.ls(path) if name.startswith(f"{path}/")]

    def find(self, path: str, detail: bool = True) -> dict[str, dict[str, object]]:
        with _as_os_errors(path):
            found = self._blobs.find(path, detail=True)
        if isinstance(found, list):  # its answer for a file
            return {path: self.info(path)}
        return {name: _unquoted(info) for name, info in found.items()}

    def info(self, path: str) -> dict[str, object]:
        with _as_os_errors(path):
            return _unquoted(self._blobs.info(path))

    def cat_file(self, path: str, start: int | None = None, end: int | None = None) -> bytes:
        with contextlib.suppress(EOFError), _as_os_errors(path):
            return bytes(self._blobs.cat_file(path, start=start, end=end))
        return b""

    def rm_file(self, path: str) -> None:
        if "/" in path:  # a container is the user's, and stays
            with _as_os_errors(path):
                self._blobs.rm(path, expand_path=False)

    rmdir = rm_file  # in a data lake a folder is a blob of its own, which outlasts its files

    @contextlib.contextmanager
    def open(self, path: str, mode: str = "wb") -> Iterator[IO[bytes]]:
        """adlfs' own file deletes the old blob first, and stores a part if writing fails."""
        with tempfile.SpooledTemporaryFile(16 << 20) as file:
            yield file
            size = file.tell()
            file.seek(0)
            with _as_os_errors(path):
                self._blobs.pipe_file(path, file, length=size)
