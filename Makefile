PYTHON ?= python3
BIN := .venv/bin
# NVIDIA's binding is installed only where there is such a GPU.
CUDA := $(shell command -v nvidia-smi >/dev/null && echo ,cuda)

.PHONY: setup demo test lint

setup: .venv/.dev

demo: .venv/.base
	$(BIN)/python examples/demo.py

test: .venv/.dev
	$(BIN)/python -m pytest -n auto $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/.base: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[examples$(CUDA)]'
	touch $@

.venv/.dev: .venv/.base
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
