PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-gpu test-quick test-release test-oldest lint install bytecode

demo: install
	$(BIN)/domainbed-icrm demo

test: .venv/dev-installed bytecode
	$(BIN)/pytest -n 2 --dist worksteal -m 'not release'

test-quick: .venv/dev-installed bytecode
	$(BIN)/pytest -n 2 --dist worksteal -m 'not slow and not release'

test-release: .venv/dev-installed bytecode
	$(BIN)/pytest -n 2 --dist worksteal

test-gpu: .venv/dev-installed
	$(BIN)/python benchmarks/gpu_checks.py $(ARGS)

test-oldest: .venv-oldest/installed .venv/installed
	ICRM_TEST_PYTHON=$(BIN)/python .venv-oldest/bin/python -m pytest -n 2 --dist worksteal $(TESTS)

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/installed

# Where Python may not cache bytecode, each of the tests' many processes would compile the package.
bytecode: .venv/installed
	$(BIN)/python -m compileall -q domainbed_icrm

# The start-up files are copied at installation, so a change to them installs again.
.venv/installed: pyproject.toml $(wildcard startup/*.*)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/dev-installed: .venv/installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

.venv-oldest/installed: pyproject.toml .ci/oldest-environment $(wildcard startup/*.*)
	.ci/oldest-environment
	touch $@
