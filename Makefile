PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
SIZE := -t wormhole -i a=4096x4096:bf16 -i b=4096x4096:bf16
C_TOOLS := gcc libc6-dev gcc-riscv64-linux-gnu libc6-dev-riscv64-cross qemu-user
TORCH := torch==2.13.0
MLIR_OPT ?= build/mlir/bin/mlir-opt
AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo)

.PHONY: demo test test-slow tenstorrent-stack test-tenstorrent c-tools test-c test-gpu languages test-languages test-mlir test-pages test-cluster test-lowest lint bench

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/pip install --quiet --editable '.[triton]' || echo "Triton has no wheel here, so its tests are skipped."
	$(BIN)/pip install --quiet --editable '.[onnx,dask,hf]' $(TORCH) || echo "No wheel of PyTorch or ONNX: their tests are skipped."
	touch $@

demo: $(READY)
	if $(BIN)/python -c 'import triton' 2>/dev/null; then source=examples/triton_matmul.py:matmul; else source=matmul; fi; \
	$(BIN)/meshfold run $$source $(SIZE)

test: $(READY)
	$(BIN)/meshfold plan softmax -t wormhole -i x=32x32:bf16 --no-cache >/dev/null # compiles the simulator once
	$(BIN)/pytest -q -n 2 -m "not slow"

# BUT="and not thorough" runs the subset that CI does.
test-slow: $(READY)
	$(BIN)/pytest -q -n 2 -m "slow $(BUT)"

tenstorrent-stack: $(READY)
	$(BIN)/python tests/tenstorrent/stack/install.py

# ONLY="-m quick" runs the subset that CI does.
test-tenstorrent: tenstorrent-stack
	$(BIN)/pytest -q -n 2 tests/tenstorrent $(ONLY)

c-tools:
	command -v riscv64-linux-gnu-gcc >/dev/null && command -v qemu-riscv64 >/dev/null || \
	{ $(AS_ROOT) apt-get update -qq && $(AS_ROOT) apt-get install -qq --no-install-recommends $(C_TOOLS); }

test-c: $(READY) c-tools
	$(BIN)/pytest -q -n 2 tests/c

# It needs no GPU.
test-gpu: $(READY)
	$(BIN)/pytest -q -n 2 tests/gpu

languages: .venv/.languages
.venv/.languages: $(READY)
	$(BIN)/pip install --quiet --editable '.[helion,tilelang,jax]' $(TORCH)
	touch $@

test-languages: languages
	$(BIN)/pytest -q -n 2 tests/languages

build/mlir/bin/mlir-opt:
	micromamba create --quiet --yes --prefix $(abspath build/mlir) --channel conda-forge mlir=21.1.8

test-mlir: $(READY) $(MLIR_OPT)
	MLIR_OPT=$(MLIR_OPT) $(BIN)/pytest -q tests/mlir_opt

test-pages: $(READY)
	command -v chromium >/dev/null || \
	{ $(AS_ROOT) apt-get update -qq && $(AS_ROOT) apt-get install -qq --no-install-recommends chromium; }
	$(BIN)/pip install --quiet playwright
	$(BIN)/pytest -q tests/pages

test-cluster: $(READY)
	$(BIN)/pytest -q tests/cluster

# The oldest release of each dependency that pyproject.toml allows. EXTRAS=hf or EXTRAS=torch takes several GB.
EXTRAS ?= onnx,triton,dask
test-lowest: export UV_SYSTEM_CERTS = true
test-lowest: $(READY)
	$(BIN)/pip install --quiet uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python build/lowest
	$(BIN)/uv pip install --quiet --python build/lowest --resolution lowest-direct --editable '.[$(EXTRAS)]'
	$(BIN)/uv pip install --quiet --python build/lowest hypothesis pytest pytest-xdist
	build/lowest/bin/pytest -q -n 2 -m "not slow"

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Writes the manual's figures. Run it on a computer that does nothing else. ONLY=WORD picks commands.
bench: $(READY) tenstorrent-stack
	$(BIN)/pip install --quiet --editable '.[bench,conformance,tilelang,jax]' $(TORCH)
	$(BIN)/pip install --quiet --no-deps vllm==0.36.0 sglang==1.0.1 flag_gems==5.0.2
	$(BIN)/pip install --quiet llama-cpp-python
	$(BIN)/python benchmarks/manual.py $(ONLY)
