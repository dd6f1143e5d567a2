import pytest

from tests import runs


@pytest.fixture(scope="session")
def tracking_uri(tmp_path_factory):
    return runs.empty_store(tmp_path_factory.mktemp("mlflow"))
