PYTHON ?= python3
# cuda12 or cuda13, as the NVIDIA driver says; empty without one.
EXTRAS ?= $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: \(1[23]\).*/cuda\1/p')
BIN := .venv/bin
comma := ,

.PHONY: sweep test lint dev

sweep: .venv/installed-run$(EXTRAS)
	$(BIN)/passport sweep --panel quick

# Tests of faults mostly wait, so the unit tests run beside them. Those that compare speeds run alone.
test: dev
	$(MAKE) --no-print-directory -j2 test-unit test-cluster
	$(BIN)/python -m pytest -q -m 'not slow' tests/two_nodes tests/gpu

test-%:
	$(BIN)/python -m pytest -q -m 'not slow' tests/$*

test-slow: dev
	$(BIN)/python -m pytest -q -m slow

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

dev: .venv/installed-dev$(EXTRAS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed-run$(EXTRAS): pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.$(if $(EXTRAS),[$(EXTRAS)])'
	touch $@

.venv/installed-dev$(EXTRAS): pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[dev$(if $(EXTRAS),$(comma)$(EXTRAS))]'
	touch $@

configs/ray-token:
	umask 077; $(PYTHON) -c 'import secrets; print(secrets.token_hex(32), end="")' > $@
