PYTHON ?= python3
VENV ?= .venv
# Extra requirements for the environment, such as PINS="torch==2.11.0".
PINS ?=
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: demo test test-full lint bench

demo: $(READY)
	$(BIN)/slotfuse train cdm

test: lint
	$(BIN)/pytest -n 2 --dist worksteal

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@# mypy needs triton_kernels/ where it is installed: inside the package.
	rm -rf build/typed && mkdir -p build/typed
	cp -R python/slotfuse build/typed/ && cp -R triton_kernels build/typed/slotfuse/
	$(BIN)/mypy build/typed/slotfuse

$(READY): pyproject.toml setup.py $(wildcard csrc/*)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --editable ".[dev]" $(PINS)
	touch $@
