PYTHON ?= python3
CONFIG ?= serve_config.yaml
BIN := .venv/bin
# The GPU targets install nothing, so that they also run where there is no network.
GPU_PYTHON := $(or $(wildcard $(BIN)/python),$(PYTHON))
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadgroup

.PHONY: setup serve test test-slow test-arm test-gpu lint wheel bench bench-gpu soak

setup: .venv/installed

.venv/servable: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,gptq]'
	touch $@ .venv/servable

serve: .venv/servable
	@$(BIN)/tokenray serve '$(CONFIG)' $(ARGS)

test: setup
	$(PYTEST) -m 'not slow'

test-slow: setup
	$(PYTEST) -m slow

test-arm:
	tests/kernels/on-arm $(ARGS)

test-gpu:
	@$(GPU_PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch finds no CUDA GPU here")'
	$(GPU_PYTHON) -m pytest tests/gpu

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel: setup
	rm -rf build  # setuptools would pack what an earlier build left there
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir dist .

bench: setup
	$(BIN)/python -m benchmarks $(ARGS)

soak: setup
	$(BIN)/python -m benchmarks.soak $(ARGS)

bench-gpu:
	$(GPU_PYTHON) -m benchmarks.gpu $(ARGS)
