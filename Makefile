PYTHON ?= python3
CONFIG ?= serve_config.yaml
BIN := .venv/bin

.PHONY: setup serve test lint bench

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,gptq]'
	touch $@

serve: setup
	@$(BIN)/tokenray serve '$(CONFIG)'

test: setup
	$(BIN)/pytest

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup
	$(BIN)/python -m benchmarks $(ARGS)
