# Every target installs its dependencies into .venv, and needs Python 3.15 or newer.
# test, test-slow, lint and generate also need Node.js 26.
PYTHON ?= python3
BIN := .venv/bin
NPM := npm --prefix libs/typescript --silent
NPM_INSTALLED := libs/typescript/node_modules/.package-lock.json

.PHONY: run cluster test test-slow test-upgrade lint generate bench chaos

run: .venv/installed
	@$(BIN)/tocsin up --demo $(ARGS)

cluster: .venv/installed
	@$(BIN)/tocsin up --cluster --demo $(ARGS)

# Deployment, fuzzing and chaos checks. The clusters start a process for each service, so they run alone.
# pytest groups async tests, so the file with both sync and async tests is last, or its cluster would start twice.
CLUSTER_TESTS := tests/deploy/test_running.py tests/chaos/test_guarantees.py tests/local/test_cluster.py
SLOW_TESTS := tests/deploy tests/kafka tests/api/test_schemathesis.py
PARALLEL := -q -n 3 --dist loadgroup --no-loadscope-reorder

# Without cached bytecode, every process that these targets start would compile Tocsin again.
test test-slow test-upgrade bench chaos: export PYTHONDONTWRITEBYTECODE :=

test: .venv/installed $(NPM_INSTALLED)
ifdef ARGS
	$(BIN)/pytest $(ARGS)
else
	$(BIN)/pytest $(PARALLEL) $(addprefix --ignore=,$(SLOW_TESTS) $(CLUSTER_TESTS) tests/upgrade)
	$(NPM) test
endif

test-slow: .venv/installed
	$(BIN)/pytest $(PARALLEL) $(SLOW_TESTS) $(addprefix --ignore=,$(CLUSTER_TESTS))
	$(BIN)/pytest -q $(CLUSTER_TESTS)

test-upgrade: .venv/installed
	$(BIN)/pytest tests/upgrade $(ARGS)

lint: .venv/installed $(NPM_INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports
	$(NPM) run lint

generate: .venv/installed
	$(BIN)/python -m scripts.generate

bench: .venv/installed .venv/baseline/installed
	$(BIN)/python -m benchmarks $(ARGS)
ifndef ARGS
	$(BIN)/python -m benchmarks.isolation
	$(BIN)/python -m benchmarks.open_snapshot
	$(BIN)/python -m benchmarks.large_data
	$(BIN)/python -m benchmarks.waiting_tenants
	$(BIN)/python -m benchmarks.providers
	$(BIN)/python -m benchmarks.segments
	$(BIN)/python -m benchmarks.waiting
	$(BIN)/python -m benchmarks.waiting holds digests --cluster
	$(BIN)/python -m benchmarks.grown
	$(BIN)/python -m benchmarks.features
	$(BIN)/python -m benchmarks.interfaces
	$(BIN)/python -m benchmarks.campaign -m up
	$(BIN)/python -m benchmarks.campaign
	$(BIN)/python -m benchmarks.import_recipients
	$(BIN)/python -m benchmarks.second_sender
	$(BIN)/python -m benchmarks.rendering
	$(BIN)/python -m benchmarks.apply_definitions
	$(BIN)/python -m benchmarks.simulation
	$(BIN)/python -m benchmarks.audit
	$(BIN)/python -m benchmarks.support_search
endif

chaos: .venv/installed
	$(BIN)/python -m chaos $(ARGS)

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 15) or sys.exit("Tocsin needs Python 3.15 or newer: make PYTHON=python3.15")'
	@echo "Installing Tocsin and its libraries into .venv"
	@test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	@$(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt -e '.[dev]'
	@touch $@

$(NPM_INSTALLED): libs/typescript/package-lock.json
	$(NPM) ci

.venv/baseline/installed: benchmarks/baseline/requirements.txt
	@echo "Installing the baseline into .venv/baseline"
	@$(PYTHON) -m venv .venv/baseline
	@.venv/baseline/bin/pip install --quiet --disable-pip-version-check -r $<
	@touch $@
