# Each target creates the virtual environment and installs what it needs, so a fresh clone needs only
# Python 3.11 or newer and make.

PYTHON ?= python3
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)

.PHONY: demo test test-slow lab book lint

demo: $(VENV)/.has-mpi
	$(VENV)/bin/lbref demo

# The test processes share the cores, so their idle threads must sleep rather than spin.
PYTEST = OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 $(VENV)/bin/pytest

test: $(VENV)/.has-mpi $(VENV)/.has-test
	$(PYTEST) --numprocesses=auto --maxprocesses=4 --dist=loadfile -m "not slow" tests

test-slow: $(VENV)/.has-mpi $(VENV)/.has-test $(VENV)/.has-oracles
	$(PYTEST) -m slow tests

lab: $(VENV)/.has-mpi $(VENV)/.has-lab
	$(VENV)/bin/jupyter lab $(LAB_OPTIONS) $(firstword $(sort $(wildcard notebooks/*.ipynb)))

book: $(VENV)/.has-book
	$(VENV)/bin/sphinx-build --fail-on-warning --quiet book book/_build
	@echo "Open book/_build/index.html"

lint: $(VENV)/.has-lint
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache

$(VENV)/bin/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("lbref needs Python 3.11+: try make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

.PRECIOUS: $(VENV)/.has-%
$(VENV)/.has-%: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet --disable-pip-version-check --editable '.[$*]'
	@touch $@
