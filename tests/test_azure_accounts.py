"""Which account an Azure path leads to. Clients are only made, so nothing is sent."""

import fsspec
import pytest

from dbx_lib.errors import InputError
from dbx_lib.storage import stores

pytestmark = pytest.mark.short
PROD, ELSEWHERE = "abfss://c@prod.dfs.core.windows.net/a", "abfss://c@prod.dfs.core.example/a"
EMULATOR = "BlobEndpoint=http://127.0.0.1:9"


def keyed(account, rest):
    return {"CONNECTION_STRING": f"AccountName={account};AccountKey=YQ==;{rest}"}


@pytest.fixture
def destination(monkeypatch):
    def find(path, variables):
        monkeypatch.delenv("AZURE_STORAGE_CONNECTION_STRING")
        for name, value in variables.items():
            monkeypatch.setenv(f"AZURE_STORAGE_{name}", value)
        return stores.locate(path)[0]._blobs.service_client.url.partition("?")[0].rstrip("/")

    stores._azure.cache_clear()
    yield find
    stores._azure.cache_clear()


@pytest.mark.parametrize(
    ("path", "variables", "url"),
    [
        (PROD, keyed("prod", f"{EMULATOR}/prod"), "http://127.0.0.1:9/prod"),
        (PROD, {"CONNECTION_STRING": f"{EMULATOR}/prod;SharedAccessSignature=sig=a"}, "9/prod"),
        (PROD, {"ACCOUNT_NAME": "dev", "ACCOUNT_KEY": "YQ=="}, "//prod.blob.core.windows.net"),
        (PROD.replace("prod", "Prod.privatelink"), keyed("prod", EMULATOR), "127.0.0.1:9"),
        (ELSEWHERE, keyed("prod", "EndpointSuffix=core.example"), "//prod.blob.core.example"),
        ("az://c/a", keyed("dev", f"{EMULATOR}/dev"), "http://127.0.0.1:9/dev"),
    ],
)
def test_a_path_leads_to_its_own_account(destination, path, variables, url):
    assert destination(path, variables).endswith(url)


@pytest.mark.parametrize(
    ("path", "variables", "words"),
    [
        (PROD, keyed("dev", f"{EMULATOR}/dev"), "account prod, but .* account dev"),
        (PROD, keyed("prod", f"{EMULATOR}/dev"), "account dev"),
        (PROD, keyed("dev", EMULATOR), "account dev"),
        (PROD, keyed("prod", "BlobEndpoint=https://dev.blob.core.example"), "account dev"),
        (f"zip://a::{PROD}", keyed("dev", f"{EMULATOR}/dev"), "account dev"),
        ("az://c/a", keyed("dev", f"{EMULATOR}/dev") | {"ACCOUNT_NAME": "prod"}, "account dev"),
        (PROD, keyed("prod", "EndpointSuffix=core.example"), "lead to core.example"),
        (ELSEWHERE, {"ACCOUNT_KEY": "YQ=="}, "EndpointSuffix=core.example"),
        (ELSEWHERE, keyed("prod", f"{EMULATOR}/prod"), "ends in core.example"),
        (PROD.replace("c@", ""), keyed("dev", f"{EMULATOR}/dev"), "CONTAINER@ACCOUNT"),
    ],
)
def test_settings_that_lead_elsewhere_are_refused(destination, path, variables, words):
    with pytest.raises(InputError, match=words):
        destination(path, variables)


def test_fsspecs_own_settings_count_too(destination, monkeypatch):
    other = keyed("dev", f"{EMULATOR}/dev")["CONNECTION_STRING"]
    monkeypatch.setitem(fsspec.config.conf, "abfs", {"connection_string": other})
    with pytest.raises(InputError, match="account dev"):
        destination(PROD, {})
