import contextlib
import gc
import os
import sys
import tempfile
from pathlib import Path

import absl.logging
import hypothesis
import pytest

from tests import runs, s3_server, stack, tiers

os.environ.update(
    MLFLOW_DISABLE_TELEMETRY="true",
    ORT_DISABLE_TELEMETRY="1",
    HF_HUB_OFFLINE="1",
    SPARK_LOCAL_IP="127.0.0.1",
    TF_ENABLE_ONEDNN_OPTS="1",
    TF_CPP_MIN_LOG_LEVEL="2",
    SPARK_SUBMIT_OPTS=runs.JAVA_OPTIONS,
    OPENBLAS_NUM_THREADS="1",  # more of them only spin, in every process that imports NumPy
    PATH=os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or every rank would compile the library again
_FOREIGN = ("DATABRICKS_", "DBX_LIB_", "MLFLOW_TRACKING_", "AWS_", "FSSPEC_", "TFDS_")
_FOREIGN += ("MLFLOW_EXPERIMENT_", "AZURE_")
for name in list(os.environ):
    if name.startswith(_FOREIGN) or name == "MASTER":
        del os.environ[name]
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",  # until a test starts a server
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="dummy-secret-key",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    AZURE_STORAGE_ANON="true",  # so that adlfs never looks for this machine's identity
    AZURE_STORAGE_CONNECTION_STRING="AccountName=a;AccountKey=YQ==;BlobEndpoint=http://127.0.0.1:9/a",
)


# MLflow's migrations close every log handler, and this one would take pytest's capture with it.
absl.logging.get_absl_handler().python_handler.stream = sys.__stderr__
# The same examples on every run, and on a slow machine too.
hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--device", choices=("gpu", "cpu"), help="for tests/gpu; cpu shrinks them")


def pytest_configure(config):
    if config.getoption("device") != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    gc.set_threshold(*gc.get_threshold()[:2], 10**9)  # see collect_garbage


def pytest_ignore_collect(collection_path, config):
    if collection_path == Path(__file__).with_name("cluster"):
        return "HOSTS_KEEP" not in os.environ or None  # which tests/cluster/enter.sh sets
    is_for_gpu = collection_path == Path(__file__).with_name("gpu")
    return (is_for_gpu and not config.getoption("device")) or None


def pytest_collection_modifyitems(config, items):
    if not stack.IS_DBR15:
        left_out = [item for item in items if item.get_closest_marker("horovod")]
        items[:] = [item for item in items if item not in left_out]
        config.hook.pytest_deselected(items=left_out)


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["DBX_LIB_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="module", autouse=True)
def collect_garbage():
    """The only full collections, since each would walk through all of TensorFlow's objects."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def horovod_runner(monkeypatch):
    """The double of Databricks' `sparkdl`, which later tests must not find imported."""
    monkeypatch.syspath_prepend(Path(__file__).parent / "doubles")
    yield
    sys.modules.pop("sparkdl", None)


@pytest.fixture(scope="session")
def s3(request):
    tiers.skip_if_quick(request)
    with s3_server.serve() as store:
        yield store


@pytest.fixture(params=["s3fs", "boto3"])
def s3_client(request, monkeypatch):
    """A Databricks runtime has only boto3."""
    from dbx_lib.storage import stores

    if request.param == "boto3":
        monkeypatch.setitem(sys.modules, "s3fs", None)
    stores._s3.cache_clear()
    yield request.param
    stores._s3.cache_clear()


@pytest.fixture(scope="session")
def working_folders(tmp_path_factory):
    """Apart from the others, all of which pytest lists each time that it makes one."""
    return tmp_path_factory.mktemp("cwd")


@pytest.fixture(autouse=True)
def own_working_folder(working_folders, monkeypatch):
    """MLflow writes to the working folder."""
    monkeypatch.chdir(tempfile.mkdtemp(dir=working_folders))


@pytest.fixture(scope="session")
def running_spark():
    """A list with this process's session, while it has one."""
    yield (sessions := [])
    while sessions:
        sessions.pop().stop()


@pytest.fixture(scope="module", autouse=True)
def no_spark_unless_asked(request, running_spark):
    """The library uses a session that it finds, so a file that takes none must find none."""
    if running_spark and request.path not in tiers.files_that_take("spark", request.session.items):
        running_spark.pop().stop()


@pytest.fixture(scope="module")
def spark(request, running_spark, tmp_path_factory):
    """A session as a notebook has one. It passes to the next file, without its tables."""
    tiers.skip_if_quick(request)
    if not running_spark:
        with contextlib.chdir(tmp_path_factory.mktemp("spark")):
            running_spark.append(runs.start_spark("local[2]"))
    yield (session := running_spark[0])
    for table in session.sql("SHOW TABLES").collect():
        session.sql(f"DROP {'VIEW' if table.isTemporary else 'TABLE'} {table.tableName}")


@pytest.fixture
def shallow_backbones():
    from tests import shallow

    with shallow.backbones():
        yield


@pytest.fixture
def in_process(monkeypatch):
    runs.join_group_of_one(monkeypatch)


@pytest.fixture
def experiment(tmp_path):
    """Its store is not named as the default one, so that a test can tell the two apart."""
    return runs.tiny_experiment(tmp_path, store="tests.db")
