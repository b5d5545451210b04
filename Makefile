# Every target sets up what it needs in $(VENV). To use another torch: make test TORCH=torch==2.14.1
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0

BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
CLANG_FORMAT := find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu*' | xargs $(BIN)/clang-format

.PHONY: run test gpu-check test-slow test-models bench lint format build clean

run: build
	$(BIN)/python -m dilconv bench

# Each worker has its own pool of threads, which must sleep rather than spin when idle.
# ARGS="--shuffle 1" runs the tests in a seeded order, and ARGS="-n 0" in one process.
test: build $(VENV)/test.installed
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -n auto --maxprocesses=8 --dist=worksteal $(ARGS)

test-slow: build $(VENV)/test.installed
	$(BIN)/python -m pytest -m slow $(ARGS)

# torchvision picks its own torch, so the model libraries get their own environment.
test-models:
	$(MAKE) VENV=.venv-models TORCH=torch==2.14.1 .venv-models/models.installed
	$(MAKE) VENV=.venv-models test ARGS='tests/models $(ARGS)'

bench: build $(VENV)/bench.installed
	$(BIN)/python -m benchmarks $(ARGS)

# Installs nothing: it uses $(PYTHON) as it is. STAGES picks some of those that the script lists.
gpu-check: export PATH := $(subst $(BIN):,,$(PATH))
gpu-check:
	PYTHON=$(PYTHON) tests/gpu-check $(STAGES)

lint: $(VENV)/lint.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(CLANG_FORMAT) --dry-run --Werror

format: $(VENV)/lint.installed
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .
	$(CLANG_FORMAT) -i

build: $(VENV)/build.installed
	$(BIN)/python setup.py --quiet build_ext --inplace

clean:
	rm -rf build dist *.egg-info dilconv/*.so

$(VENV)/pip.installed:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet 'pip>=25.1' '$(TORCH)'
	touch $@

# Installs one of pyproject.toml's dependency groups.
$(VENV)/%.installed: pyproject.toml $(VENV)/pip.installed
	$(BIN)/python -m pip install --quiet --group $*
	touch $@
