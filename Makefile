# Each target installs what it needs, into .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NEWEST_VENV ?= .venv-newest
NEWEST_TORCH := 2.16
JOBS ?= auto
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n $(JOBS) --dist loadfile
export PATH := $(abspath $(BIN)):$(CURDIR)/.tools/conda/bin:$(PATH)

.PHONY: demo test test-newest integration lint format stubs bench dev

demo: $(VENV)/.has-server
	$(BIN)/python examples/demo.py

test: dev
	$(PYTEST) -m "not integration"

# The same tests on the newest torch that we support, and TorchScript files exchanged with the oldest, in .venv.
test-newest: export PATH := $(abspath $(NEWEST_VENV))/bin:$(PATH)
test-newest: dev $(NEWEST_VENV)/.has-newest
	OMP_NUM_THREADS=1 $(NEWEST_VENV)/bin/pytest -n $(JOBS) --dist loadfile -m "not integration"
	OTHER_TORCH_PYTHON=$(abspath $(BIN))/python $(NEWEST_VENV)/bin/pytest -m integration tests/test_torch_range.py

# Needs the programs that the scripts in .ci/install.d install, and downloads a few public models.
# xdist would run the files with the fewest tests last, and those are the slowest.
integration: dev
	$(PYTEST) -m integration --no-loadscope-reorder --durations 15

lint: dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint
	$(BIN)/buf breaking --against tests/release/proto.binpb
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

# Several gigabytes, unless UV_TORCH_BACKEND=cpu asks for torch's CPU build.
$(NEWEST_VENV)/.has-newest: pyproject.toml Makefile | $(VENV)/.has-dev
	test -x $(NEWEST_VENV)/bin/python || $(BIN)/python -m venv $(NEWEST_VENV)
	$(BIN)/uv pip install --quiet --system-certs --compile-bytecode --python $(NEWEST_VENV)/bin/python \
		--editable ".[dev]" "torch==$(NEWEST_TORCH).*"
	touch $@
