PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow test-strength lint bench install gpu gpu-simulated

demo: .venv/has-product
	$(BIN)/sweep run demo --out runs/demo
	$(BIN)/sweep report runs/demo

PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist worksteal --durations 5

test: install
	$(PYTEST) -m "not slow and not strength"

# Some tests of tests/cluster need root, for network namespaces, or MinIO's server on PATH; they skip without.
test-slow: install
	$(PYTEST) -m slow
	$(PYTEST) tests/cluster

test-strength: install
	$(PYTEST) -m strength

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/typed && mkdir -p build/typed/sweep
	ln -s "$(CURDIR)"/sweep/[!_]* "$(CURDIR)"/sweep/_*.py "$(CURDIR)"/kernels "$(CURDIR)"/analyses build/typed/sweep
	cd build/typed && "$(abspath $(BIN))"/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache sweep

bench: install
	$(BIN)/python -m benchmarks

install: .venv/has-everything

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/has-product: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/has-everything: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[dev,bench]"
	touch .venv/has-product $@

# For a GPU host: it uses the Python that is there, and needs no network, Ray, Polars or pydantic.
# The benchmark goes first, so that a failed test does not cost its figures.
gpu:
	-timeout 420 $(PYTHON) -m benchmarks device --out gpu.md
	ls tests/device/test_*.py | OMP_NUM_THREADS=1 timeout 170 xargs -n 1 -P 16 $(PYTHON) -m pytest -q -m "not slow"

gpu-simulated: install
	SWEEP_SIMULATED_GPU=1 $(PYTEST) -m "not slow" tests/device
