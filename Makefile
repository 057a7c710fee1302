# Every target makes its own environment in .venv. Only Python 3.11+ and make are needed.
PYTHON ?= python3
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt

.PHONY: run test test-postgres test-slow test-live lint docs bench

run: .venv/run.stamp  ## Chat with the example assistant. ARGS="--thread ID" continues a thread.
	@$(BIN)/perdure chat --agent examples.assistant:agent $(ARGS)

test: .venv/dev.stamp  ## The quick tests: no network, no key, no model.
	@$(BIN)/python -m compileall -q src  # many tests start a process, which would each compile it
	$(BIN)/pytest -q -rfEs -n 2 $(ARGS)

CASES ?= 1
test-postgres: .venv/dev.stamp  ## The feature tests again, on PostgreSQL. CASES=0 runs all cases.
	@$(BIN)/python -m compileall -q src
	$(BIN)/pytest -q -rfEs -n 2 --store postgres -m "not slow or slow(any_store=True)" --cases $(CASES) $(ARGS)

test-slow: .venv/dev.stamp  ## Real models, which are downloaded once, fresh installs, S3 and outages.
	$(BIN)/pytest -q -rfEs -n 2 -m "slow and not local_model" --timeout 900 $(ARGS)
	$(BIN)/pytest -q -rfEs -m local_model --timeout 1800
	$(BIN)/pytest -q -rfEs --store s3 tests/client/test_forgetting.py

test-live: .venv/dev.stamp  ## Paid requests to each provider whose key is set. ARGS names more models.
	$(BIN)/perdure doctor --all --yes $(ARGS)

bench: .venv/dev.stamp  ## Speed beside other runtimes, which it installs. ARGS="--only turns" runs a part.
	$(BIN)/python benchmarks/compare.py $(ARGS)

docs: .venv/dev.stamp  ## The manual as a searchable site in site/. A broken link fails it.
	$(BIN)/mkdocs build
	@echo "To read and search it, run: $(BIN)/python -m http.server --bind 127.0.0.1 --directory site"

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src
	$(BIN)/lint-imports
	$(BIN)/python scripts/check_import_cycles.py

.venv/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Perdure needs Python 3.11 or later. Name one with PYTHON=...")'
	$(PYTHON) -m venv .venv

.venv/run.stamp: pyproject.toml constraints.txt | .venv/pyvenv.cfg
	$(INSTALL) -e ".[documents,local]"
	@touch $@

.venv/dev.stamp: pyproject.toml constraints.txt | .venv/pyvenv.cfg
	$(INSTALL) -e ".[azure,bedrock,code,docs,documents,embeddings,local,mcp,mysql,postgres,redact,s3,server,slack,sql,sso,stories,vertex,dev]"
	@touch $@
