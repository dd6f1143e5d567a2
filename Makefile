# The versions to work with: dbr15 to dbr18, or current. Each has its pins in conf/pins.
STACK := dbr15
VENV := $(if $(filter dbr15,$(STACK)),.venv,.venv-$(STACK))
BIN := $(VENV)/bin
READY := $(VENV)/.ready
SETUP := conf/setup_env.sh pyproject.toml $(filter-out %/torch.txt,$(wildcard conf/pins/*.txt))
TORCH := .venv-torch
# For test-gpu and benchmark-gpu: gpu, or cpu to run them shrunk; and dbr17 or current.
DEVICE := gpu
GPU_STACK := dbr17
GPU_BIN := .venv-$(GPU_STACK)/bin
# The files go to the two processes in the order that tests/tiers.py gives them.
PYTEST = $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
# What test-cluster-short runs.
CLUSTER_TESTS := killed_host and spark-barrier

.PHONY: setup demo test test-quick test-release test-stacks lint reference benchmark wheel
.PHONY: test-install test-install-short test-azure test-mpi test-cluster test-cluster-short
.PHONY: setup-gpu test-gpu benchmark-gpu

setup: $(READY)

$(READY): $(SETUP)
	@bash conf/setup_env.sh $(VENV) $(STACK)
	@touch $@

demo: $(READY)
	$(BIN)/dbx-lib demo

test: $(READY)
	$(PYTEST) -m "not release" $(TESTS)

# All that needs no launched ranks, no Spark and no server, less a few tests marked `slow`.
test-quick: $(READY)
	$(PYTEST) --quick $(TESTS)

# What CI leaves out. With TESTS it runs only those of them that are marked `release`.
test-release: $(READY)
	$(PYTEST) -m release $(TESTS)
ifeq ($(TESTS),)
	$(MAKE) test-azure test-install
	$(MAKE) test-cluster-short CLUSTER_TESTS="loopback or (one_rank and gloo)"
	$(MAKE) test-gpu benchmark-gpu DEVICE=cpu
endif

# A short selection on the other stacks, and a run that moves from dbr15 to dbr17.
test-stacks:
	$(MAKE) test STACK=dbr17 TESTS="-m 'short and not release'"
	$(MAKE) test STACK=current TESTS="-m 'short and not release'"
	$(MAKE) test STACK=dbr15 TESTS=tests/across_stacks.py

# Azurite is Microsoft's stand-in for Azure's storage. Later versions need a newer Node.js than 20.
test-azure: $(READY) .azurite/node_modules
	$(BIN)/pytest tests/on_azure.py $(TESTS)

.azurite/node_modules:
	@bash conf/apt_install.sh npm:npm
	npm install --prefix .azurite --ignore-scripts --no-audit --no-fund --loglevel error azurite@3.35.0

test-install: test-install-short $(READY)
	$(BIN)/pytest tests/databricks/dry_install.py

test-install-short: wheel
	$(MAKE) setup STACK=current
	tests/install.sh "$(CURDIR)/.venv-current/bin/python"

# HorovodRunner uses MPI, so this runs the launchers' contract on a Horovod built with Open MPI.
test-mpi: $(VENV)-mpi/.ready
	$(VENV)-mpi/bin/pytest tests/launch/test_contract.py -k horovod-runner

# A driver and two workers as separate hosts, in namespaces. The MPI build has Gloo too.
test-cluster: $(VENV)-mpi/.ready
	tests/cluster/enter.sh $(VENV)-mpi/bin/pytest tests/cluster $(TESTS)

test-cluster-short: $(READY)
	tests/cluster/enter.sh --if-allowed $(BIN)/pytest tests/cluster -k "$(CLUSTER_TESTS)"

$(VENV)-mpi/.ready: $(SETUP)
	@bash conf/apt_install.sh mpicxx:libopenmpi-dev mpirun:openmpi-bin
	@bash conf/setup_env.sh $(VENV)-mpi dbr15 mpi
	@touch $@

# PETS names the Oxford-IIIT Pet folder, for the input races.
benchmark: $(READY) $(TORCH)/.ready
	$(BIN)/python -m benchmarks.speed --torch $(TORCH)/bin/python $(if $(PETS),--pets "$(PETS)")

# Apart from the stacks, since PyTorch and TensorFlow each pin their own CUDA libraries.
$(TORCH)/.ready: conf/pins/torch.txt
	python3 -m venv $(TORCH)
	$(TORCH)/bin/pip install --quiet -r $<
	@touch $@

# The GPU is looked for first, since CUDA's libraries take gigabytes. TensorFlow pins them itself.
setup-gpu:
ifneq ($(DEVICE),cpu)
	@nvidia-smi --list-gpus || { echo "Found no NVIDIA GPU. DEVICE=cpu runs shrunk." >&2; exit 1; }
endif
	$(MAKE) setup STACK=$(GPU_STACK)
ifneq ($(DEVICE),cpu)
	$(GPU_BIN)/python -m pip install --quiet -c conf/pins/$(GPU_STACK).txt "tensorflow[and-cuda]"
endif

test-gpu: setup-gpu
	$(GPU_BIN)/pytest --device=$(DEVICE) tests/gpu $(TESTS)

# PHOTOS names a folder of JPEG files, and OPTIONS holds more flags.
benchmark-gpu: setup-gpu $(TORCH)/.ready
	$(GPU_BIN)/python -m benchmarks.speed.gpu --device $(DEVICE) --torch $(TORCH)/bin/python \
		$(if $(PHOTOS),--photos "$(PHOTOS)") $(OPTIONS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

reference: $(READY)
	$(BIN)/python docs/make_reference.py

# Needs only pip, so that a deployment does not build the development environment.
wheel:
	rm -rf build dist
	python3 -m pip wheel --quiet --no-deps --ignore-requires-python $(WHEEL_FLAGS) --wheel-dir dist .
	rm -rf build
