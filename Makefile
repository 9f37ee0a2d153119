PYTHON ?= python3
NEWER_PYTHON ?= python3.12
VENV ?= .venv
LOWEST ?= $(VENV)-lowest
BIN = $(VENV)/bin

.PHONY: demo test test-all test-lowest lint

demo: $(VENV)/installed
	$(BIN)/dkjax demo

test: $(VENV)/installed-dev
	$(BIN)/pytest -n auto --dist loadfile

# Adds the slow tests, and the checks that need PyTorch, downloads or new environments.
test-all: $(VENV)/installed-dev
	$(BIN)/pip install --quiet --editable '.[peers]'
	DKJAX_DOWNLOAD=1 $(BIN)/pytest -n auto --dist loadfile -m 'slow or not slow'
	$(MAKE) test-lowest
	.ci/check-install fresh-wheel $(PYTHON)
	.ci/check-install fresh-git $(NEWER_PYTHON)

# The tests on the lowest versions that pyproject.toml admits. `--upgrade` also lowers what is installed.
test-lowest: $(VENV)/installed-dev
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(LOWEST)
	$(BIN)/uv pip install --quiet --python $(LOWEST) --resolution lowest-direct --upgrade --exact --editable '.[test]'
	$(LOWEST)/bin/pytest -n auto --dist loadfile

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
