VENV := .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: setup demo test lint

setup: $(READY)

$(READY): conf/setup_env.sh pyproject.toml $(wildcard conf/pins/*.txt)
	@bash conf/setup_env.sh $(VENV)
	@touch $@

demo: $(READY)
	$(BIN)/dbx-lib demo

test: $(READY)
	$(BIN)/pytest

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
