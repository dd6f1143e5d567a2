"""What `evaluate` runs on each rank."""

from dataclasses import dataclass

from dbx_lib.data.split import Split
from dbx_lib.inference.memory import EVALUATION_ADVICE, advising_on_memory
from dbx_lib.inference.records import Evaluation
from dbx_lib.inference.trained import TrainedModel
from dbx_lib.inference.tta import TtaSettings
from dbx_lib.launch.heartbeat import heartbeat
from dbx_lib.launch.membership import current_worker


@dataclass(frozen=True, kw_only=True)
class EvaluationJob:
    trained: TrainedModel
    split: Split
    tta: TtaSettings
    worst: int = 0  # how many examples of the highest losses become the samples
    keeps_records: bool = False  # of each example
    sums_curves: bool = False  # of precision and recall, and of calibration

    @heartbeat.watching()
    @advising_on_memory("evaluation", EVALUATION_ADVICE)
    def __call__(self) -> tuple[Evaluation, list[str]]:
        """Also returns the digest of each rank's weights."""
        worker = current_worker()
        from dbx_lib.inference.evaluator import Evaluator
        from dbx_lib.inference.stored_model import digest, read_values
        from dbx_lib.models.kernels import use_faster_kernels
        from dbx_lib.models.saving import named_weights

        use_faster_kernels(model := self.trained.open())
        digests = worker.gather(digest(read_values(named_weights(model))))
        parts = model, self.split, self.trained.experiment, worker, self.tta
        found = Evaluator(
            *parts,
            finds_worst=bool(self.worst),
            most_samples=self.worst,
            keeps_records=self.keeps_records,
            sums_curves=self.sums_curves,
        )()
        assert found
        return found, digests


@dataclass(frozen=True)
class EvaluationJobs:
    """Several evaluations in one launch."""

    jobs: list[EvaluationJob]

    def __call__(self) -> list[Evaluation]:
        return [job()[0] for job in self.jobs]
