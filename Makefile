# Each target makes its own environment in $(VENV), and builds the kernels into the checkout.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NATIVE := $(wildcard jprim/kernels/cpu/csrc/*.cc jprim/kernels/cpu/csrc/*.h)
PYTEST := $(BIN)/python -m pytest --quiet -n auto --maxprocesses 8 --dist worksteal
TOOLS := $(CURDIR)/build/tools/bin
# The instruction sets to build: widest (that this machine runs), all, or one by name.
ISAS ?= widest

.PHONY: demo test test-layers test-programs test-thorough test-without-torch oracles lint format reference example bench
.PHONY: h100 h100-thorough h100-table accelerator test-accelerator notebooks kernels
.PHONY: libraries libraries-table libraries-environment wheels test-arm test-clang
.PRECIOUS: $(VENV)/has-%

demo: kernels
	$(BIN)/python -m jprim

test: kernels $(VENV)/has-test $(VENV)/has-torch
	$(PYTEST) -m "not slow and not thorough"

# The rest: every op in the dtypes and under the transformations that are slow to compile.
test-thorough: ISAS = all
test-thorough: kernels $(VENV)/has-test $(VENV)/has-torch
	$(PYTEST) -m "slow or thorough"

# recompose on ten times as many random layers as the other targets take.
test-layers: kernels $(VENV)/has-test
	JPRIM_RANDOM_LAYERS=400 $(PYTEST) tests/passes/recompose/test_never_worse.py

# recompose and freeze on whole random programs. PROGRAMS is a count, or seeds such as 7,100:200.
PROGRAMS ?= 1000
test-programs: kernels $(VENV)/has-test
	JPRIM_RANDOM_PROGRAMS=$(PROGRAMS) $(PYTEST) tests/passes/judge/test_programs.py

test-without-torch: kernels $(VENV)/has-test
	$(PYTEST) -m "not torch and not slow and not thorough"

# Every op against Paddle, PyTorch and ONNX's node tests, and exports run by IREE. Each library
# gets a process of its own.
oracles: kernels $(VENV)/has-test $(VENV)/has-torch $(VENV)/has-oracles
	for library in paddle torch onnx iree; do \
	  $(BIN)/python -m pytest --quiet tests/oracles/test_$$library.py || exit 1; \
	done

# Unedited models of Keras, Hugging Face, Haiku and Equinox. BERT and GPT-2 are downloaded.
libraries: libraries-environment
	build/libraries/bin/python -m pytest --quiet tests/libraries

libraries-table: libraries-environment
	build/libraries/bin/python -m benchmarks libraries $(ARGS)

libraries-environment: kernels
	$(MAKE) build/libraries/has-libraries VENV=build/libraries

# Compiles for an H100, with no device. Only these targets see the CUDA plugin.
h100 h100-thorough h100-table: export PYTHONPATH = $(CURDIR)/build/h100
h100 h100-thorough h100-table: export JAX_PLATFORMS = cpu
h100: build/h100/installed $(VENV)/has-test
	$(PYTEST) tests/h100 -m "not thorough"

h100-thorough: build/h100/installed $(VENV)/has-test
	$(PYTEST) tests/h100 -m thorough

h100-table: build/h100/installed $(VENV)/has-test
	$(BIN)/python -m benchmarks h100 $(ARGS)

build/h100/installed: pyproject.toml | $(VENV)/installed
	@echo "Installing the h100 extra into $(@D)"
	@$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $(@D) \
	  $$($(REQUIREMENTS) project optional-dependencies h100)
	@touch $@

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: $(VENV)/has-lint reference
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE)

reference: $(VENV)/has-test
	$(BIN)/python -m docs.make_reference > $(VENV)/reference.md
	mv $(VENV)/reference.md docs/reference.md

example: kernels $(VENV)/has-examples
	$(BIN)/python examples/simcse.py $(ARGS)

bench: kernels $(VENV)/has-torch $(VENV)/has-peers $(VENV)/engines
	$(BIN)/python -m benchmarks $(ARGS)

# OpenVINO without its telemetry, and llama.cpp compiled for this processor.
$(VENV)/engines: | $(VENV)/installed
	@echo "Installing OpenVINO, and compiling llama.cpp, which takes some minutes"
	@$(BIN)/python -m pip install --quiet --no-deps openvino
	@CMAKE_ARGS="-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF" $(BIN)/python -m pip install --quiet \
	  --no-cache-dir --no-binary llama-cpp-python llama-cpp-python==0.3.38
	@touch $@

