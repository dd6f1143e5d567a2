# The versions to work with: dbr15, dbr17 or current. Each has its pins in conf/pins.
STACK := dbr15
VENV := $(if $(filter dbr15,$(STACK)),.venv,.venv-$(STACK))
BIN := $(VENV)/bin
READY := $(VENV)/.ready
SETUP := conf/setup_env.sh pyproject.toml $(wildcard conf/pins/*.txt)

.PHONY: setup demo test test-quick test-stacks test-install test-mpi lint reference benchmark wheel

setup: $(READY)

$(READY): $(SETUP)
	@bash conf/setup_env.sh $(VENV) $(STACK)
	@touch $@

demo: $(READY)
	$(BIN)/dbx-lib demo

test: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(TESTS)

# All that needs no launched ranks, no Spark and no server, less a few tests marked `slow`.
test-quick: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist loadfile --quick $(TESTS)

# A short selection on the other stacks, and a run that moves from dbr15 to dbr17.
test-stacks:
	$(MAKE) test STACK=dbr17 TESTS="-m short"
	$(MAKE) test STACK=current TESTS="-m short"
	$(MAKE) test STACK=dbr15 TESTS=tests/across_stacks.py

test-install: wheel
	$(MAKE) setup STACK=current
	tests/install.sh "$(CURDIR)/.venv-current/bin/python"

# HorovodRunner uses MPI, so this runs the launchers' contract on a Horovod built with Open MPI.
test-mpi: $(VENV)-mpi/.ready
	$(VENV)-mpi/bin/pytest tests/launch/test_contract.py -k horovod-runner

$(VENV)-mpi/.ready: $(SETUP)
	@bash conf/setup_env.sh $(VENV)-mpi dbr15 mpi
	@touch $@

# PETS names the Oxford-IIIT Pet folder, for the input races.
benchmark: $(READY) $(VENV)-torch/.ready
	$(BIN)/python -m benchmarks.speed --torch $(VENV)-torch/bin/python $(if $(PETS),--pets "$(PETS)")

$(VENV)-torch/.ready: conf/pins/torch.txt | $(READY)
	$(BIN)/python -m venv $(VENV)-torch
	$(VENV)-torch/bin/pip install --quiet -r $<
	@touch $@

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
