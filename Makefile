PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

MODEL ?= ibm-granite/granite-3.1-1b-a400m-instruct
FLAGS ?= --tp 2 --dp 2 --enable-dp-attention --moe-a2a-backend moonep --enable-eplb --ep-num-redundant-experts 4

# Without these, SGLang and gloo look for an address that other hosts could reach.
export SGLANG_HOST_IP ?= 127.0.0.1
export GLOO_SOCKET_IFNAME ?= lo

.PHONY: install demo demo-pd serve lint test test-fast test-gpu test-one-gpu

install: $(INSTALLED)

# Bytecode is compiled now, since otherwise each of the server's processes may spend half a minute on it.
$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit("sglang-ep needs Python 3.11 or later: set PYTHON" if sys.version_info < (3, 11) else 0)'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $$(grep '^uv==' constraints.txt)
	$(BIN)/uv pip install --python $(BIN)/python --compile-bytecode --constraint constraints.txt --editable '.[serve,disaggregation,dev]'
	$(BIN)/python -m devtools.compile_kernels
	touch $@

# These use the portable platform, even on a host that has GPUs.
demo demo-pd test test-fast: export CUDA_VISIBLE_DEVICES =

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

test: install
	$(BIN)/pytest --durations=10

test-fast: install
	$(BIN)/pytest -m 'not slow'

test-gpu: install
	$(BIN)/pytest -rs test/registered/gpu

# This installs nothing: PYTHON must have pytest, torch, Triton and Numba.
test-one-gpu:
	PYTHONPATH=python $(PYTHON) -m pytest --noconftest -rs -s test/registered/gpu/test_one_gpu.py
