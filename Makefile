# Each target sets up what it needs, in a virtual environment of its own.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= 2.13.0
BIN := $(VENV)/bin

.PHONY: test test-slow demo discriminator bench
.PRECIOUS: $(VENV)/.has-%

test: $(VENV)/.has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist worksteal

test-slow: $(VENV)/.has-test
	$(BIN)/pytest -m slow

demo: $(VENV)/.has-demo
	$(BIN)/python -m examples.demo

discriminator: $(VENV)/.has-demo
	$(BIN)/python -m examples.discriminator

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks

$(VENV)/.torch-$(TORCH):
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==$(TORCH)
	touch $@

$(VENV)/.has-%: pyproject.toml $(VENV)/.torch-$(TORCH)
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
