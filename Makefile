PYTHON ?= python3
CONDA ?= $(shell command -v micromamba || command -v mamba || echo conda)
BIN := .venv/bin
# The tests compare with the CPU's bits, and accelerator=auto would take a GPU.
PYTEST := CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal

.DEFAULT_GOAL := help
.PHONY: help setup train test test-all test-gpu test-kernels test-vendor test-workers docs lint bench bench-gpu

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "make %-13s %s\n", $$1, $$2}' $(MAKEFILE_LIST)

setup: .venv/.has-dev ## Create .venv, with Lockstep and the tools to test it

train: .venv/.has-base ## Train the FP8 ViT on the digits that ship with scikit-learn
	$(BIN)/python -m experiments.train model=vit data=digits precision=fp8

test: setup ## Run the quick suite, which needs no network, GPU or data set
	$(PYTEST) -m "not slow and not gpu"

test-all: setup .venv/te-reference ## Run every test that this machine can
	$(PYTEST) -m "not gpu"
	$(BIN)/pytest -m gpu

test-gpu: setup ## Run the tests that need a CUDA device
	@$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('torch sees no CUDA device.')"
	$(BIN)/pytest -m gpu

test-kernels: setup ## Compile every precision's training step for a GPU, as a slow test does; needs no GPU
	OMP_NUM_THREADS=1 $(BIN)/pytest tests/lockstep/engines/test_fake_cuda.py

test-vendor: setup ## Run one vendor's tests on its hardware: VENDOR=te, apex, msamp, npu, ipu or mps
	$(BIN)/pytest tests/lockstep/vendors/test_hardware.py -k "test_$(VENDOR)_" --vendor "$(VENDOR)" $(if $(WORKER_PYTHON),--worker-python "$(WORKER_PYTHON)")

test-workers: setup .venv-old/.has-torch ## Run the vendors' workers under Python 3.8 and torch 2.0; needs micromamba or conda
	OMP_NUM_THREADS=1 $(BIN)/pytest tests/lockstep/vendors/workers --worker-python "$(CURDIR)/.venv-old/bin/python"

docs: setup ## Rewrite docs/reference.md from conf/, and docs/python.md from the docstrings
	$(BIN)/python -m scripts.reference
	$(BIN)/python -m scripts.python_reference

lint: setup ## Check style, types and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: .venv/.has-bench ## Time Lockstep against its peers on the CPU; ONLY="mnist vit" picks some
	$(BIN)/python -m benchmarks $(ONLY)

bench-gpu: setup ## Run the GPU tests and benchmarks into outputs/gpu.json; ONLY="tests step" picks some
	$(BIN)/python -m benchmarks.gpu $(ONLY)

$(BIN)/pip:
	@$(PYTHON) -c "import sys; sys.version_info >= (3, 11) or sys.exit('Lockstep needs Python 3.11 or later: make PYTHON=python3.12')"
	$(PYTHON) -m venv .venv

.venv/.has-%: pyproject.toml | $(BIN)/pip
	@echo "Installing Lockstep and torch into .venv, which takes a few minutes."
	@$(BIN)/pip install --quiet --disable-pip-version-check --editable ".$(if $(filter base,$*),,[$*])"
	@touch $@

# TransformerEngine's Python alone, off the import path: its reference quantisers are the oracle of some slow tests.
.venv/te-reference: | $(BIN)/pip
	$(BIN)/pip install --quiet --no-deps --target $@ transformer-engine==2.20.2

.venv-old/.has-torch:
	$(CONDA) create --yes --quiet --prefix ./.venv-old --override-channels --channel conda-forge \
		python=3.8 "pytorch=2.0.*=cpu*" "numpy<2"
	@touch $@
