"""Data and run folders on Azurite, through adlfs. `make test-azure` runs this file."""

import base64
import io

import pytest

import dbx_lib
from dbx_lib import storage
from dbx_lib.data.loading.loader import Loader
from dbx_lib.errors import StoreError
from dbx_lib.storage import stores
from tests import azure_server, formats, runs
from tests.splits import assert_helpers_agree, evaluated, numbers, open_split
from tests.test_storage import write_list_and_remove

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def azure():
    with azure_server.serve() as store:
        yield store


def container_of(url):
    return url.removeprefix("abfss://").partition("@")[0]


def test_it_writes_lists_and_removes_under_either_kind_of_url(azure):
    write_list_and_remove(f"{azure.container()}/a")
    write_list_and_remove(f"az://{container_of(azure.container())}")


def test_another_accounts_path_reads_writes_and_removes_nothing_here(azure):
    url = azure.container([("a", b"kept")])
    for other in (url.replace("@testing", "@prod"), url.replace("windows.net", "example")):
        for action in (storage.read_bytes, storage.remove, lambda p: storage.write_bytes(p, b"")):
            with pytest.raises(dbx_lib.InputError, match="Azure's settings here lead to"):
                action(f"{other}/a")
    assert storage.read_bytes(f"{url}/a") == b"kept"


def test_names_are_taken_as_they_are(azure):
    names = sorted(["a", "a#1.png", "a#2.png", "b?.png", "c?", "é [1] 50%.png", "d%20e", "*"])
    url = azure.container()
    for name in names:
        storage.write_bytes(f"{url}/x/{name}", name.encode())
    stored = azure.client.get_container_client(container_of(url)).list_blob_names()
    assert sorted(stored) == [f"x/{name}" for name in names]
    assert [storage.read_bytes(f"{url}/x/{name}").decode() for name in names] == names
    assert [file.name for file in storage.walk_files(f"{url}/x")] == names
    for name in ("*", "a#1.png"):
        storage.remove(f"{url}/x/{name}")
        names.remove(name)
    assert storage.list_names(f"{url}/x") == names


def test_a_listing_holds_no_neighbour_and_may_be_of_one_file(azure):
    url = azure.container([("run-2/a", b"12")])
    assert storage.list_names(f"{url}/run") == list(storage.walk_files(f"{url}/run")) == []
    (file,) = storage.walk_files(f"{url}/run-2", only="a")
    assert [file] == list(storage.walk_files(f"{url}/run-2")) == [storage.stat(f"{url}/run-2/a")]
    storage.write_bytes(f"{url}/run-2/a", b"34")
    assert storage.stat(f"{url}/run-2/a").stamp != file.stamp


def test_empty_and_large_files_and_ranges_past_the_end(azure):
    url, large = azure.container(), bytes(range(256)) * (70 << 12)
    for name, content in (("empty", b""), ("large", large)):
        storage.write_bytes(f"{url}/{name}", content)
        assert storage.read_bytes(f"{url}/{name}") == content
        assert storage.read_range(f"{url}/{name}", len(content), len(content) + 9) == b""


def test_a_data_lakes_folder_is_removed_with_its_files_and_the_container_stays(azure):
    url = azure.container([("run/step/weights", b"1")])
    for folder in ("run", "run/step"):
        blob = azure.client.get_blob_client(container_of(url), folder)
        blob.upload_blob(b"", metadata={"hdi_isfolder": "true"})
    assert [file.name for file in storage.walk_files(url)] == ["run/step/weights"]
    assert storage.list_names(f"{url}/run") == ["step"]
    storage.remove(f"{url}/run/step")
    assert storage.list_names(f"{url}/run") == []
    storage.remove(url)
    assert storage.is_folder(url) and storage.list_names(url) == []


def test_a_write_that_fails_leaves_the_old_file(azure):
    class Failing(io.BytesIO):
        def read(self, size):
            return super().read(size) or 1 / 0

    url = azure.container([("a", b"old")])
    with pytest.raises(ZeroDivisionError):
        storage.write_file(f"{url}/a", Failing(b"new"))
    assert storage.read_bytes(f"{url}/a") == b"old"


def test_a_mistyped_container_is_not_created(azure, experiment):
    with pytest.raises(dbx_lib.InputError, match="Cannot write to the run folder az://mistyped"):
        dbx_lib.train(experiment, "az://mistyped/run", launcher="local")
    assert not storage.exists("az://mistyped")


def test_a_refusal_or_an_outage_is_not_skipped_as_a_bad_picture(azure, tmp_path, monkeypatch):
    keys = formats.folders(tmp_path, [[0, 1]], masks=False)
    split = open_split(keys | {"path": (url := azure.copy_of(tmp_path)), "skip_unreadable": True})
    loader = Loader(split=split, image_size=(4, 4), global_batch_size=2)
    wrong = azure_server.connection_string(azure.port, base64.b64encode(b"wrong").decode())
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", wrong)
    with pytest.raises(dbx_lib.InputError, match="Renew or grant access"):
        evaluated(loader)
    with pytest.raises(dbx_lib.InputError, match="Grant read access"):
        open_split(keys | {"path": url})

    monkeypatch.setenv(
        "AZURE_STORAGE_CONNECTION_STRING", azure_server.connection_string(runs.free_port())
    )
    monkeypatch.setattr(stores, "RETRY_SECONDS", (0,))
    policy = "azure.storage.blob._shared.policies_async.ExponentialRetry.get_backoff_time"
    monkeypatch.setattr(policy, lambda *_: 0)
    with pytest.raises(StoreError, match="keeps failing on abfss://"):
        evaluated(loader)


@pytest.mark.parametrize("name", ["folders", "tfrecord", "parquet"])
def test_each_format_is_read(azure, tmp_path, name, capsys):
    keys = formats.WRITERS[name](tmp_path, [range(5), range(5, 8)], masks=False)
    split = open_split(keys | {"path": azure.copy_of(tmp_path)})
    assert sorted(numbers(split)) == list(range(8))
    if name == "parquet":
        assert_helpers_agree(Loader(split=split, image_size=(4, 4), global_batch_size=2), capsys)


def test_packing_training_resuming_and_predicting(azure, tmp_path, request):
    local = runs.tiny_experiment(tmp_path, epochs=2, checkpoint={"keep": 1})
    data, url = azure.copy_of(tmp_path / "train"), azure.container()
    train = {"type": "mask_folder", "images": f"{data}/images", "masks": f"{data}/masks"}
    packed = dbx_lib.pack(local | {"train_data": train}, f"{url}/packed")
    assert packed["train_data"]["path"] == f"{url}/packed/train"
    experiment, run_dir = local | packed, f"{url}/runs/a"

    paused = dbx_lib.train(experiment, run_dir, workers=2, launcher="local", max_steps=3)
    request.getfixturevalue("in_process")
    result = dbx_lib.train(experiment, run_dir)
    assert (paused.step, result.step, result.mlflow_run_id) == (3, 10, paused.mlflow_run_id)
    assert len(storage.list_names(f"{run_dir}/checkpoints")) <= 2
    client, (run,) = runs.mlflow_runs(local)
    assert runs.logged_steps(client, run, "loss") == list(range(1, 11))
    assert dbx_lib.evaluate(run_dir, checkpoint="last").metrics == pytest.approx(result.metrics)

    dbx_lib.predict(run_dir, train["images"], output=f"{url}/scores")
    assert len(storage.list_names(f"{url}/scores/masks")) == 22
