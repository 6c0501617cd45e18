PYTHON ?= python3
BIN := .venv/bin

.PHONY: quickstart install test lint bench

quickstart: .venv/runtime-installed
	$(BIN)/eov train quickstart --workdir runs/quickstart

install: .venv/tests-installed

test: install
	$(BIN)/pytest -q -n 2

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/python -m benchmarks.training

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/runtime-installed: pyproject.toml requirements.txt | $(BIN)/python
	$(BIN)/pip install -q -c requirements.txt -e .
	touch $@

.venv/tests-installed: .venv/runtime-installed
	$(BIN)/pip install -q -c requirements.txt -e '.[dev]'
	touch $@
