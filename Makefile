PYTHON ?= python3
BIN := .venv/bin
export DO_NOT_TRACK := 1
export PREFECT_SERVER_ANALYTICS_ENABLED := false
# Every worker process would compile this package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo help test quick lint format bench chaos chaos-watch mongod

demo: .venv/installed  ## Build the airport example into SQLite
	$(BIN)/prefect-builders run examples/airports.py

help:  ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "%-13s%s\n", $$1, $$2 }' $(MAKEFILE_LIST)

test: lint mongod  ## Everything that CI runs
	$(BIN)/pytest -n 3 --dist loadfile

quick: .venv/installed-dev mongod  ## The tests that need no Prefect server
	$(BIN)/pytest -n 2 tests/unit

lint: .venv/installed-dev  ## Check the style, the types and the imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/installed-dev  ## Sort the imports, apply ruff's safe fixes and format the code
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

bench: .venv/installed-dev mongod  ## Measure the speed; ARGS="--size 0.1" gives a quick run
	$(BIN)/python -m benchmarks.speed $(ARGS)

chaos: .venv/installed-dev mongod  ## Inject faults into builds, and check the results
	$(BIN)/python -m benchmarks.chaos $(ARGS)

chaos-watch: .venv/installed-dev mongod  ## The same for a watch, on a replica set of three
	$(BIN)/python -m benchmarks.watch_chaos $(ARGS)

# Without a mongod or a way to install one, the tests say what they skipped.
mongod:
	@if ! command -v mongod >/dev/null && [ ! -x .mongodb/bin/mongod ]; then \
		conda=$$(command -v micromamba || command -v conda); \
		[ -z "$$conda" ] || "$$conda" create -q -y -p "$(CURDIR)/.mongodb" \
			--override-channels -c conda-forge mongodb; \
	fi

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q uv

.venv/installed: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install -q --compile-bytecode --python $(BIN)/python -e .
	@touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install -q --compile-bytecode --python $(BIN)/python -e ".[dask,sklearn]" --group dev
	@touch $@ .venv/installed
