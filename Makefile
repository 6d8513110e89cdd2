VENV ?= .venv
ifeq ($(OS),Windows_NT)
PYTHON ?= py -$(shell cat .python-version)
BIN := $(VENV)/Scripts
else
PYTHON ?= python$(shell cat .python-version)
BIN := $(VENV)/bin
endif
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --editable

PYTEST := $(BIN)/python -m pytest -n 2 --dist worksteal

.PHONY: demo test test-long lint docs benchmarks notebooks

demo: $(VENV)/installed
	$(BIN)/gricean comparison-class

test: $(VENV)/has-test
	$(PYTEST) -m "not slow"

test-long: $(VENV)/has-test
	$(PYTEST) -m slow

lint: $(VENV)/has-test $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python

docs: $(VENV)/has-docs
	$(BIN)/sphinx-build -E -W -c docs . build/docs

benchmarks: $(VENV)/has-benchmarks
	$(BIN)/python -m benchmarks

notebooks: $(VENV)/has-notebooks
	$(BIN)/jupyter lab notebooks

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(VENV)/pyvenv.cfg
	$(INSTALL) .
	touch $@

# One marker file for each extra of pyproject.toml.
$(VENV)/has-%: pyproject.toml | $(VENV)/pyvenv.cfg
	$(INSTALL) ".[$*]"
	touch $@
