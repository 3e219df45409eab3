PYTHON ?= python3
VENV ?= .venv
# More requirements for the environment, such as PINS="torch==2.11.0".
PINS ?=
SELECTION ?= full
# For `make report` and `make sweep`: the seconds that they may take, and more options.
BUDGET ?= 480
ARGS ?=
OLDEST := torch==2.11.0
BIN := $(VENV)/bin
READY := $(VENV)/.ready
PYTEST := $(BIN)/pytest -n 2 --dist worksteal

.PHONY: demo test test-full test-sanitized lint report sweep bench counts

demo: $(READY)
	$(BIN)/slotfuse train cdm

test: lint
	$(PYTEST)

test-full: test test-sanitized
	$(PYTEST) -m slow
	$(MAKE) test VENV=.venv-oldest PINS="$(OLDEST)"
	$(MAKE) test VENV=.venv-newest PINS="--upgrade torch"

# The CPU kernels under AddressSanitizer and UndefinedBehaviorSanitizer. Python is not built with
# them, so their runtime is preloaded, and the C++ one, whose exceptions it intercepts.
test-sanitized: $(READY)
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 \
	$(BIN)/pytest --sanitize --capture=sys -k "cpu_kernel and not compile" tests/ops tests/test_pitfalls.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@# mypy needs triton_kernels/ where it is installed: inside the package.
	rm -rf build/typed && mkdir -p build/typed
	cp -Rp python/slotfuse build/typed/ && cp -Rp triton_kernels build/typed/slotfuse/
	$(BIN)/mypy build/typed/slotfuse

# These two use the active environment, and need no network.
report:
	$(PYTHON) -m bench --install --selection $(SELECTION) --budget $(BUDGET) $(ARGS)

sweep:
	$(PYTHON) -m bench --install --selection $(SELECTION) --budget $(BUDGET) --sweep $(ARGS)

bench: $(READY)
	$(BIN)/python -m bench --selection $(SELECTION) --budget inf --fresh --no-tests $(ARGS)

counts: $(READY)
	$(BIN)/python -m bench.counting.publish

$(READY): pyproject.toml setup.py $(wildcard csrc/*.* csrc/cpu/*)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --editable ".[dev]" $(PINS)
	touch $@
