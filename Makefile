# Every target sets up what it needs, in .venv. Only Python 3.11 or later has to be there.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -q
HAS_OPENCL := $(BIN)/python -c 'from mortise.providers import registry as r; exit(r.unavailable_reason(r.OPENCL))'
SOURCE := adapters cli compiler ops providers runtime system

.PHONY: demo test test-models test-conformance test-install test-oclgrind test-browser \
	test-packages test-soak test-takeover test-sweep test-arm test-wine test-intel test-gpu-compilers \
	gpu-tools lint install models benchmark conformance

demo: $(VENV)/.base
	$(BIN)/python -m models.demo

install: $(VENV)/.base

test: $(VENV)/.opencl
	$(PYTEST) -n auto

test-models: models $(VENV)/.opencl
	$(DRIVER) $(PYTEST) -n 2 -m catalog

test-conformance: $(VENV)/.opencl
	$(PYTEST) -n auto -m conformance

test-takeover: $(VENV)/.dev
	$(PYTEST) -n auto -m takeover

test-install: $(VENV)/.dev
	$(PYTEST) -m install

test-oclgrind: $(VENV)/.dev
	$(PYTEST) -n auto -m oclgrind

# Intel's driver for the CPU has the optional features that PoCL lacks. Needs micromamba.
INTEL := $(abspath $(VENV))/intel-opencl
ON_INTEL := OCL_ICD_VENDORS=$(INTEL)/etc/OpenCL/vendors LD_LIBRARY_PATH=$(INTEL)/lib
test-intel: $(VENV)/.dev $(VENV)/.intel
	$(ON_INTEL) $(PYTEST) -n auto -m intel --gpu-rules nvidia

test-gpu-compilers: models gpu-tools
	$(PYTEST) -m compilers

test-browser: $(VENV)/.opencl
	$(PYTEST) -m browser

test-soak: $(VENV)/.opencl
	$(PYTEST) -n 2 -m soak

test-sweep: $(VENV)/.opencl
	$(PYTEST) -n 2 -m sweep

test-packages: $(VENV)/.packages
	$(PYTEST) -m packages

# The NEON kernels, under emulation. Needs qemu-user and micromamba. The emulator cannot start a
# program, or a thread in the child of a process with threads, so the pool's tests run apart.
ON_ARM := tests/providers/simd/emulate_arm.sh $(BIN)/python -q
test-arm: $(VENV)/.dev build/tree
	$(BIN)/python -m tests.providers.simd.test_shipped
	$(ON_ARM) tests/providers/simd/test_pool.py -k 'not forked_during_a_job'
	$(ON_ARM) tests/providers/simd $(foreach name,assembly pool,--ignore tests/providers/simd/test_$(name).py)

# The wheel for Windows, under Wine. Needs wine, gcc-mingw-w64-x86-64 and micromamba.
PORTABLE_TESTS := tests/adapters tests/cli tests/providers/simd tests/runtime tests/system/test_other_systems.py
test-wine: $(VENV)/.dev
	tests/system/wine.sh $(BIN)/python -m pytest -q -n 2 -p no:cacheprovider $(PORTABLE_TESTS)

lint: $(VENV)/.dev build/tree
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	MYPYPATH=build/tree $(BIN)/mypy
	PYTHONPATH=build/tree $(BIN)/lint-imports

models: $(VENV)/.models
	$(BIN)/python -m models fetch

benchmark: models
	$(BIN)/python -m models race

# Runs ONNX's suite, and rewrites the known failures and the table in docs/conformance.md.
conformance: $(VENV)/.opencl
	$(BIN)/python -m tests.conformance.known

# mypy and import-linter read folders, so they get the source laid out as it is installed.
build/tree: Makefile
	rm -rf $@ && mkdir -p $@/mortise
	for part in $(SOURCE) api/*.py api/py.typed; do ln -s ../../../$$part $@/mortise; done

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Mortise needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --disable-pip-version-check -e .
	@touch $@

$(VENV)/.dev $(VENV)/.models: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --disable-pip-version-check -e '.[$*]'
	@touch $@ $(VENV)/.base

# PoCL's wheel has no build for Arm, and cannot compile for the newest x86 CPUs.
$(VENV)/.opencl: $(VENV)/.dev
	@$(HAS_OPENCL) || { [ "$$(id -u)" = 0 ] && apt-get update -qq \
		&& apt-get install -qq --no-install-recommends pocl-opencl-icd >/dev/null && $(HAS_OPENCL); }
	@touch $@

$(VENV)/.intel: | $(BIN)/python
	micromamba create -qy -p $(INTEL) -c conda-forge intel-opencl-rt
	@touch $@

# With Debian's clang-19, libclc-19 and intel-opencl-icd, these compile for GPUs without one.
gpu-tools: $(VENV)/.gpu-tools
$(VENV)/.gpu-tools: | $(BIN)/python
	micromamba create -qy -p $(abspath $(VENV))/gpu-tools -c conda-forge --no-deps \
		rocm-device-libs=6.4.3 cuda-nvcc-tools=13.2 cuda-nvdisasm=13.2
	@touch $@

# optimum needs the catalog's torch, and versions of other packages that the catalog cannot use.
$(VENV)/.packages: tests/packages/requirements.txt tests/packages/optimum.txt $(VENV)/.dev $(VENV)/.models
	$(BIN)/pip install --quiet --disable-pip-version-check -r $<
	rm -rf $(VENV)/optimum
	$(BIN)/pip install --quiet --disable-pip-version-check --no-deps --no-compile \
		--target $(VENV)/optimum -r tests/packages/optimum.txt
	@touch $@
