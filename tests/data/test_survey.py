import numpy as np
import pytest

from dbx_lib.data.prepare import sampling
from dbx_lib.errors import InputError
from tests.pictures import numbered_scene, write, write_image_folder, write_mask_folder
from tests.splits import open_split


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("ignore_label", [255, None])
def test_d15_masks_of_0_and_255_are_refused_until_mapped(tmp_path, ignore_label, training):
    keys = write_mask_folder(tmp_path, 3, classes=(0, 255))
    with pytest.raises(InputError) as error:
        open_split(keys, ignore_label=ignore_label, training=training)
    for part in ("masks/000.png", "values 0, 255", "label_map", "{255: 1}"):
        assert part in str(error.value)
    assert len(open_split(keys | {"label_map": {255: 1}}, ignore_label=ignore_label)) == 3


def test_a_single_class_can_be_evaluated_but_not_trained_on(tmp_path):
    keys = write_mask_folder(tmp_path, 3, classes=(0, 0))
    assert len(open_split(keys, training=False)) == 3
    with pytest.raises(InputError, match="single class"):
        open_split(keys)


def test_a_rare_class_outside_the_sample_is_found(tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "SAMPLE_SIZE", 2)
    keys = write_mask_folder(tmp_path, 9, classes=(0, 0))
    write(tmp_path / "masks/007.png", np.ones((16, 16), np.uint8))
    assert len(open_split(keys)) == 9


def test_a_class_folder_too_many_is_found_outside_the_sample(tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "SAMPLE_SIZE", 2)
    write(tmp_path / "emu/a.png", numbered_scene(0)[0])
    with pytest.raises(InputError, match=r"emu/a\.png .* task\.num_classes"):
        open_split(write_image_folder(tmp_path, 8))
