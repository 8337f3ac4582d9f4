# Every target sets up what it needs: a virtual environment, and programs that are missing.
PYTHON ?= python3
# Some images set this. Each of the tests' many processes would then compile what it imports.
unexport PYTHONDONTWRITEBYTECODE
BIN := .venv/bin
# The tests mostly wait on leases, so more of them run at once than a small machine has cores.
PYTEST := -m pytest -q -n 6 --dist loadgroup
SLOW := tests/integrations tests/faults tests/deployments tests/shipping
CORE := tests/unit tests/store tests/simulation tests/workers
LUA := celery_singleton_lock/store/lua

.PHONY: demo test test-all lint simulate chaos bench redis clean

demo: .venv/demo redis
	@$(BIN)/python -m examples.demo $(if $(FLOWER),--flower)

test: .venv/test redis
	$(BIN)/python $(PYTEST) $(CORE) -m "not load"

test-all: test .venv/dev .tools/pyright/bin/pyright
	@scripts/install rabbitmq-server valkey-server docker-compose chromium faketime openssl postgresql prometheus
	$(BIN)/python $(PYTEST) $(CORE) -m load
	$(BIN)/python $(PYTEST) $(SLOW) -m "not browser"
	$(BIN)/python $(PYTEST) tests/integrations/test_flower.py -m browser

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	@scripts/install luacheck stylua
	luacheck --quiet --no-color $(LUA)
	PATH=".tools/stylua/bin:$$PATH" stylua --check $(LUA)

simulate: .venv/test redis
	$(BIN)/python -m tests.simulation $(ARGS)

chaos: .venv/test redis
	@scripts/install rabbitmq-server
	$(BIN)/python -m tests.chaos $(ARGS)

bench: .venv/bench redis
	$(BIN)/python -m benchmarks $(ARGS)

redis:
	@scripts/install redis-server

clean:
	rm -rf .venv .tools

.tools/pyright/bin/pyright:
	@scripts/install npm
	npm install --silent --global --prefix .tools/pyright pyright

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%: pyproject.toml Makefile | $(BIN)/python
	@echo "Installing the $* dependencies into .venv."
	@$(BIN)/python -m pip install -q -e ".[$*]"
	@# Its metadata asks for an older Celery, which pip would install in place of ours.
	@$(if $(filter dev test,$*),$(BIN)/python -m pip install -q --no-deps celery-batches)
	@touch $@
