# Each target sets up what it needs, in a virtual environment of its own.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= 2.13.0
BIN := $(VENV)/bin
PYTEST := OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal
# The manual runs curvlinops, whose full requirements include torchvision. These are all it imports.
CURVLINOPS := curvlinops-for-pytorch==3.0.1 einconv einops linear_operator opt-einsum tqdm
ON_STANDIN := tests/foreign tests/solvers/test_reads.py --ignore tests/foreign/test_processes.py \
	tests/optimize/test_capture.py tests/optimize/test_changed_state.py \
	tests/optimize/test_functions_inside.py tests/integrate/test_closures.py tests/linalg/test_eigen.py \
	tests/linalg/test_matrix_function.py tests/compat/test_torchdiffeq.py \
	--deselect tests/integrate/test_closures.py::test_inference_mode_autocast_and_compile

.PHONY: test pytest test-versions test-slow test-ptx test-cuda on-standin test-arm fuzz docs pictures audit demo discriminator bench
.PRECIOUS: $(VENV)/.has-%

test: $(VENV)/.has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(PYTEST)

pytest: $(VENV)/.has-test
	$(PYTEST)

# The oldest and the newest supported PyTorch, the first with the oldest llvmlite.
test-versions:
	$(MAKE) pytest VENV=.venv-oldest TORCH=2.11.0 PINS=llvmlite==0.45.1
	$(MAKE) pytest VENV=.venv-newest TORCH=2.16.0

test-slow: $(VENV)/.has-test
	$(PYTEST) -m slow

# The Triton kernels' compiled code, executed with no GPU.
test-ptx: $(VENV)/.has-test
	$(PYTEST) -m slow tests/gpu/test_machine_code.py
	$(PYTEST) --emulate 80 tests/gpu/test_kernels.py
	$(PYTEST) --emulate 90 tests/gpu/test_kernels.py
	$(PYTEST) --emulate 80 tests/taylor/test_kernels.py -k triton
	$(BIN)/python -m tests.fuzz.run sampling attention resampling activation --emulate 80 --minutes 10

# CUDA's dispatch on a stand-in for two devices. It needs Linux and a compiler for C++20.
test-cuda:
	$(MAKE) on-standin VENV=.venv-cuda TORCH=$(TORCH)+cpu

on-standin: $(VENV)/.has-test
	$(PYTEST) -p tests.gpu.standin -m gpu --emulate 90 -k "not cuda_graph"
	NTHGRAD_BACKEND=portable $(PYTEST) -p tests.gpu.standin -p tests.gpu.everywhere $(ON_STANDIN)
	NTHGRAD_BACKEND=portable NTHGRAD_AUDIT_DEVICE=cuda \
		$(BIN)/python -m tests.gpu.standin tests.catalogue.audit --samples 2 '^(?!.*sparse)'

# The CPU kernels on aarch64, under qemu. It needs x86-64 Linux and micromamba.
test-arm:
	tests/platforms/on_arm.sh .venv-arm

fuzz: $(VENV)/.has-test
	OMP_WAIT_POLICY=passive $(BIN)/python -m tests.fuzz.run

docs: $(VENV)/.has-test
	$(BIN)/zensical build --strict --clean

# The manual's pictures. One of them needs Chromium.
pictures: $(VENV)/.has-demo
	$(BIN)/python docs/pictures.py

audit: $(VENV)/.has-test
	$(BIN)/python -m tests.catalogue.audit

demo: $(VENV)/.has-demo
	$(BIN)/python -m examples.demo

discriminator: $(VENV)/.has-demo
	$(BIN)/python -m examples.discriminator

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks

$(VENV)/.torch-$(TORCH):
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==$(TORCH) $(PINS)
	touch $@

$(VENV)/.has-%: pyproject.toml $(VENV)/.torch-$(TORCH)
	$(BIN)/pip install --quiet --editable '.[$*]'
	$(if $(filter test,$*),$(BIN)/pip install --quiet --no-deps $(CURVLINOPS))
	touch $@
