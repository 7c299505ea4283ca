PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: demo test lint bench gpu-check

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]" $(PIP_ARGS)
	touch $@

demo: $(INSTALLED)
	$(BIN)/python examples/chat.py

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 --dist loadfile --quiet $(TESTS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# PEER names folders with the binaries of ik_llama.cpp or llama.cpp.
bench: $(INSTALLED)
	$(BIN)/python -m $(if $(PEER),benchmarks.peers $(PEER),benchmarks.inference)

# Runs from a bare checkout, on whichever Python already has PyTorch and Triton.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check
