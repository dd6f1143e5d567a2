import os
import sys

import pytest

from tests import runs

os.environ.update(
    MLFLOW_DISABLE_TELEMETRY="true",
    HF_HUB_OFFLINE="1",
    AWS_EC2_METADATA_DISABLED="true",
    SPARK_LOCAL_IP="127.0.0.1",
    TF_ENABLE_ONEDNN_OPTS="1",
    TF_CPP_MIN_LOG_LEVEL="2",
    CUDA_VISIBLE_DEVICES="",
    PATH=os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
)
for name in list(os.environ):
    if name.startswith(("DATABRICKS_", "DBX_LIB_", "MLFLOW_TRACKING_")) or name == "MASTER":
        del os.environ[name]


@pytest.fixture(autouse=True)
def own_working_folder(tmp_path_factory, monkeypatch):
    """MLflow writes to the working folder."""
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    """A session as a notebook has one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("spark"))
        session = runs.start_spark("local[2]")
    yield session
    session.stop()


@pytest.fixture
def in_process(monkeypatch):
    """Makes this process a group of one, which `train` joins, so that nothing is launched."""
    from dbx_lib.launch import membership
    from dbx_lib.launch.worker import Worker

    monkeypatch.setattr(membership, "_worker", Worker())
    monkeypatch.setattr(membership, "_launched", True)


@pytest.fixture
def experiment(tmp_path):
    return runs.tiny_experiment(tmp_path)
