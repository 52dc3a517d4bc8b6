# Each target installs what it needs into $(VENV), at the versions that CI tests.
VENV ?= .venv
PYTHON = $(VENV)/bin/python
# torch's newest CUDA build, and an environment with only the oldest torch and NumPy.
GPU_VENV ?= $(VENV)-gpu
OLDEST ?= $(VENV)-oldest
ON_A_GPU = $(abspath $(GPU_VENV))/bin/python $(abspath tests/gpu/simulation/launch.py)
# Several of those versions need Python 3.11.
PINS = $(shell python3 -c 'import sys; sys.version_info >= (3, 11) and print("-c .ci/constraints.txt")')

.PHONY: demo lint test test-slow test-ray test-gpu test-environments

demo: $(VENV)/has-base
	$(PYTHON) -m runner variant=chained_interp seed='range(50)' stop=early

lint: $(VENV)/has-all
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

test: $(VENV)/has-dev
	$(PYTHON) -m pytest -q -n 2 --dist worksteal -m 'not (slow or ray or gpu or environments)'

test-slow: $(VENV)/has-all
	$(PYTHON) -m pytest -q -n 3 --dist worksteal -m slow

test-ray: $(VENV)/has-all
	.ci/loopback $(PYTHON) -m pytest -q -m ray

test-gpu: $(GPU_VENV)/ready
	$(ON_A_GPU) -m pytest -q -n 3 --dist worksteal tests/gpu

test-environments: $(VENV)/has-dev $(GPU_VENV)/ready $(OLDEST)/ready
	SEEDTRIAL_TEST_OLDEST=$(abspath $(OLDEST))/bin/python SEEDTRIAL_TEST_NEWEST='$(ON_A_GPU)' \
		$(PYTHON) -m pytest -q -n 2 tests/test_environments.py

$(GPU_VENV)/ready: pyproject.toml .ci/constraints.txt .ci/gpu.txt
	python3 -m venv $(GPU_VENV)
	grep -v '^torch==' .ci/constraints.txt > $(GPU_VENV)/constraints.txt
	$(GPU_VENV)/bin/python -m pip install $(subst .ci,$(GPU_VENV),$(PINS)) -r .ci/gpu.txt --editable '.[onnx,slurm]'
	touch $@

$(OLDEST)/ready:
	micromamba create --quiet --yes -p $(abspath $(OLDEST)) -c conda-forge python=3.10 'pytorch=2.4.1=cpu*' 'numpy<2'
	touch $@

$(VENV)/has-dev: EXTRAS = [dev]
$(VENV)/has-all: EXTRAS = [dev,executorch,openvino,ray,slurm,tvm]
$(VENV)/has-base $(VENV)/has-dev $(VENV)/has-all: pyproject.toml .ci/constraints.txt
	python3 -m venv $(VENV)
	$(PYTHON) -m pip install $(PINS) --editable '.$(EXTRAS)'
	touch $@
