# Each target sets up what it needs in .venv. Pass options as ARGS, e.g. `make test ARGS="-k ring"`.
PYTHON ?= python3
JOBS ?= 3
VENV ?= .venv
DYNOXIDE ?= dynoxide
BIN = $(VENV)/bin
PYTEST = $(BIN)/pytest --numprocesses $(JOBS) --dist loadfile --no-loadscope-reorder

HAS_WHEELS = (3, 11) <= sys.version_info < (3, 15) and sys.implementation.name == "cpython" \
	and sys.maxsize > 2**32 and not sysconfig.get_config_var("Py_GIL_DISABLED")
NO_WHEELS = kvstore needs a 64-bit CPython from 3.11 to 3.14 that is not free-threaded, since its \
	dependencies have wheels for no other; name one, as in: make PYTHON=python3.14

.PHONY: run test test-slow test-programs compare lint chaos simulate bench

run: $(VENV)/.installed
	$(BIN)/kvstore dev $(ARGS)

test: $(VENV)/.installed-test
	$(PYTEST) -m 'not slow' $(ARGS)

test-slow: $(VENV)/.installed-test
	$(PYTEST) -m slow $(ARGS)

test-programs: $(VENV)/.installed-test
	$(BIN)/pytest tests/dynamodb/programs/check_programs.py $(ARGS)

compare: $(VENV)/.installed-test
	$(BIN)/python -m tests.dynamodb.compare $(DYNOXIDE) $(ARGS)

lint: $(VENV)/.installed-test $(VENV)/.installed-lint
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	$(BIN)/lint-imports

chaos: $(VENV)/.installed-test
	$(BIN)/python -m tests.chaos $(ARGS)

simulate: $(VENV)/.installed-test
	$(BIN)/python -m tests.simulation $(ARGS)

bench: $(VENV)/.installed-bench
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys, sysconfig; $(HAS_WHEELS) or sys.exit("$(NO_WHEELS)")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	@touch $@

$(VENV)/.installed-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[$*]'
	@touch $@
