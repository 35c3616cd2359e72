PYTHON ?= python3
BIN := .venv/bin
TESTS ?= -n auto --dist worksteal

# Packages are byte-compiled as they are first imported, which is quicker than compiling all of them.
unexport PYTHONDONTWRITEBYTECODE
# The tests already fill every core, and the figures in docs/speed.md are for one BLAS thread.
export OMP_NUM_THREADS := 1

.PHONY: demo test lint floors bench

demo: .venv/installed
	$(BIN)/seqbayes run concrete --report concrete.html

test: .venv/installed
	$(BIN)/pytest -q $(TESTS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# The tests on the oldest version of each dependency that pyproject.toml allows.
floors:
	$(PYTHON) -m venv --clear .floors
	grep -oE '"[][A-Za-z0-9_.-]+>=[0-9.]+' pyproject.toml | sed -E 's/"|\[.*\]//g; s/>=/==/' > .floors/constraints.txt
	.floors/bin/pip install --quiet --constraint .floors/constraints.txt --editable ".[dev]"
	NUMBA_CACHE_DIR=$(CURDIR)/.floors/kernels .floors/bin/pytest -q $(TESTS)

bench: .venv/installed
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.learning
	$(BIN)/python -m benchmarks.pooling

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --editable ".[dev]"
	touch $@
