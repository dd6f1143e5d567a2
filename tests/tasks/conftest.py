from typing import get_args

import numpy as np
import pytest

from dbx_lib.tasks import AnyTask
from dbx_lib.tasks.scores import Scores

CLASSES, SIZE = 7, (3, 4)
CLASS_TASKS = [task for task in get_args(AnyTask) if issubclass(task.scores, Scores)]


@pytest.fixture(params=CLASS_TASKS, ids=lambda task: task.type)
def task(request):
    return request.param(num_classes=CLASSES)


@pytest.fixture
def logits(task):
    shape = (11, *task.target.logits_shape(SIZE))
    return 2 * np.random.RandomState(0).randn(*shape).astype(np.float32)


@pytest.fixture
def labels(task):
    """Example 2 is ignored, and so is a part of each mask."""
    random, values = np.random.RandomState(1), 2 if task.target.kind == "set" else CLASSES
    labels = random.randint(values, size=(11, *task.target.shape(SIZE)), dtype=np.int32)
    labels[2] = -1
    if task.target.per_pixel:
        labels[random.rand(*labels.shape) < 0.2] = -1
    return labels
