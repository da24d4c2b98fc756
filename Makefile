PYTHON ?= python3
BIN := .venv/bin
CONDA := $(shell command -v micromamba || command -v conda)
OLDEST := .pythons/3.11
NEWEST := .pythons/3.15
TEST_TOOLS := hypothesis psutil pytest pytest-timeout pytest-xdist
export DO_NOT_TRACK := 1
export PREFECT_SERVER_ANALYTICS_ENABLED := false
# Every worker process would compile this package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo help test oldest newest quick lint format bench chaos chaos-watch chaos-release bench-release chaos-sink bench-sink mongod postgresql opensearch

demo: .venv/installed  ## Build the airport example into SQLite
	$(BIN)/prefect-builders run examples/airports.py

help:  ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "%-13s%s\n", $$1, $$2 }' $(MAKEFILE_LIST)

test: lint mongod postgresql opensearch  ## Everything that CI runs
	$(BIN)/pytest -n 3 --dist loadfile
ifneq ($(CONDA)$(filter true,$(CI)),)
	$(MAKE) oldest newest
else
	@echo "Skipped 'make oldest' and 'make newest', which need micromamba or conda."
endif

oldest: $(OLDEST)/lowest-installed mongod  ## The command, at the lowest declared versions
	$(OLDEST)/bin/pytest -n 2 --dist loadfile tests/acceptance/test_arguments.py \
		tests/acceptance/test_temporary_server.py tests/acceptance/test_local.py \
		tests/unit/test_form.py tests/unit/stores/test_mongo.py -k 'not maggma_store'

newest: $(NEWEST)/latest-installed  ## The fingerprint's tests, on the newest Python
	$(NEWEST)/bin/pytest -n 2 tests/unit/fingerprint

quick: .venv/installed-dev mongod  ## The fast unit tests, in under a minute
	$(BIN)/pytest -n 2 tests/unit --ignore tests/unit/fingerprint \
		-k 'not mongo and not replica and not worker and not process'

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

chaos-release: .venv/installed-dev mongod  ## The same for releases, with a reader that checks them
	$(BIN)/python -m benchmarks.release_chaos $(ARGS)

bench-release: .venv/installed-dev mongod  ## Time staging, publishing and rolling back
	$(BIN)/python -m benchmarks.releases $(ARGS)

chaos-sink: .venv/installed-dev mongod postgresql  ## The same for a watch that writes to PostgreSQL
	$(BIN)/python -m benchmarks.sink_chaos $(ARGS)

bench-sink: .venv/installed-dev postgresql  ## Measure the speed into PostgreSQL
	$(BIN)/python -m benchmarks.sinks $(ARGS)

# Without a server or a way to install one, the tests say what they skipped.
mongod:
	@if ! command -v mongod >/dev/null && [ ! -x .mongodb/bin/mongod ] && [ -n "$(CONDA)" ]; then \
		"$(CONDA)" create -q -y -p "$(CURDIR)/.mongodb" --override-channels -c conda-forge mongodb; \
	fi

postgresql:
	@if [ ! -x .postgresql/bin/postgres ] && [ -n "$(CONDA)" ]; then \
		"$(CONDA)" create -q -y -p "$(CURDIR)/.postgresql" --override-channels -c conda-forge \
			postgresql pgvector; \
	fi

opensearch:
	@if [ ! -x .opensearch/bin/opensearch ] && [ -n "$(CONDA)" ]; then \
		"$(CONDA)" create -q -y -p "$(CURDIR)/.opensearch" --override-channels -c conda-forge opensearch; \
	fi

.pythons/%/bin/python:
	$(if $(CONDA),,$(error Python $* comes from conda-forge. Install micromamba or conda))
	"$(CONDA)" create -q -y -p "$(CURDIR)/.pythons/$*" --override-channels -c conda-forge python=$*

$(OLDEST)/lowest-installed: pyproject.toml | $(OLDEST)/bin/python $(BIN)/uv
	$(BIN)/uv pip install -q --python $(OLDEST)/bin/python $(TEST_TOOLS)
	$(BIN)/uv pip install -q --compile-bytecode --python $(OLDEST)/bin/python \
		--upgrade --resolution lowest-direct -e .
	@touch $@

# orjson has no wheel for this Python yet. Only writing a JSON file needs it.
$(NEWEST)/latest-installed: pyproject.toml | $(NEWEST)/bin/python $(BIN)/uv
	echo orjson | $(BIN)/uv pip install -q --compile-bytecode --python $(NEWEST)/bin/python \
		--excludes - -e ".[sklearn]" $(TEST_TOOLS)
	@touch $@

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q uv

.venv/installed: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install -q --compile-bytecode --python $(BIN)/python -e .
	@touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install -q --compile-bytecode --python $(BIN)/python -e ".[dask,opensearch,parquet,postgres,sklearn]" --group dev
	@touch $@ .venv/installed
