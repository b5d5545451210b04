# Every target sets up what it needs in $(VENV). To use another torch: make test TORCH=torch==2.14.1
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
NEWEST_TORCH ?= torch==2.14.1
WHEEL_TORCHES ?= 2.10 2.11 newest
CLANG ?= clang++

SHELL := bash
.SHELLFLAGS := -o pipefail -c

BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
CLANG_FORMAT := find benchmarks csrc dilconv examples tests -name '*.[ch]' -o -name '*.cpp' -o -name '*.cu*' | xargs $(BIN)/clang-format

.PHONY: run test gpu-check test-slow test-newest test-models test-wheel test-clang wheel bench lint format build clean
.SECONDARY:

run: build
	$(BIN)/python -m dilconv bench

# Each worker has its own pool of threads, which must sleep rather than spin when idle.
# ARGS="--shuffle 1" runs the tests in a seeded order, and ARGS="-n 0" in one process.
test: build $(VENV)/test.installed
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -n auto --maxprocesses=8 --dist=worksteal $(ARGS)

test-slow: build $(VENV)/test.installed
	$(BIN)/python -m pytest -m slow $(ARGS)

# The quick tests under the newest torch, whose private names may have moved. The libraries use
# only its stable interface, so they are not built again.
test-newest: build
	$(MAKE) VENV=.venv-newest TORCH='$(NEWEST_TORCH)' .venv-newest/wheel.installed
	.venv-newest/bin/python -m pytest --quiet $(or $(ARGS),@tests/quick.txt)

# torchvision picks its own torch, so the model libraries get their own environment.
test-models:
	$(MAKE) VENV=.venv-models TORCH='$(NEWEST_TORCH)' .venv-models/models.installed
	$(MAKE) VENV=.venv-models test ARGS='tests/models $(ARGS)'

# One wheel, built against $(TORCH), under each of $(WHEEL_TORCHES). ARGS replaces the quick tests.
test-wheel: $(WHEEL_TORCHES:%=test-wheel-%)
test-wheel-%: wheel
	$(MAKE) VENV=.venv-torch-$* TORCH='torch$(if $(filter newest,$*),,==$*.*)' \
	  .venv-torch-$*/wheel.installed
	tests/wheel-check .venv-torch-$*/bin/python dist/*.whl $(ARGS)

# The same for a wheel built by Clang. Warnings in torch's own headers are not ours to fix.
test-clang: $(VENV)/build.installed $(VENV)/test.installed
	CC=$(CLANG) CXX=$(CLANG) DILCONV_BUILD_CUDA=0 \
	  CPPFLAGS="-Wall -Wextra -Werror -isystem $$(echo $(BIN)/../lib/python*/site-packages/torch/include)" \
	  $(BIN)/python setup.py --quiet build --build-base build/clang bdist_wheel --dist-dir build/clang
	tests/wheel-check $(BIN)/python build/clang/*.whl $(ARGS)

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

# torch makes ninja print every command. Those lines become one counter, and errors are kept.
build: $(VENV)/build.installed
	@NINJA_STATUS='Compiling %f of %t | ' \
	  $(BIN)/python setup.py --quiet build_ext --inplace 2>&1 | { \
	  while IFS= read -r line; do case $$line in \
	    Compiling*' | '*) printf '\r%-24s' "$${line%% | *}"; ending=$$'\n' ;; \
	    '' | 'ninja: no work to do.' | 'warning: no previously-included'*) ;; \
	    *) echo "$$ending$$line"; ending= ;; \
	  esac; done; printf "$$ending"; }

wheel: $(VENV)/build.installed
	rm -rf dist build/lib.*/dilconv/*/
	$(BIN)/python -m pip wheel --quiet --no-deps --no-build-isolation --wheel-dir dist .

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
