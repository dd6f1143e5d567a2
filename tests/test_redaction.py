import pytest

from dbx_lib import InputError, storage
from dbx_lib.redaction import redact


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("postgresql://ann:p@ss@db.example/x", "postgresql://ann:***@db.example/x"),
        ("https://a.example/f?sv=1&sig=abc%2F&x=2", "https://a.example/f?sv=1&sig=***&x=2"),
        ("'s3://b/k?X-Amz-Signature=abc' failed", "'s3://b/k?X-Amz-Signature=***' failed"),
        ("http://a.example:5000/ann@example.com", "http://a.example:5000/ann@example.com"),
        ("abfss://data@account.example/x", "abfss://data@account.example/x"),
    ],
)
def test_urls_lose_their_secrets_and_nothing_else(text, expected):
    assert redact(text) == expected


def test_only_values_of_secret_variables_are_masked(monkeypatch):
    monkeypatch.setenv("DATABRICKS_TOKEN", "dummy-token-value")
    monkeypatch.setenv("SOME_TOKEN_FILE", "/folder/file")
    monkeypatch.setenv("TOKENIZER", "wordpiece")
    monkeypatch.setenv("USE_PASSWORD", "true")
    text = "dummy-token-value /folder/file wordpiece true"
    assert redact(text) == "*** /folder/file wordpiece true"


def test_errors_hide_credentials_in_python_too(monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_KEY", "hunter2hunter2")
    text = "s3://key:hun/ter2@bucket https://hunter2@host hunter2hunter2"
    assert str(InputError(text)) == "s3://key:***@bucket https://***@host ***"
    assert redact(kept := "abfss://data@account/a http://host:80/a@b") == kept


@pytest.mark.parametrize("secret", ["hunter2", "hunter2/x"])
def test_keys_in_an_s3_url_are_refused_and_not_repeated(secret):
    with pytest.raises(InputError, match="has keys in it") as refusal:
        storage.exists(f"s3a://key:{secret}@bucket/data")
    assert "hunter2" not in str(refusal.value)
