"""Data and run folders on a real S3 server."""

import pytest

import dbx_lib
from dbx_lib import storage
from dbx_lib.data.loading.loader import Loader
from dbx_lib.storage import stores
from tests import formats, runs
from tests.pictures import encode, numbered_scene
from tests.splits import assert_helpers_agree, evaluated, numbers, open_split

pytestmark = pytest.mark.usefixtures("s3_client")


def test_a_listing_goes_on_past_1000_keys(s3, monkeypatch):
    monkeypatch.setattr("dbx_lib.data.prepare.sampling.SAMPLE_SIZE", 5)
    picture = encode(numbered_scene(0)[0])
    names = [f"cat/{number}.png" for number in range(1100)] + ["zebra/é [1].png"]
    url = s3.bucket([("cat/", b""), ("empty/", b""), *((name, picture) for name in names)])
    before, split = s3.listings, open_split({"type": "image_folder", "path": url})
    assert (len(split), split.class_names()) == (
        1101,
        ["cat", "zebra"],
    ) and s3.listings > before + 1
    assert split.decoder(split.source.read([1100])[0]).label == 1


@pytest.mark.parametrize("name", ["folders", "tfrecord", "parquet"])
@pytest.mark.parametrize("fault", ["503", "cut"])
def test_a_passing_error_is_ridden_out(s3, tmp_path, name, fault):
    keys = formats.WRITERS[name](tmp_path, [[0, 1]], masks=False)
    split = open_split(keys | {"path": s3.copy_of(tmp_path), "skip_unreadable": True})
    s3.faults[:] = [fault]
    assert numbers(split) == [0, 1] and not s3.faults


def test_a_store_that_stays_down_is_named_and_not_taken_for_a_bad_file(s3, tmp_path, monkeypatch):
    keys = formats.parquet(tmp_path, [[0, 1]], masks=False)
    split = open_split(keys | {"path": (url := s3.copy_of(tmp_path)), "skip_unreadable": True})
    monkeypatch.setattr(stores, "RETRY_SECONDS", (0,))
    monkeypatch.setattr(stores.locate(url)[0], "retries", 1, raising=False)
    monkeypatch.setattr(s3, "faults", ["cut"] * 100)
    with pytest.raises(dbx_lib.RunError, match=r"keeps failing on s3://.*part-0\.parquet"):
        numbers(split)


@pytest.mark.parametrize("s3_client", ["s3fs"], indirect=True)  # its client has a thread
@pytest.mark.parametrize("name", ["folders", "parquet"])
def test_helper_processes_read_the_store(s3, tmp_path, name, capsys):
    keys = formats.WRITERS[name](tmp_path, [range(5), range(5, 8)], masks=False)
    split = open_split(keys | {"path": s3.copy_of(tmp_path)})
    assert_helpers_agree(Loader(split=split, image_size=(4, 4), global_batch_size=2), capsys)


def test_a_mistyped_bucket_is_not_created(s3, experiment):
    with pytest.raises(dbx_lib.InputError, match="Cannot write to the run folder s3://mistyped"):
        dbx_lib.train(experiment, "s3://mistyped/run", launcher="local")
    assert not storage.exists("s3://mistyped")


@pytest.mark.parametrize("s3_client", ["boto3"], indirect=True)  # the launched ranks have s3fs
def test_a_run_lives_on_s3_and_resumes_there(s3, spark, tmp_path, request):
    parts = [range(20), range(20, 22)]
    formats.tfrecord(tmp_path / "records", parts, masks=True)
    experiment = runs.tiny_experiment(tmp_path, epochs=2, checkpoint={"keep": 1}) | {
        "train_data": {"type": "tfrecord", "path": s3.copy_of(tmp_path / "records")},
        "validation_data": formats.dataframe(None, [range(22, 29)], masks=True),
    }
    run_dir = f"{s3.bucket()}/runs/a"
    paused = dbx_lib.train(experiment, run_dir, workers=2, launcher="spark-barrier", max_steps=3)
    request.getfixturevalue("in_process")
    s3.faults[:] = ["503", "cut"]
    result = dbx_lib.train(experiment, run_dir)
    assert (paused.step, result.step, result.mlflow_run_id) == (3, 10, paused.mlflow_run_id)
    assert len(storage.list_names(f"{run_dir}/checkpoints")) <= 2 and not s3.faults
    assert dbx_lib.evaluate(run_dir, checkpoint="last").metrics == pytest.approx(result.metrics)
    assert dbx_lib.load_model(run_dir).output_shape == (None, 16, 16, 2)
    assert len({name.split(".")[3] for name in storage.list_names(f"{run_dir}/tensorboard")}) == 2
    client, (run,) = runs.mlflow_runs(experiment)
    assert runs.logged_steps(client, run, "loss") == list(range(1, 11))


def test_an_expired_credential_is_not_skipped_as_a_bad_picture(s3, tmp_path):
    keys = formats.folders(tmp_path, [[0, 1]], masks=False)
    split = open_split(keys | {"path": s3.copy_of(tmp_path), "skip_unreadable": True})
    s3.faults[:] = ["403"]
    with pytest.raises(dbx_lib.InputError, match=r"ExpiredToken.*Renew"):
        evaluated(Loader(split=split, image_size=(4, 4), global_batch_size=2))
