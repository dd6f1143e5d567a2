import pytest

from dbx_lib import InputError, storage
from dbx_lib.redaction import is_masked, keep_secret, redact, redact_setting, without_masked


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("postgresql://ann:p@ss@db.example/x", "postgresql://ann:***@db.example/x"),
        ("https://a.example/f?sv=1&sig=abc%2F&sp=r", "https://a.example/f?sv=1&sig=***&sp=r"),
        ("mysql://db/x?passwd=abc&charset=utf8", "mysql://db/x?passwd=***&charset=utf8"),
        ("at https://a.example?code=abc, or", "at https://a.example?code=*** or"),
        ("https://a.example/f?abc&dl=1", "https://a.example/f?***&dl=1"),
        ("https://a.example/#id=abc", "https://a.example/#id=***"),
        ("https://a.example:80?word=a@b", "https://a.example:***"),
        ("postgresql://ann:12/34@db/x", "postgresql://ann:***@db/x"),
        ("mssql:///?odbc_connect=UID%3Da%3BPWD%3Dabc", "mssql:///?odbc_connect=***"),
        ("mssql://db/x?driver=SQL+Server;Word=abc", "mssql://db/x?driver=SQL+Server;Word=***"),
        ("Driver={SQL Server};PWD={a; b}}c};UID=a", "Driver={SQL Server};PWD=***;UID=a"),
        ("AccountName=a;AccountKey=YQ==;", "AccountName=a;AccountKey=***;"),
        ("'s3://b/k?X-Amz-Signature=abc' failed", "'s3://b/k?X-Amz-Signature=***' failed"),
        ("http://a.example:5000/ann@example.com", "http://a.example:5000/ann@example.com"),
        ("abfss://data@account.example/x", "abfss://data@account.example/x"),
    ],
)
def test_urls_lose_their_secrets_and_nothing_else(text, expected):
    assert redact(text) == expected


@pytest.mark.parametrize(
    "name",
    [
        "cats/what?size=large&id=7.png",
        "s3://bucket/what?size=large&id=7.png",
        "abfss://data@account.dfs.core.windows.net/a;b=1#c=2?.png",
        "gs://bucket/pwd=3/bypass=1/a@2x.png",
        "https://a.example/day=3/a#1.png",
        "https://a.example/a.npz?download=true",
        "sqlite:////runs/mlflow.db?timeout=20",
    ],
)
def test_names_of_files_stay_as_they_are(name):
    assert redact(name) == redact_setting(name) == name
    assert not is_masked(name)


@pytest.mark.parametrize(
    ("address", "usable"),
    [
        (
            "postgresql://ann:hunter 2'@db/x?sslmode=require",
            "postgresql://ann@db/x?sslmode=require",
        ),
        ("mysql://db/x?word=a 'hunter2'&charset=utf8&pwd=hunter2", "mysql://db/x?charset=utf8"),
        ("mssql://db?odbc_connect=Driver=SQL Server;Word=hunter2", "mssql://db"),
        ("https://ann:hunter2@a.example/mlflow", "https://a.example/mlflow"),
        ("https://hunter2@a.example?hunter2", "https://a.example"),
    ],
)
def test_an_address_is_masked_whole_and_in_the_errors_that_quote_it(address, usable, monkeypatch):
    monkeypatch.setattr("dbx_lib.redaction._known", set())
    stored = redact_setting(address)
    assert "hunter" not in stored and redact_setting(stored) == stored
    assert is_masked(stored) and without_masked(stored) == usable
    keep_secret(address)
    assert redact(f"Cannot open '{address}' now") == f"Cannot open '{stored}' now"
    assert "hunter" not in redact(f"Max retries with url: /?{address.partition('?')[2]}")


def test_a_local_store_is_still_found_if_a_password_is_part_of_its_path(monkeypatch):
    monkeypatch.setenv("DB_PASS", "postgres")
    assert redact("postgres") == "***"
    assert redact_setting("sqlite:////postgres/a.db?x=1") == "sqlite:////postgres/a.db?x=***"


def test_a_stored_url_that_has_lost_its_secret_is_not_requested():
    with pytest.raises(InputError, match="stored without its secrets"):
        storage.read_bytes("http://127.0.0.1:9/a.npz?code=***")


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
