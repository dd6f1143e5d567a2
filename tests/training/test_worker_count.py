"""Promises 1, 3 and 5: several experiments in this process, and in one launch each of 2 and 3."""

import functools

import numpy as np
import pytest

import dbx_lib
from tests import multilabel_data, runs, shallow
from tests.pictures import numbered_scene, write, write_image_folder

SGD = {"name": "sgd", "learning_rate": 0.02, "momentum": 0.9}


def unevenly_ignored(root):
    experiment = runs.tiny_experiment(root, optimizer=SGD, epochs=2)
    experiment["loader"] = {"cache": "memory", "cache_gigabytes": 2e-5}  # for most, not all
    experiment["loader"]["processes"] = 2
    for number in range(0, 22, 2):
        mask = numbered_scene(number)[1]
        mask[:number] = 255
        write(root / "train" / "masks" / f"{number:03}.png", mask)
    return experiment


def with_a_rare_class(root):
    experiment = runs.tiny_experiment(root, optimizer=SGD, epochs=2, balanced_sampling=1)
    for number in range(3, 22):
        write(root / "train" / "masks" / f"{number:03}.png", np.zeros((16, 16), np.uint8))
    experiment["loader"] = {"cache": "memory", "processes": 2}
    crop = {"name": "random_crop", "foreground": 0.5, "evaluation_overlap": 0.25}
    return experiment | {"image_size": 6, "augment": [crop, "random_quarter_turn"]}


