# Ray has no build for a later Python.
PYTHON ?= python$(shell cat .python-version)
# cuda12 or cuda13, as the NVIDIA driver says; empty without one.
EXTRAS ?= $(shell timeout 60 nvidia-smi 2>/dev/null | sed -nE 's/.*CUDA (UMD )?Version: 12.*/cuda12/p; s/.*CUDA (UMD )?Version: 1[3-9].*/cuda13/p')
BIN := .venv/bin
OLDEST := .venv/oldest
MARKS := not slow
comma := ,

.PHONY: sweep test test-slow test-oldest lint dev oldest

sweep: .venv/installed-run$(EXTRAS)
	$(BIN)/passport sweep --panel quick

# Tests of faults mostly wait, so the others run beside them. Those that compare speeds run alone.
test: dev
	$(MAKE) --no-print-directory -j2 test-unit test-cluster test-adapters test-apart
	$(BIN)/python -m pytest -q -m '$(MARKS)' tests/two_nodes tests/gpu

# The longest files of unit tests run apart, on whichever core is free first.
APART := tests/unit/test_drift.py tests/unit/test_kernels.py tests/unit/test_report.py

test-unit:
	$(BIN)/python -m pytest -q -m '$(MARKS)' tests/unit $(addprefix --ignore ,$(APART))

test-apart:
	$(BIN)/python -m pytest -q -m '$(MARKS)' $(APART)

test-%:
	$(BIN)/python -m pytest -q -m '$(MARKS)' tests/$*

test-slow: dev
	$(MAKE) --no-print-directory test MARKS=slow

# A sweep, queries and a Fleet, with every dependency at its floor in pyproject.toml.
test-oldest: oldest
	$(MAKE) --no-print-directory -j2 test-oldest-unit test-oldest-cluster
	$(OLDEST)/bin/python -m pytest -q \
		$(foreach name,control executor tasks,tests/two_nodes/test_$(name).py::TestOneFleet) \
		tests/two_nodes/test_control.py::test_a_runtime_env_brings_a_module_that_the_nodes_lack \
		tests/two_nodes/test_neighbours.py::TestUnderAFlood::test_the_backlog_shows_to_the_autoscaler \
		tests/two_nodes/test_neighbours.py::test_a_reservation_is_not_removed_while_ray_grants_it \
		tests/two_nodes/test_neighbours.py::test_idle_lanes_go_back_and_nested_calls_finish

test-oldest-unit:
	$(OLDEST)/bin/python -m pytest -q -m 'not slow' tests/unit/test_views.py tests/unit/test_transfer.py
	$(OLDEST)/bin/python -m pytest -q \
		tests/unit/test_kernels.py::test_every_cpu_kernel_is_right_at_awkward_sizes \
		tests/unit/test_durability.py::test_every_released_format_opens_whole

test-oldest-cluster:
	$(OLDEST)/bin/python -m pytest -q tests/cluster/test_starting.py::test_embedded_ray_keeps_to_loopback \
		'tests/cluster/test_unlike_gpus.py::test_a_task_gets_the_very_gpu_that_was_chosen[plain]'

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

dev: .venv/installed-dev$(EXTRAS)

oldest: $(OLDEST)/installed

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed-run$(EXTRAS): pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.$(if $(EXTRAS),[$(EXTRAS)])'
	touch $@

.venv/installed-dev$(EXTRAS): pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[dev$(if $(EXTRAS),$(comma)$(EXTRAS))]'
	touch $@

$(OLDEST)/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m venv --clear $(OLDEST)
	$(BIN)/python -c 'import sys, tomllib; print(*tomllib.load(sys.stdin.buffer)["project"]["dependencies"], sep="\n")' \
		< $< | sed 's/>=/==/' > $(OLDEST)/floors.txt
	$(OLDEST)/bin/python -m pip install -q -r $(OLDEST)/floors.txt -e . \
		'ray[default,client]' hypothesis pandas pytest pytest-timeout
	touch $@

configs/ray-token:
	umask 077; $(PYTHON) -c 'import secrets; print(secrets.token_hex(32), end="")' > $@
