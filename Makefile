PYTHON ?= python3
NEWER_PYTHON ?= python3.12
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test test-all lint

demo: $(VENV)/installed
	$(BIN)/dkjax demo

test: $(VENV)/installed-dev
	$(BIN)/pytest -n auto --dist loadfile

# Adds the checks that need PyTorch, downloads or new environments.
test-all: $(VENV)/installed-dev
	$(BIN)/pip install --quiet --editable '.[peers]'
	DKJAX_DOWNLOAD=1 $(BIN)/pytest -n auto --dist loadfile
	.ci/check-install fresh-wheel $(PYTHON)
	.ci/check-install fresh-git $(NEWER_PYTHON)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python
	$(BIN)/lint-imports

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
