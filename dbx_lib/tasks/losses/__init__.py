"""What training minimises: each loss has an entry in `AnyLoss`."""

from dbx_lib.tasks.losses.classes import CrossEntropy, Dice, Focal, Lovasz, Ohem, Tversky
from dbx_lib.tasks.losses.own import OwnLoss
from dbx_lib.tasks.losses.values import MAE, MSE, Huber

AnyLoss = CrossEntropy | Focal | Dice | Tversky | Lovasz | Ohem | MSE | MAE | Huber | OwnLoss
