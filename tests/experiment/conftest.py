import pytest


@pytest.fixture
def plain():
    """The smallest valid experiment."""
    return {
        "task": {"type": "segmentation", "num_classes": 3},
        "model": {"name": "pspnet"},
        "image_size": 32,
        "train_data": {"type": "mask_folder", "images": "data/images", "masks": "data/masks"},
        "optimizer": {"name": "sgd"},
        "global_batch_size": 8,
        "epochs": 2,
    }
