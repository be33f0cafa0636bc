PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --quiet
TORCH := torch==2.13.0

CLIENTS := .venv-clients

.PHONY: demo test lint clients setup

demo: setup
	$(BIN)/akv demo

test: setup
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Real agent frameworks and coding agents against the server. Too heavy for CI; needs npm.
clients: setup $(CLIENTS)/.installed
	$(BIN)/pytest tests/clients

$(CLIENTS)/.installed: tests/clients/requirements.txt tests/clients/package.json
	$(PYTHON) -m venv $(CLIENTS)
	$(CLIENTS)/bin/python -m pip --quiet install --requirement tests/clients/requirements.txt
	cp tests/clients/package.json $(CLIENTS)
	npm install --prefix $(CLIENTS) --no-audit --no-fund
	touch $@

setup: $(VENV)/.installed

# On Linux the default build of torch brings gigabytes of CUDA, which the engine does not use. So look for the CPU
# build, first where pip already looks and then on PyTorch's own index, and settle for the default if neither has it.
$(VENV)/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "AKV needs Python 3.11 or newer: set PYTHON.")'
	@echo "Installing into $(VENV); this takes a minute or two."
	@$(PYTHON) -m venv $(VENV)
	@$(PIP) --quiet install 'pip>=25.1'
	@if [ "$$(uname)" = Linux ]; then \
		$(PIP) install --no-deps '$(TORCH)+cpu' 2>/dev/null || \
		$(PIP) install --no-deps --retries 1 --index-url https://download.pytorch.org/whl/cpu '$(TORCH)' || \
		echo "Found no CPU build of torch, so taking the default one."; \
	fi
	@$(PIP) --quiet install '$(TORCH)' --editable '.[system,lab]' --group dev
	@touch $@
