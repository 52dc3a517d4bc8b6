.PHONY: demo lint test test-slow test-ray test-gpu

demo:
	python -m runner variant=chained_interp seed='range(50)' stop=early

lint:
	ruff check .
	ruff format --check .
	mypy

test:
	python -m pytest -q -n 2 -m 'not slow and not ray'

test-slow:
	python -m pytest -q -n 2 -m slow

test-ray:
	.ci/loopback python -m pytest -q -m ray

test-gpu:
	python -m pytest -q -m gpu
