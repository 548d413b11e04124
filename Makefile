# macOS has GNU make 3.81, so this file keeps to what that knows.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
HOST := $(shell uname -sm)
PACKAGES := references runners receipts controls fixtures
COMMA := ,

# CUDA is large, so it comes only where there is a driver to use it, in that driver's release.
DRIVER := $(shell nvidia-smi 2> /dev/null | sed -n 's/.*CUDA.* Version: *\([0-9][0-9]*\).*/\1/p')
CUDA := $(if $(DRIVER),$(COMMA)cuda$(filter 12,$(DRIVER)))
# On a Mac with no PoCL, only PyTorch reaches the CPU.
APPLE := $(if $(filter Darwin,$(HOST)),$(COMMA)metal$(COMMA)torch)
AMD := $(if $(wildcard /dev/kfd),$(COMMA)hip)
GATES_EXTRAS := pocl$(CUDA)$(APPLE)$(AMD)
HAS_POCL := $(BIN)/python -c 'from kernelgate.runners._drivers.opencl import device, pocl; assert any(map(pocl.is_pocl, device.devices()))' 2> /dev/null
# Most tests launch kernels on PoCL. These need only the bare CPU.
TESTS_WITHOUT_POCL := tests/references tests/runners/chips tests/runners/images tests/runners/libraries
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check

# pip has PoCL only for x86-64 Linux. Elsewhere the environment is conda-forge's, with its PoCL, if a conda is at hand.
ifneq ($(HOST),Linux x86_64)
CONDA_TOOL ?= $(firstword $(foreach name,micromamba mamba conda,$(shell command -v $(name) 2> /dev/null)))
endif
PINS := grep -v -e '^$$' $(if $(CONDA_TOOL),-e '^pyopencl=')

.PHONY: gates test nightly quick examples docs lint resolve

# Without PoCL, the self-test adds kernels for the bare CPU to the fixtures.
gates: $(VENV)/gates.stamp
	@if $(HAS_POCL); \
	then set -x; $(BIN)/pytest $(ARGS); \
	else set -x; $(BIN)/kernelgate doctor --self-test --receipt=receipts/runs/self-test.json $(ARGS); fi

# Many tests start pytest, which is a third quicker with its bytecode kept.
test: $(VENV)/test.stamp
	@if $(HAS_POCL); then paths=tests; else paths='$(TESTS_WITHOUT_POCL)'; \
	echo "PoCL was not found, so only $$paths can run. See docs/start/install.md."; \
	test -z "$$KERNELGATE_NO_SKIP" || exit 1; fi; set -x; \
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest $$paths -n auto --maxprocesses 8 --dist worksteal -m "not nightly" $(ARGS)

# Long end-to-end tests, which would take a merge's CI past a quarter of an hour on two cores.
nightly: $(VENV)/test.stamp
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest tests -n auto --maxprocesses 8 --dist worksteal -m nightly $(ARGS)

# Under a minute on two cores. tests/conftest.py says which tests these are; property tests get fewer cases.
quick: $(VENV)/test.stamp
	PYTHONDONTWRITEBYTECODE= KERNELGATE_EXAMPLES=10 $(BIN)/pytest tests -m quick -n 2 --dist worksteal --durations 5 $(ARGS)

# The examples, PyTorch's own kernels among them, at full depth. `make nightly` gives them fewer cases.
examples: $(VENV)/test.stamp
	$(MAKE) -C examples/library
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/pytest examples -n auto --maxprocesses 8 $(ARGS)

docs: $(VENV)/docs.stamp
	$(BIN)/mkdocs build

# mypy cannot follow setuptools' mapping of folders, so it reads a tree of links.
lint: $(VENV)/test.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf .typecheck && mkdir -p .typecheck/kernelgate
	ln -s $(abspath $(filter-out %/__pycache__,$(wildcard conformance/*)) $(PACKAGES)) .typecheck/kernelgate
	MYPYPATH=.typecheck $(BIN)/mypy -p kernelgate

resolve: $(VENV)/test.stamp
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python .ci/resolve

# Only conda-forge's own pyopencl finds its PoCL on a Mac, so pip must leave that one in place.
$(BIN)/python:
ifeq ($(CONDA_TOOL),)
	$(PYTHON) -m venv $(VENV)
else
	$(CONDA_TOOL) create --yes --quiet --prefix $(abspath $(VENV)) --override-channels --channel conda-forge \
		python=3.12 pip pocl pyopencl
endif

# The pins of CUDA are those of release 13.
$(VENV)/gates.stamp: pyproject.toml constraints.txt | $(BIN)/python
	$(PINS) $(if $(filter 12,$(DRIVER)),-e '^cuda-') constraints.txt > $(VENV)/constraints.txt
	$(INSTALL) --constraint $(VENV)/constraints.txt --editable '.[$(GATES_EXTRAS)]'
	touch $@

$(VENV)/test.stamp: pyproject.toml constraints.txt | $(BIN)/python
	$(PINS) constraints.txt > $(VENV)/constraints.txt
	$(INSTALL) --constraint $(VENV)/constraints.txt --no-compile --editable '.[pocl,cuda,torch,test]'
	touch $@

$(VENV)/docs.stamp: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --constraint constraints.txt --editable '.[docs]'
	touch $@
