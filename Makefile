# Each target installs what it needs into $(VENV), at the versions that CI tests.
VENV ?= .venv
PYTHON = $(VENV)/bin/python
# Several of those versions need Python 3.11.
PINS = $(shell python3 -c 'import sys; sys.version_info >= (3, 11) and print("-c .ci/constraints.txt")')

.PHONY: demo lint test test-slow test-ray test-gpu

demo: $(VENV)/has-base
	$(PYTHON) -m runner variant=chained_interp seed='range(50)' stop=early

lint: $(VENV)/has-all
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

test: $(VENV)/has-dev
	$(PYTHON) -m pytest -q -n 2 --dist worksteal -m 'not slow and not ray'

test-slow: $(VENV)/has-all
	$(PYTHON) -m pytest -q -n 3 --dist worksteal -m slow

test-ray: $(VENV)/has-all
	.ci/loopback $(PYTHON) -m pytest -q -m ray

test-gpu: $(VENV)/has-dev
	$(PYTHON) -m pytest -q -m gpu

$(VENV)/has-dev: EXTRAS = [dev]
$(VENV)/has-all: EXTRAS = [dev,ray,slurm,tvm]
$(VENV)/has-base $(VENV)/has-dev $(VENV)/has-all: pyproject.toml .ci/constraints.txt
	python3 -m venv $(VENV)
	$(PYTHON) -m pip install $(PINS) --editable '.$(EXTRAS)'
	touch $@
