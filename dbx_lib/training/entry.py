"""What a rank is sent to run. The driver can name it without loading TensorFlow."""

from dbx_lib.training.jobs import Outcome, TrainingJob


def train_job(job: TrainingJob) -> Outcome:
    from dbx_lib.training.loop import train_on_rank

    return train_on_rank(job)