# Into dist/. ARGS picks some by their tags.
wheels: $(VENV)/has-wheels
	VENV=$(VENV) packaging/wheels $(ARGS)

# The kernels' random tests and the demo, on an emulated ARM processor. ARGS=--sample is shorter.
test-arm: $(VENV)/has-test $(TOOLS)/ninja
	VENV=$(VENV) .ci/arm $(ARGS)

# The same tests, of kernels that clang has compiled.
test-clang: $(VENV)/has-test $(TOOLS)/ninja
	CXX=clang++ $(TOOLS)/cmake -S . -B build/clang -G Ninja --log-level=WARNING -DJPRIM_ISAS=$(ISAS) \
	  -DCMAKE_BUILD_TYPE=Release -DCMAKE_MAKE_PROGRAM=$(TOOLS)/ninja -DPython_EXECUTABLE=$(TOOLS)/python
	$(TOOLS)/cmake --build build/clang
	$(BIN)/python -m tests.kernels.kernel_properties.elsewhere build/clang

# ARGS=--inplace stores the outputs.
notebooks: kernels $(VENV)/has-notebooks
	$(BIN)/jupyter-execute $(ARGS) notebooks/*.ipynb

# These two install nothing, and so need no network: they use the JAX that $(PYTHON) has.
accelerator:
	$(PYTHON) -m benchmarks accelerator $(ARGS)

# JAX would otherwise take most of a GPU's memory, and leave none for a test's subprocess.
test-accelerator: export XLA_PYTHON_CLIENT_PREALLOCATE = false
test-accelerator:
	$(PYTHON) -m pytest --accelerator -m "not thorough" $(ARGS)

# The build directory is kept, so that only what changed is compiled. A library that is not built
# again is removed, since it may be out of date. Without a compiler there are no kernels.
kernels: $(VENV)/installed $(TOOLS)/ninja
ifneq ($(shell command -v c++)$(JPRIM_REQUIRE_KERNELS),)
	@test -d build/kernels || echo "Compiling the CPU kernels, which takes about a minute"
	@$(TOOLS)/cmake -S . -B build/kernels -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=Release \
	  -DCMAKE_MAKE_PROGRAM=$(TOOLS)/ninja -DPython_EXECUTABLE=$(TOOLS)/python \
	  -DJPRIM_INCREMENTAL=ON -DJPRIM_ISAS=$(ISAS) > /dev/null
	@NINJA_STATUS="Compiling the CPU kernels [%f/%t] " $(TOOLS)/cmake --build build/kernels
	@rm -f jprim/kernels/cpu/*.so
	@$(TOOLS)/cmake --install build/kernels --prefix . > /dev/null
endif

# Prints the requirements under some keys of pyproject.toml.
REQUIREMENTS := $(PYTHON) -c 'import functools, sys, tomllib; \
  print(*functools.reduce(dict.get, sys.argv[1:], tomllib.load(open("pyproject.toml", "rb"))), sep="\n")'

# The kernels are compiled against the oldest jaxlib, whichever $(VENV) has.
$(TOOLS)/ninja:
	@echo "Installing CMake and XLA's headers into build/tools"
	@$(PYTHON) -m venv build/tools
	@$(REQUIREMENTS) build-system requires | grep jaxlib > build/tools/jaxlib.txt
	@$(TOOLS)/python -m pip install --quiet --no-deps cmake ninja --requirement build/tools/jaxlib.txt

$(BIN)/python:
	@echo "Making the environment $(VENV)"
	@$(PYTHON) -m venv $(VENV)

# JAX, and a path file that lets any folder import the checkout.
$(VENV)/installed: pyproject.toml | $(BIN)/python
	@echo "Installing JAX into $(VENV)"
	@$(REQUIREMENTS) project dependencies > $@.txt
	@$(BIN)/python -m pip install --quiet --requirement $@.txt
	@echo $(CURDIR) > $$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')/jprim.pth
	@touch $@

$(VENV)/has-%: pyproject.toml | $(VENV)/installed
	@echo "Installing the $* extra into $(VENV)"
	@$(REQUIREMENTS) project optional-dependencies $* > $@.txt
	@$(BIN)/python -m pip install --quiet --requirement $@.txt
	@touch $@

$(VENV)/has-test $(VENV)/has-torch: $(VENV)/has-examples
