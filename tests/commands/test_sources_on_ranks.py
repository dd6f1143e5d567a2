"""Uneven files, broken files, TFDS and `data.load` on three real ranks, in one launch."""

import os

import numpy as np
import pytest

import dbx_lib
from tests import formats, runs
from tests.pictures import encode, numbered_scene, numbers_of, write

pytestmark = pytest.mark.cluster

WORKERS = 3


def on_each_rank(root, experiments, tiny):
    import keras

    from tests import builders

    size = dbx_lib.current_worker().size
    found = {name: dbx_lib.train(e, root / f"{name}-{size}") for name, e in experiments.items()}
    uneven = experiments["uneven"]["train_data"]
    shape = {"image_size": 16, "global_batch_size": 8}
    training = dbx_lib.data.load(uneven, training=True, **shape)
    if dbx_lib.current_worker().rank == 0:
        next(iter(training))
    datasets = [training, training, dbx_lib.data.load(uneven, **shape)]
    found["numbers"] = [[numbers_of(x) for x, _ in d.as_numpy_iterator()] for d in datasets]
    found["steps"] = [(d.steps_per_epoch, len(d)) for d in datasets]

    keras.utils.set_random_seed(0)
    model = builders.without_dropout((16, 16, 3), 2)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=255)
    model.compile(keras.optimizers.SGD(0.1), loss)
    validation = dbx_lib.data.load(tiny, **shape)
    history = dbx_lib.distribute(model).fit(
        training, validation_data=validation, epochs=2, verbose=0
    )
    return found | {"history": history.history, "lost": lose_most(root, experiments["broken"])}


def lose_most(root, experiment):
    """What `train` says when 16 of 22 pictures go as it begins."""
    import keras

    def lose(logs):
        for number in range(16):
            (folder / f"images/{number:03}.png").unlink(missing_ok=True)

    worker = dbx_lib.current_worker()
    folder = root / f"lost-{worker.size}"
    keys = worker.broadcast(worker.rank == 0 and formats.folders(folder, [range(22)], masks=True))
    data = {"train_data": keys | {"skip_unreadable": True}, "validation_data": None}
    experiment = experiment | data
    callback = keras.callbacks.LambdaCallback(on_train_begin=lose)
    with pytest.raises(dbx_lib.InputError) as raised:
        dbx_lib.train(experiment, f"{folder}-run", callbacks=[callback])
    return str(raised.value).partition(". ")[0]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def experiments(root):
    def experiment(**keys):
        made = runs.tiny_experiment(root, "without_dropout", optimizer="sgd", epochs=2, **keys)
        made["model"]["sync_batch_norm"] = True
        return made

    uneven = formats.parquet(root / "uneven", [range(40), range(40, 42), []], masks=True)
    broken = formats.folders(root / "broken", [range(12)], masks=True) | {"skip_unreadable": True}
    jpeg = encode(numbered_scene(0)[0], "JPEG")
    for number, content in enumerate([jpeg[: len(jpeg) // 2], b"", b"<html></html>"]):
        write(root / "broken/images" / f"00{number}.png", content)
    return {
        "uneven": experiment(train_data=uneven, validation_data=uneven, global_batch_size=8),
        "broken": experiment(train_data=broken, validation_data=broken),
    }


@pytest.fixture(scope="module")
def results(root, experiments):
    """Alone, and by rank."""
    tiny = formats.arrays(None, [range(2)], masks=True)
    options = {"root": root, "experiments": experiments, "tiny": tiny}
    with pytest.MonkeyPatch.context() as patch:
        runs.join_group_of_one(patch)
        alone = on_each_rank(**options)
    return alone, dbx_lib.run(on_each_rank, workers=WORKERS, launcher="local", **options)


def test_d11_files_of_40_2_and_0_rows_train_in_step_and_evaluate_42(root, results):
    alone, ranks = results
    result = ranks[0]["uneven"]
    assert (result.step, result.workers, result.metrics["val_examples"]) == (10, WORKERS, 42)
    assert result.metrics == pytest.approx(alone["uneven"].metrics, abs=1e-3)
    assert runs.largest_difference(root / "uneven-1", root / "uneven-3") < 1e-5


def test_d17_skipping_is_counted_and_keeps_the_ranks_in_step(root, results, experiments):
    for result in (results[0]["broken"], results[1][0]["broken"]):
        assert (result.step, result.skipped_examples) == (6, 6)
        assert (result.metrics["val_examples"], result.metrics["val_skipped"]) == (9, 3)
    assert runs.largest_difference(root / "broken-1", root / "broken-3") < 1e-5
    client, _ = runs.mlflow_runs(experiments["broken"])
    assert client.get_run(result.mlflow_run_id).data.metrics["skipped_examples"] == 6


def test_lost_data_stops_every_rank_at_the_step_where_it_stops_one_worker(results):
    alone, ranks = results
    assert "training examples up to step" in alone["lost"]
    assert [rank["lost"] for rank in ranks] == [alone["lost"]] * WORKERS


def test_load_gives_each_rank_its_part_of_the_same_batches(results):
    alone, ranks = results
    assert [found["steps"] for found in (alone, *ranks)] == [[(5, 5), (5, 5), (6, 6)]] * 4
    first, second, evaluation = (
        [[n for batch in step for n in batch] for step in zip(*shares, strict=True)]
        for shares in zip(*(found["numbers"] for found in ranks), strict=True)
    )
    assert [first, second] == alone["numbers"][:2] and first != second
    assert sorted(np.concatenate(evaluation)) == list(range(42))


def test_load_feeds_fit_even_where_a_rank_has_nothing_to_evaluate(results):
    histories = [found["history"] for found in results[1]]
    assert histories == [histories[0]] * WORKERS
    assert np.isfinite(histories[0]["val_loss"]).all() and np.diff(histories[0]["loss"]) < 0


def test_d13_tfds_is_prepared_once_by_the_driver(tmp_path):
    keys = formats.tfds(tmp_path / "tfds", [range(10)], masks=True)
    experiment = runs.tiny_experiment(tmp_path, epochs=1) | {
        "train_data": keys | {"split": "train[:80%]"},
        "validation_data": keys | {"split": "train[80%:]+test"},
    }
    result = dbx_lib.train(experiment, tmp_path / "run", workers=2, launcher="local")
    assert (result.step, result.metrics["val_examples"]) == (2, 4)
    assert (tmp_path / "tfds/downloads/manual/prepared_by.txt").read_text() == f"{os.getpid()}\n"
