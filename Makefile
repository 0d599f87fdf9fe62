BIN := $(CURDIR)/.venv/bin
PIP := $(BIN)/uv pip install --python $(BIN)/python --compile-bytecode
READY := .venv/.installed
export PATH := $(BIN):$(PATH)
export PYTHON

TRANSFORMER_ENGINE := 2.21.0
# That release calls cublasLtGroupedMatrixLayoutInit, which the cuBLAS 13.1 that torch pins lacks. A later cuBLAS 13
# serves both. Any install that resolves torch's dependencies puts the old one back, so this one always comes last.
NEWER_CUBLAS := $(PIP) --quiet --no-deps nvidia-cublas==13.4.1.1
# From NVIDIA's repository. The package of that name on PyPI is unrelated.
APEX := git+https://github.com/NVIDIA/apex.git@10417aceddd7d5d05d7cbf7b0fc2daad1105f8b4
SITE = $(shell $(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')

.PHONY: install install-sandbox install-gpu demo demo-rlhf lint test test-rehearsal test-slow test-gpu bench bench-gpu docs lock

install: $(READY)

$(READY): setup.py requirements.txt
	@tools/make_venv.sh
	@echo "Installing the pinned dependencies into .venv (about 9 GB)."
	@$(PIP) --quiet --constraints requirements.txt --editable '.[dev]'
	@if $(BIN)/uv pip show --quiet --python $(BIN)/python transformer-engine >/dev/null 2>&1; then $(NEWER_CUBLAS); fi
	@touch $@

# bubblewrap, for --reward code, --tools python and their tests.
install-sandbox: $(READY)
	@tools/install_bubblewrap.sh

# Optional. Compiles against the pinned torch, so it needs nvcc from CUDA 13.0. It needs no GPU, and so does not
# use `vllm download-kernels`, whose command line asks for a device first.
install-gpu: $(READY)
	$(PIP) --constraints requirements.txt wheel pybind11 ninja
	CPATH=$(SITE)/nvidia/cudnn/include:$(SITE)/nvidia/nccl/include:$$CPATH NVTE_FRAMEWORK=pytorch \
		$(PIP) --constraints requirements.txt --no-build-isolation 'transformer-engine[core_cu13,pytorch]==$(TRANSFORMER_ENGINE)'
	APEX_CPP_EXT=1 APEX_CUDA_EXT=1 $(PIP) --no-build-isolation --no-deps '$(APEX)'
	FLASHINFER_DISABLE_VERSION_CHECK=1 $(BIN)/python -m flashinfer download-kernels
	$(NEWER_CUBLAS)
	$(BIN)/python -c 'from megarl.runtime import extensions; extensions.require_all()'

# The demo has two stages, so a machine with a single GPU runs it on the CPU.
demo: $(READY)
	@$(BIN)/python tools/prepare_data.py sums data/sums
	@[ "$$(nvidia-smi -L 2>/dev/null | wc -l)" -ge 2 ] || export CUDA_VISIBLE_DEVICES=; \
		OMP_NUM_THREADS=1 $(BIN)/torchrun --nproc-per-node 2 tools/train_rl.py --config examples/recipes/demo.yaml
	@$(BIN)/python tools/report.py runs/demo

demo-rlhf: $(READY)
	@$(BIN)/python tools/prepare_data.py complaints data/complaints
	$(BIN)/python tools/train_sft.py --config examples/rlhf/sft.yaml
	$(BIN)/python tools/train_rm.py --config examples/rlhf/rm.yaml
	$(BIN)/python tools/train_rl.py --config examples/rlhf/ppo.yaml
	$(BIN)/python tools/train_dpo.py --config examples/rlhf/dpo.yaml

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/shellcheck -x .ci/run tools/*.sh examples/slurm/*

TEST_WORKERS := 2
test: install-sandbox
	CUDA_VISIBLE_DEVICES= $(BIN)/python -m pytest -q --numprocesses $(TEST_WORKERS)

# Transformer Engine without its compiled half, and what it imports. It stays out of .venv, where Megatron would import it and fail.
REHEARSAL := .rehearsal/.transformer-engine-$(TRANSFORMER_ENGINE)
$(REHEARSAL): | $(READY)
	@rm -rf $(@D)
	$(PIP) --quiet --no-deps --target $(@D) transformer-engine==$(TRANSFORMER_ENGINE) onnx==1.24.0 onnx-ir==1.2.0 onnxscript==0.7.2
	@touch $@

test-rehearsal: $(READY) $(REHEARSAL)
	CUDA_VISIBLE_DEVICES= $(BIN)/python -m pytest -q -m '' tests/rehearsal

test-slow: test-rehearsal install-sandbox
	CUDA_VISIBLE_DEVICES= $(BIN)/python -m pytest -q -m slow --ignore tests/rehearsal

# These two run in .venv if there is one, and otherwise in the environment at hand, such as a container's.
# One card is enough, and without any they run on the CPU. `make test-gpu GPU_TESTS=all` runs the longer list.
GPU_TESTS := quick
test-gpu:
	python -m pytest -q @tests/gpu/$(GPU_TESTS).txt

bench-gpu:
	python -m benchmarks.gpu $(BENCH)

bench: $(READY)
	CUDA_VISIBLE_DEVICES= $(BIN)/python -m benchmarks $(BENCH)

docs: demo
	$(BIN)/python tools/make_docs.py

lock: $(READY)
	$(BIN)/uv pip compile --quiet setup.py --extra dev --no-header --no-annotate --output-file requirements.txt
