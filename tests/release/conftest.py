import pytest


@pytest.fixture(scope="session")
def tracking_uri(tmp_path_factory):
    """One MLflow store for all these runs, since making one takes seconds."""
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db"
