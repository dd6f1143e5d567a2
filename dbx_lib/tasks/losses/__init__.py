"""What training minimises: a file for each loss, and an entry in `AnyLoss`."""

from dbx_lib.tasks.losses.cross_entropy import CrossEntropy
from dbx_lib.tasks.losses.dice import Dice
from dbx_lib.tasks.losses.own import OwnLoss

AnyLoss = CrossEntropy | Dice | OwnLoss
