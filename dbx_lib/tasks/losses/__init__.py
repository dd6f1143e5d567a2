"""What training minimises: each loss has an entry in `AnyLoss`."""

from dbx_lib.tasks.losses.boxes import BoxLoss
from dbx_lib.tasks.losses.classes import CrossEntropy, Dice, Focal, Lovasz, Ohem, Tversky
from dbx_lib.tasks.losses.own import OwnLoss
from dbx_lib.tasks.losses.values import MAE, MSE, Huber

_OfClasses = CrossEntropy | Focal | Dice | Tversky | Lovasz | Ohem
AnyLoss = _OfClasses | MSE | MAE | Huber | BoxLoss | OwnLoss
