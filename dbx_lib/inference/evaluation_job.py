"""What `evaluate` runs on each rank."""

from dataclasses import dataclass, field

import numpy as np

from dbx_lib.data.split import Split
from dbx_lib.inference.trained import TrainedModel
from dbx_lib.launch.heartbeat import heartbeat
from dbx_lib.launch.membership import current_worker
from dbx_lib.training.jobs import Mistake
from dbx_lib.training.tta import TtaSettings


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    metrics: dict[str, float]
    digests: list[str]
    confusion: np.ndarray | None
    worst: list[Mistake] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class EvaluationJob:
    trained: TrainedModel
    split: Split
    tta: TtaSettings
    is_reported: bool

    @heartbeat.watching()
    def __call__(self) -> Evaluation:
        worker = current_worker()
        from dbx_lib.inference.inspection import Inspector
        from dbx_lib.models.saving import named_weights
        from dbx_lib.training.evaluation import Evaluator
        from dbx_lib.training.kernels.swaps import use_faster_kernels
        from dbx_lib.training.state import digest, read_values

        use_faster_kernels(model := self.trained.open())
        digests = worker.gather(digest(read_values(named_weights(model))))
        if self.is_reported or self.tta != TtaSettings():
            evaluator: Evaluator = Inspector(model, self.trained, self.split, self.tta, worker)
        else:
            evaluator = Evaluator(model, self.split, self.trained.experiment, worker)
        metrics = evaluator()
        worst = evaluator.worst() if isinstance(evaluator, Inspector) else []
        assert metrics is not None and evaluator.details
        confusion = evaluator.details.confusion
        return Evaluation(metrics=metrics, digests=digests, confusion=confusion, worst=worst)
