"""Azurite on loopback, with a dummy account. `make test-azure` installs it."""

import base64
import contextlib
import os
import socket
import subprocess
import uuid
from pathlib import Path
from unittest import mock

from azure.storage.blob import BlobServiceClient

from tests import runs

PROGRAM = Path(__file__).parents[1] / ".azurite/node_modules/.bin/azurite-blob"
ACCOUNT, KEY = "testing", base64.b64encode(b"dummy-account-key").decode()


def connection_string(port, key=KEY):
    return f"AccountName={ACCOUNT};AccountKey={key};BlobEndpoint=http://127.0.0.1:{port}/{ACCOUNT}"


class Azure:
    def __init__(self, port):
        self.port = port
        self.client = BlobServiceClient.from_connection_string(connection_string(port))

    def container(self, files=()):
        """A new container's URL, as Databricks writes it. `files` are pairs of name and content."""
        container = self.client.create_container(f"c{uuid.uuid4().hex}")
        for name, content in files:
            container.upload_blob(name, content)
        return f"abfss://{container.container_name}@{ACCOUNT}.dfs.core.windows.net"

    def copy_of(self, folder):
        paths = filter(Path.is_file, folder.rglob("*"))
        files = ((f"data/{path.relative_to(folder)}", path.read_bytes()) for path in paths)
        return f"{self.container(files)}/data"


@contextlib.contextmanager
def serve():
    port = runs.free_port()
    flags = ["--disableTelemetry", "--inMemoryPersistence", "--skipApiVersionCheck", "--silent"]
    command = [PROGRAM, "--blobHost", "127.0.0.1", "--blobPort", str(port), *flags]

    def listens():
        assert server.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    # The connection string says where the URLs' account is served.
    settings = {"AZURE_STORAGE_CONNECTION_STRING": connection_string(port)}
    server = subprocess.Popen(command, env=os.environ | {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}"})
    try:
        runs.wait_for(listens)
        with mock.patch.dict(os.environ, settings):
            yield Azure(port)
    finally:
        server.kill()
        server.wait()
