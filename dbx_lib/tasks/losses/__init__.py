"""What training minimises: a file for each loss, and an entry in `AnyLoss`."""

from dbx_lib.tasks.losses.cross_entropy import CrossEntropy

AnyLoss = CrossEntropy
