# Each target installs what it needs, into .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
JOBS ?= auto
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n $(JOBS) --dist loadfile
export PATH := $(abspath $(BIN)):$(CURDIR)/.tools/conda/bin:$(PATH)

.PHONY: demo test integration lint format stubs bench dev

demo: $(VENV)/.has-server
	$(BIN)/python examples/demo.py

test: dev
	$(PYTEST) -m "not integration"

# Needs the programs that the scripts in .ci/install.d install, and downloads a few public models.
integration: dev
	$(PYTEST) -m integration --durations 15

lint: dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint
	PYTHON=$(PYTHON) scripts/check-stubs

format: dev
	$(BIN)/ruff check --fix
	$(BIN)/ruff format

stubs:
	PYTHON=$(PYTHON) scripts/generate-stubs

bench: dev
	$(BIN)/python -m benchmarks $(ROWS)

# pip compiles what it installs, but not an editable project, which tests and benchmarks start many times over.
dev: $(VENV)/.has-dev
	$(BIN)/python -m compileall -q client service

$(VENV)/.has-%: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@
