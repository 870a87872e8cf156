PYTHON ?= python3
SGLANG ?= 0.5.23

ifeq ($(SGLANG),0.5.23)
VENV := .venv
CONSTRAINTS := constraints.txt
PACKAGES := --constraint $(CONSTRAINTS) --editable '.[serve,disaggregation,dev]'
else
VENV := .venv-$(SGLANG)
CONSTRAINTS := constraints-$(SGLANG).txt
# That file is the whole list, since it leaves out GPU libraries that SGLang asks for.
PACKAGES := --no-deps --requirement $(CONSTRAINTS)
$(if $(wildcard $(CONSTRAINTS)),,$(error SGLANG must be 0.5.23 or 1.0.1))
endif

BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
INSTALL := $(BIN)/uv pip install --python $(BIN)/python
# Each test server has two ranks, so more workers than this would only wait for one another.
WORKERS ?= 2
PYTEST := $(BIN)/pytest --numprocesses $(WORKERS) --dist loadfile --no-loadscope-reorder

MODEL ?= ibm-granite/granite-3.1-1b-a400m-instruct
FLAGS ?= --tp 2 --attn-dp-size 2 --moe-a2a-backend moonep --enable-eplb --ep-num-redundant-experts 4

# Without these, SGLang and gloo look for an address that other hosts could reach.
export SGLANG_HOST_IP ?= 127.0.0.1
export GLOO_SOCKET_IFNAME ?= lo
# Bytecode is written when a module is first imported, and not for all of them at install.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install packages planners compile demo demo-pd serve lint test test-fast test-release test-image test-gpu \
	test-one-gpu

install: $(INSTALLED)

# The planners need only the light install, and are compiled while the rest downloads.
$(INSTALLED): pyproject.toml $(CONSTRAINTS)
	@$(PYTHON) -c 'import sys; sys.exit("sglang-ep needs Python 3.11 or later: set PYTHON" if sys.version_info < (3, 11) else 0)'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $$(grep '^uv==' $(CONSTRAINTS))
	$(INSTALL) --quiet --constraint $(CONSTRAINTS) --editable .
	$(MAKE) --no-print-directory --jobs 2 packages planners
	$(BIN)/python -m devtools.prepare bytecode kernels
	touch $@

packages:
	$(INSTALL) --quiet $(PACKAGES)

planners:
	$(BIN)/python -m devtools.prepare ahead crossings

# What `make demo` does not need. A launch compiles any of it that it does.
compile: install
	$(BIN)/python -m devtools.prepare exact placement other-kernels

# These use the CPU platform, even on a host that has GPUs.
demo demo-pd test test-fast test-release test-image: export CUDA_VISIBLE_DEVICES =

demo: install
	$(BIN)/python -m devtools.demo

demo-pd: install
	$(BIN)/python -m devtools.demo_pd

serve: install
	$(BIN)/python -m sglang.launch_server --model-path $(MODEL) $(FLAGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: compile
	$(PYTEST) --durations=10 -m 'not image'

test-fast: compile
	$(PYTEST) -m 'not slow'

# What CI runs on the release that it does not run everything on.
test-release: compile
	$(PYTEST) -m each_release

test-image: install
	$(BIN)/pytest -m image

test-gpu: install
	$(BIN)/pytest -rs test/registered/gpu

# This installs nothing: PYTHON must have pytest, torch, Triton and Numba.
test-one-gpu:
	PYTHONPATH=python $(PYTHON) -m pytest --noconftest -rs -s test/registered/gpu/test_one_gpu.py
