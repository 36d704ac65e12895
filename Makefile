PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
VLLM_VENV := build/vllm
OLDEST_VENV := build/oldest
LLAMA_CPP ?= build/llama-cpp
# Compiling every installed module takes minutes, so only those that get imported are compiled, and kept.
unexport PYTHONDONTWRITEBYTECODE
PIP := $(BIN)/python -m pip install --quiet --no-compile --disable-pip-version-check -c constraints-dev.txt
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal
SIMULATED := $(BIN)/python -m pytest -q -p support.simulated tests/simulated tests/gpu
ZIG := build/zig
WHEEL_TOOLS := build/wheel-tools
KERNELS := setup.py $(wildcard hf_quant_plugin/kernels/csrc/*)

.PHONY: demo docs test test-quick test-architectures test-devices test-gguf test-gpu test-kernels test-oldest test-vllm lint wheel clean

demo: $(VENV)/.package
	$(BIN)/python examples/demo.py

# The manual as a site, in build/site. A dead link fails the build.
docs: $(VENV)/.tools
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

test: lint
	$(PYTEST)
	$(SIMULATED)

# The main routes and the GPU's tests on a simulated accelerator, which torch cannot unload again.
test-devices: $(VENV)/.tools
	$(SIMULATED)

# On a machine with a GPU: its tests, and then one table of timings. It takes up to 8 minutes, and downloads nothing.
test-gpu: $(VENV)/.tools
	$(BIN)/python benchmarks/gpu_report.py

# For the edit loop: no mypy, and none of the tests that are marked slow.
test-quick: $(VENV)/.tools
	$(BIN)/ruff check .
	$(PYTEST) -m 'not slow'

# Quantizes, saves, reloads and runs a tiny model of each of about 200 architectures, and runs the published recipes at full depth.
test-architectures: $(VENV)/.tools
	HF_QUANT_TEST_FULL_DEPTH=1 $(PYTEST) tests/architectures tests/make/recipes/test_reference_recipes.py

# The main routes, with every requirement at the lower bound that setup.cfg gives it.
test-oldest: $(OLDEST_VENV)/.installed
	$(OLDEST_VENV)/bin/python -m pytest -q -n auto --maxprocesses 8 @tests/oldest/tests.txt

# Sanitizers, emulated CPUs, builds for macOS and Windows, and Triton's compiler. Each test skips if its tool is missing.
test-kernels: $(VENV)/.tools $(ZIG)/ziglang
	PYTHONPATH=$(abspath $(ZIG)) HF_QUANT_SLOW_TESTS=1 $(BIN)/python -m pytest -q -rs tests/kernels

# vLLM's own loader on what we write. Its pins differ from ours, so it has its own environment.
test-vllm: $(VLLM_VENV)/.installed
	$(VLLM_VENV)/bin/python -m pytest -q tests/vllm

# llama.cpp itself on the GGUF files that we write. The first run compiles it, and downloads SmolLM2-135M.
test-gguf: $(VENV)/.tools $(LLAMA_CPP)/llama_cpp
	PYTHONPATH=$(LLAMA_CPP) $(BIN)/python -m pytest -q tests/llamacpp

lint: $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

# The abi3 manylinux wheel and the source archive, in dist/. auditwheel fails if the extension is missing.
wheel: $(WHEEL_TOOLS)/bin/auditwheel
	rm -rf build/wheel
	$(WHEEL_TOOLS)/bin/python -m build --outdir build/wheel
	PATH=$(abspath $(WHEEL_TOOLS))/bin:$$PATH auditwheel repair --strip --wheel-dir dist build/wheel/*.whl
	cp build/wheel/*.tar.gz dist

$(WHEEL_TOOLS)/bin/auditwheel:
	$(PYTHON) -m venv $(WHEEL_TOOLS)
	$(WHEEL_TOOLS)/bin/python -m pip install --quiet --disable-pip-version-check auditwheel build patchelf

$(ZIG)/ziglang: | $(VENV)/.tools
	$(PIP) --target $(ZIG) ziglang

# torch goes first, so that nothing else picks a build for it.
$(VENV)/.torch: constraints-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) torch
	touch $@

$(VENV)/.package: $(VENV)/.torch setup.cfg $(KERNELS)
	$(PIP) -e .
	touch $@

$(VENV)/.tools: $(VENV)/.torch setup.cfg $(KERNELS)
	$(PIP) -e '.[dev]'
	$(PIP) --no-deps --upgrade --target build/compressed-tensors-0.11 compressed-tensors==0.11.0 frozendict
	touch $@ $(VENV)/.package

$(VLLM_VENV)/.installed: tests/vllm/install.sh constraints-dev.txt setup.cfg $(KERNELS)
	sh tests/vllm/install.sh $(PYTHON) $(VLLM_VENV)
	touch $@

$(OLDEST_VENV)/.installed: tests/oldest/install.sh constraints-dev.txt setup.cfg $(KERNELS)
	sh tests/oldest/install.sh $(PYTHON) $(OLDEST_VENV)
	touch $@

$(LLAMA_CPP)/llama_cpp: | $(VENV)/.tools
	$(PIP) --no-deps --target $(LLAMA_CPP) llama-cpp-python==0.3.38 diskcache

clean:
	rm -rf $(VENV) build dist *.egg-info hf_quant_plugin/kernels/*.so
