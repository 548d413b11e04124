PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The CUDA extra is large, so it comes only where there is a driver to use it.
GATES_EXTRAS := pocl$(if $(shell command -v nvidia-smi),$(shell echo ,cuda))
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
PACKAGES := references runners receipts controls fixtures

.PHONY: gates test nightly quick examples lint

# A file stays on one worker, so that it compiles once and the largest buffers are never held twice.
gates: $(VENV)/gates.stamp
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

# Many tests start pytest, which is a third quicker with its bytecode kept.
test: $(VENV)/test.stamp
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest tests -n auto --maxprocesses 8 --dist worksteal -m "not nightly" $(ARGS)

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

# mypy cannot follow setuptools' mapping of folders, so it reads a tree of links.
lint: $(VENV)/test.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf .typecheck && mkdir -p .typecheck/kernelgate
	ln -s $(abspath $(filter-out %/__pycache__,$(wildcard conformance/*)) $(PACKAGES)) .typecheck/kernelgate
	MYPYPATH=.typecheck $(BIN)/mypy -p kernelgate

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/gates.stamp: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[$(GATES_EXTRAS)]'
	touch $@

$(VENV)/test.stamp: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --no-compile --editable '.[pocl,cuda,torch,test]'
	touch $@
