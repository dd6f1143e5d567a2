import numpy as np
import pytest

import dbx_lib
from dbx_lib.runs.checkpoints import list_checkpoints
from tests import runs
from tests.pictures import write_image_folder

MODEL = {"name": "resnet18", "width": 1 / 16}


@pytest.fixture(scope="module")
def earlier(tmp_path_factory):
    root = tmp_path_factory.mktemp("earlier")
    keys = {"task": "classification", "model": MODEL, "validation_data": None, "eager": True}
    experiment = runs.tiny_experiment(root, **keys, train_data=write_image_folder(root / "a", 4))
    with pytest.MonkeyPatch.context() as patch:
        runs.join_group_of_one(patch)
        return experiment, dbx_lib.train(experiment, root / "run", max_steps=1).run_dir


def kept(experiment, run_dir, tmp_path):
    """The layers whose kernels a run at rate 0 has from the earlier one."""
    still = {"optimizer": {"name": "sgd", "learning_rate": 0}, "seed": 1}
    dbx_lib.train(experiment | still, tmp_path / "run", max_steps=1)
    before, after = runs.weights_of(run_dir), runs.weights_of(tmp_path / "run")
    same = [n for n in after if n.endswith("kernel") and np.array_equal(after[n], before.get(n))]
    return {name.split("/")[0] for name in same}


@pytest.mark.parametrize(
    ("classes", "keeps_head"), [(("cat", "dog"), True), (("ant", "bee"), False)]
)
def test_an_earlier_run_gives_its_head_only_to_the_same_classes(
    earlier, tmp_path, in_process, classes, keeps_head
):
    experiment, run_dir = earlier
    data = write_image_folder(tmp_path / "b", 4, classes=classes)
    layers = kept(
        experiment | {"model": MODEL | {"weights": run_dir}, "train_data": data}, run_dir, tmp_path
    )
    assert (len(layers - {"logits"}), "logits" in layers) == (20, keeps_head)


def test_a_classifiers_checkpoint_is_a_backbone_for_pspnet(earlier, tmp_path, in_process):
    run_dir = earlier[1]
    weights = f"{run_dir}/checkpoints/{list_checkpoints(run_dir)[0]}"
    model = {"name": "pspnet", "backbone": "resnet18", "width": 1 / 16, "weights": weights}
    assert (
        len(kept(runs.tiny_experiment(tmp_path, model=model, eager=True), run_dir, tmp_path)) == 20
    )


def test_a_run_of_another_backbone_is_refused_before_launch(earlier, tmp_path):
    experiment, run_dir = earlier
    with pytest.raises(dbx_lib.InputError, match=r"holds a resnet18 .* the model is a resnet50"):
        dbx_lib.train(
            experiment | {"model": {"name": "resnet50", "weights": run_dir}}, tmp_path / "run"
        )
