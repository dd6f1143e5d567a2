"""A Task scores predictions. Its metrics come from sums, which ranks can add up exactly."""

from dbx_lib.tasks.classification import Classification
from dbx_lib.tasks.segmentation import Segmentation

Task = Segmentation | Classification