def with_every_loss(root, passes):
    """Most masks are wholly ignored, so in most steps some rank and some pass has no label."""
    own = {"function": f"{runs.BUILDERS}:squared_error", "weight": 2}
    experiment = runs.tiny_experiment(root, optimizer=SGD, epochs=1, validation_data=None) | {
        "model": {"builder": f"{runs.BUILDERS}:with_activity_penalty"},
        "loss": ["cross_entropy", {"name": "dice", "weight": 0.5}, own],
        "augment": ["random_flip", {"name": "mixup", "probability": 0.3}],
        "global_batch_size": 7,
        "accumulation_steps": passes,
    }
    for number in range(22):
        mask = numbered_scene(number)[1]
        mask[: 16 if number % 3 else number // 2] = 255
        write(root / "train" / "masks" / f"{number:03}.png", mask)
    return experiment


def multilabel(root):
    source = multilabel_data.parquet(root / "rows", multilabel_data.names(24))
    experiment = multilabel_data.experiment(root, source) | {"optimizer": SGD, "epochs": 1}
    return experiment | {"global_batch_size": 5, "reports": {"pictures": False}}


def pspnet_on_two_images(root):
    model = {"name": "pspnet", "backbone": "resnet18", "width": 0.0625}
    return runs.tiny_experiment(
        root,
        model=model,
        optimizer=SGD,
        global_batch_size=2,
        image_size=32,
        validation_data=None,
    )


def two_masks(root):
    data = {"type": "mask_folder", "images": str(root / "images"), "masks": str(root / "masks")}
    cases = {"a": ([0, 0, 0, 0], [0, 0, 0, 0]), "b": ([0, 1, 1, 1], [0, 0, 1, 1])}
    for name, (truth, prediction) in cases.items():
        write(root / "masks" / f"{name}.png", np.array([truth], np.uint8))
        write(root / "images" / f"{name}.png", np.array([prediction], np.uint8) * 255)
    experiment = runs.tiny_experiment(root, "green_is_class_one", validation_data=data, epochs=1)
    return experiment | {"image_size": [1, 4], "optimizer": {"name": "sgd", "learning_rate": 0}}


def classifier(root):
    return runs.tiny_experiment(root, epochs=1) | {
        "task": {"type": "classification"},
        "model": {"name": "resnet18", "width": 0.0625, "per_worker": True},
        "train_data": write_image_folder(root / "pets", 24, size=(40, 40)),
        "validation_data": None,
        "validation_fraction": 0.25,
        "image_size": 40,
    }


def train_all(root, experiments):
    size, results = dbx_lib.current_worker().size, {}
    for name, experiment in experiments.items():
        try:
            limit = 1 if name == "pspnet" else None
            with shallow.backbones():
                results[name] = dbx_lib.train(experiment, f"{root}/{name}-{size}", max_steps=limit)
        except (dbx_lib.RunError, dbx_lib.InputError) as error:
            results[name] = str(error)
            break
    return results


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("counts")


@pytest.fixture(scope="module")
def results(root):
    experiments = {
        "uneven": unevenly_ignored(root / "uneven"),
        "rare": with_a_rare_class(root / "rare"),
        "losses": with_every_loss(root / "losses", 1),
        "accumulated": with_every_loss(root / "accumulated", 2),
        "multilabel": multilabel(root / "multilabel"),
        "masks": two_masks(root / "masks"),
        "pspnet": pspnet_on_two_images(root / "pspnet"),
        "classifier": classifier(root / "classifier"),
        "drifting": runs.tiny_experiment(root / "drifting", "drifting"),
    }
    plans = {
        1: ["uneven", "rare", "masks", "losses", "accumulated", "multilabel", "pspnet"],
        2: ["uneven", "masks", "losses", "pspnet", "classifier", "drifting"],
        3: ["uneven", "rare", "masks", "accumulated", "multilabel"],
    }
    jobs = {
        count: functools.partial(train_all, str(root), {name: experiments[name] for name in names})
        for count, names in plans.items()
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        launched = {n: dbx_lib.run(jobs[n], workers=n, launcher="local") for n in (2, 3)}
        runs.join_group_of_one(patch)
        return launched | {1: [jobs[1]()]}


@pytest.mark.cluster
@pytest.mark.parametrize("count", [2, 3])
def test_weights_and_metrics_do_not_depend_on_the_worker_count(results, root, count):
    """A batch of 4, which 3 does not divide, with masks that are partly and wholly ignored."""
    assert runs.largest_difference(root / "uneven-1", root / f"uneven-{count}") < 1e-5
    alone, together = results[1][0]["uneven"], results[count][0]["uneven"]
    assert together.metrics == pytest.approx(alone.metrics, abs=1e-3)
    assert together.weights_sha256 == together.weights_sha256[:1] * count
    assert all(rank["uneven"] == together for rank in results[count])


@pytest.mark.cluster
@pytest.mark.parametrize("other", ["losses-2", "accumulated-1", "accumulated-3"])
def test_losses_and_activity_penalties_count_alike_on_any_workers_and_passes(results, root, other):
    assert results[1][0]["losses"].step == 3
    assert runs.largest_difference(root / "losses-1", root / other) < 1e-5


@pytest.mark.cluster
def test_balanced_sampling_and_foreground_crops_do_not_depend_on_the_worker_count(results, root):
    assert runs.largest_difference(root / "rare-1", root / "rare-3") < 1e-5
    alone, together = (results[count][0]["rare"].metrics for count in (1, 3))
    assert together == pytest.approx(alone, abs=1e-3)


@pytest.mark.cluster
def test_multilabel_does_not_depend_on_the_worker_count(results, root):
    assert runs.largest_difference(root / "multilabel-1", root / "multilabel-3") < 1e-5
    alone, together = (results[count][0]["multilabel"].metrics for count in (1, 3))
    assert together == pytest.approx(alone, abs=1e-5) and alone["val_f1"] > 0


@pytest.mark.cluster
@pytest.mark.parametrize("count", [1, 2, 3])
def test_d3_miou_is_pooled_even_where_a_rank_has_no_example(results, count):
    metrics = results[count][0]["masks"].metrics
    assert metrics["val_miou"] == pytest.approx((5 / 6 + 2 / 3) / 2) == 0.75
    assert (metrics["val_accuracy"], metrics["val_examples"]) == (7 / 8, 2)
    right, wrong = np.log1p(np.exp([-0.5, 0.5]))
    assert metrics["val_loss"] == pytest.approx((7 * right + wrong) / 8)


@pytest.mark.cluster
def test_d10_one_image_per_worker_equals_one_worker_with_both(results, root):
    assert results[2][0]["pspnet"].step == 1
    assert runs.largest_difference(root / "pspnet-1", root / "pspnet-2") < 1e-4


def test_d10_without_synchronised_norm_the_branch_is_named(tmp_path):
    experiment = pspnet_on_two_images(tmp_path)
    experiment["model"]["per_worker"] = True
    with pytest.raises(dbx_lib.InputError, match=r"1x1 pyramid branch.*sync_batch_norm"):
        dbx_lib.train(experiment, "run", workers=2)


@pytest.mark.cluster
@pytest.mark.usefixtures("shallow_backbones")
def test_unsynchronised_norm_still_gives_every_rank_the_same_moved_statistics(results, root):
    result = results[2][0]["classifier"]
    assert len(set(result.weights_sha256)) == 1
    assert result.metrics["val_examples"] == 6
    assert np.abs(runs.weights_of(result.run_dir)["stem_norm1/moving_mean"]).min() > 0
    assert dbx_lib.load_model(result.run_dir).output_shape == (None, 2)


@pytest.mark.cluster
def test_ranks_that_disagree_stop_and_save_nothing(results, root):
    assert all("rank 1 has other weights" in rank["drifting"] for rank in results[2])
    assert runs.saved_steps(root / "drifting-2") == []
