# Each target makes its own environment in $(VENV), with the kernels built.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NATIVE := $(wildcard jprim/kernels/cpu/csrc/*.cc jprim/kernels/cpu/csrc/*.h)
PYTEST := $(BIN)/python -m pytest --quiet -n auto --maxprocesses 8 --dist worksteal
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(NATIVE)

.PHONY: demo test test-thorough test-without-torch oracles lint format reference example bench
.PHONY: accelerator notebooks
.PRECIOUS: $(VENV)/has-%

demo: $(VENV)/built
	$(BIN)/python -m jprim

test: $(VENV)/built $(VENV)/has-test $(VENV)/has-torch
	$(PYTEST) -m "not thorough"

# The rest: every op under the transformations that are slow to compile.
test-thorough: $(VENV)/built $(VENV)/has-test $(VENV)/has-torch
	$(PYTEST) -m thorough

test-without-torch: $(VENV)/built $(VENV)/has-test
	$(PYTEST) -m "not torch and not thorough"

# Every op against Paddle, PyTorch and ONNX's node tests, and exports run by IREE. Each library
# gets a process of its own.
oracles: $(VENV)/built $(VENV)/has-test $(VENV)/has-torch $(VENV)/has-oracles
	for library in paddle torch onnx iree; do \
	  $(BIN)/python -m pytest --quiet tests/oracles/test_$$library.py || exit 1; \
	done

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: $(VENV)/has-lint
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE)

reference: $(VENV)/built
	$(BIN)/python -m docs.make_reference > $(VENV)/reference.md
	mv $(VENV)/reference.md docs/reference.md

example: $(VENV)/built $(VENV)/has-examples
	$(BIN)/python examples/simcse.py $(ARGS)

bench: $(VENV)/built $(VENV)/has-torch
	$(BIN)/python -m benchmarks $(ARGS)

# ARGS=--inplace stores the outputs.
notebooks: $(VENV)/built $(VENV)/has-notebooks
	$(BIN)/jupyter-execute $(ARGS) notebooks/*.ipynb

# The extra of JAX that has the back end: cuda12, cuda13 or tpu.
BACKEND ?= $(if $(shell command -v nvidia-smi),cuda13,cpu)

# JAX would otherwise take most of a GPU's memory, which it shares with PyTorch here.
accelerator: export XLA_PYTHON_CLIENT_PREALLOCATE = false
accelerator: $(VENV)/built $(VENV)/has-test $(VENV)/has-torch
	$(BIN)/python -m pip install --quiet "jax[$(BACKEND)]"
	$(BIN)/python -c 'import jax; assert "$(BACKEND)" == "cpu" or jax.default_backend() != "cpu", "JAX found no $(BACKEND) device"'
	$(BIN)/python -m pytest --accelerator; tests=$$?; \
	  $(BIN)/python -m benchmarks $(ARGS) && exit $$tests

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Editable, so that `jprim/` in this folder finds the compiled libraries.
$(VENV)/built: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

# `pip install .[extra]` would compile the kernels again for each extra.
$(VENV)/has-%: pyproject.toml | $(VENV)/built
	$(BIN)/python -c 'import tomllib; print(*tomllib.load(open("$<", "rb"))["project"]["optional-dependencies"]["$*"], sep="\n")' > $@.txt
	$(BIN)/python -m pip install --quiet --requirement $@.txt
	touch $@

$(VENV)/has-test $(VENV)/has-torch: $(VENV)/has-examples
