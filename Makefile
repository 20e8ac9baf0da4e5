# Every target sets up what it needs in a virtual environment of its own.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)

# Without a GPU, the CPU build of torch saves a download of several GB. It is sought in pip's own
# sources, then in PyTorch's index; macOS has no such build, and takes the plain one.
CPU_TORCH := torch==2.13.0
CPU_TORCH_INDEX := https://download.pytorch.org/whl/cpu
# pip's arguments for another torch, in a new environment.
TORCH :=
CUDA := 12 13
BUILD_SCRIPTS := pyproject.toml setup.py tools/build_table.py tools/toolchain.py
NATIVE_SOURCES := $(shell find csrc -type f)
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 8

.PHONY: demo test test-slow test-all check-cuda sanitize fuzz check-installs gpu-report
.PHONY: cuda-wheels lint docs bench figures install clean

demo: install
	$(BIN)/python examples/smooth.py

test: install
	$(PYTEST) -m "not slow"

test-slow: install $(VENV)/group-peers $(VENV)/group-models
	$(PYTEST) -m slow

test-all: test check-cuda sanitize test-slow fuzz check-installs

sanitize: install
	$(BIN)/python -m tools.sanitize -q -n auto --maxprocesses 8
	$(BIN)/python -m tools.sanitize -q --races

fuzz: install $(VENV)/group-fuzz
	$(BIN)/python tools/fuzz_caffe.py

check-installs: install $(VENV)/group-cross
	$(BIN)/python -m pytest checks -v -ra $(ARGS)

check-cuda: install
	$(BIN)/python -m tools.compile_cuda
	$(BIN)/python -m tools.emulate -q -n auto --maxprocesses 8

cuda-wheels: $(VENV)/group-wheels
	for major in $(CUDA); do $(BIN)/python -m tools.cuda_wheel $$major || exit; done

# Installs nothing, as GPU machines are often offline: $(PYTHON) must already have a CUDA torch.
gpu-report:
	$(PYTHON) -m tools.gpu_report $(ARGS)

lint: install $(VENV)/group-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' | xargs $(BIN)/clang-format --dry-run -Werror

docs: install $(VENV)/group-docs
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

bench: install $(VENV)/group-peers $(VENV)/group-models $(VENV)/group-figures
	for script in benchmarks/*_cpu.py; do $(BIN)/python $$script || exit; done

figures: install $(VENV)/group-peers $(VENV)/group-models $(VENV)/group-figures
	$(BIN)/python -m tools.figures $(ARGS)

install: $(VENV)/installed

clean:
	rm -rf build dist out torchops/*.so torchops/_build.json $(VENV)/installed

$(VENV)/has-torch:
	$(PYTHON) -m venv $(VENV)
	if [ -n "$(TORCH)" ]; then \
	  $(BIN)/pip install -q $(TORCH); \
	elif nvidia-smi -L >/dev/null 2>&1; then \
	  $(BIN)/pip install -q torch; \
	else \
	  $(BIN)/pip install -q $(CPU_TORCH)+cpu 2>/dev/null || \
	  $(BIN)/pip install -q $(CPU_TORCH)+cpu --extra-index-url $(CPU_TORCH_INDEX) || \
	  $(BIN)/pip install -q $(CPU_TORCH); \
	fi
	$(BIN)/pip install -q "pip>=25.1" "setuptools>=77" ninja numpy
	touch $@

$(VENV)/installed: $(VENV)/has-torch $(BUILD_SCRIPTS) $(NATIVE_SOURCES)
	@echo "Compiling torchops: about two minutes on two cores."
	$(BIN)/pip install -q --no-build-isolation -e ".[test]"
	touch $@

$(VENV)/group-%: pyproject.toml | $(VENV)/has-torch
	$(BIN)/pip install -q --group $*
	touch $@
