"""What a rank is sent to run. The driver can name it without loading TensorFlow."""

from dbx_lib.inference.memory import advising_on_memory
from dbx_lib.training.jobs import Outcome, TrainingJob, training_advice


def train_job(job: TrainingJob) -> Outcome:
    from dbx_lib.training.loop import train_on_rank

    with advising_on_memory("training", training_advice(job.experiment)):
        return train_on_rank(job)
