# Everything runs in $(VENV), which the first command creates.
PYTHON ?= python3
# `make test TORCH=2.11` uses that release, in an environment of its own. TORCH=newest takes the latest.
TORCH ?=
VENV ?= .venv$(if $(TORCH),-$(TORCH))
TORCH_REQUIREMENT = $(if $(filter-out newest,$(TORCH)),'torch==$(TORCH).*')
BIN := $(VENV)/bin
CPP_FILES = $(shell find csrc tests/core -name '*.cpp' -o -name '*.cu' -o -name '*.h')

# Many tests start a process, and without cached bytecode each would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: build demo test unit-tests test-arm lint format docs sanitize sanitize-threads gpu-check wheel clean

# Warnings are errors here, and not in a user's pip build, where the compiler may be any.
build: $(VENV)/.installed
	CXXFLAGS="-Werror $(CXXFLAGS)" $(BIN)/python buildtools/native_build.py

# It installs only what the demo needs, and builds for this machine alone.
demo: $(VENV)/.for-demo
	SINGA_BUILD_CUDA=$${SINGA_BUILD_CUDA:-$(if $(wildcard /dev/nvidiactl /dev/dxg),auto,0)} \
		$(BIN)/python buildtools/native_build.py --this-processor
	$(BIN)/python examples/digits.py

# A worker for each core, up to four. Their idle threads must sleep, or they would spin in each other's way.
test: $(VENV)/.installed
	$(MAKE) -j2 lint unit-tests
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal

# The core's own tests, in C++. They link neither torch nor Python.
unit-tests: $(VENV)/.installed build/doctest
	CXXFLAGS="-Werror $(CXXFLAGS)" $(BIN)/python buildtools/native_build.py --unit-tests

# The same for ARM, with its NEON kernels. It needs Debian's g++-aarch64-linux-gnu and qemu-user.
test-arm: $(VENV)/.installed build/doctest
	CXXFLAGS="-Werror $(CXXFLAGS)" $(BIN)/python buildtools/native_build.py --arm

# Unless doctest is installed, Debian's package of it is unpacked here, which needs no root.
build/doctest:
	mkdir -p build
	echo '#include <doctest/doctest.h>' | $(CXX) $(CXXFLAGS) -E -x c++ - > /dev/null 2>&1 && mkdir $@ \
		|| (cd build && apt-get download doctest-dev && dpkg -x doctest-dev_*.deb doctest) \
		|| (echo "The tests need doctest 2.4.9 or later. Install doctest-dev, or your system's package of it." && false)

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run -Werror $(CPP_FILES)

format: $(VENV)/.installed
	$(BIN)/ruff check --fix-only -q .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(CPP_FILES)

docs: build
	$(BIN)/python buildtools/op_table.py

# The kernels' tests and random programs, with the core under ASan and UBSan and the CPU's kernels under ASan.
# The next `make build` undoes it.
PROGRAMS ?= 2000
ASAN = ASAN_OPTIONS=detect_leaks=0 LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)"
sanitize: $(VENV)/.installed
	CXXFLAGS="-Werror $(CXXFLAGS)" $(BIN)/python buildtools/native_build.py address
	$(ASAN) $(BIN)/python -m pytest --capture=sys tests/ops/test_ops.py
	$(ASAN) $(BIN)/python tests/helpers/random_programs.py $(PROGRAMS)

# Threads that record, read and run windows at once, with all but the kernels under ThreadSanitizer. It cannot see into OpenMP.
sanitize-threads: $(VENV)/.installed
	CXXFLAGS="-Werror $(CXXFLAGS)" $(BIN)/python buildtools/native_build.py thread
	OMP_NUM_THREADS=1 TSAN_OPTIONS="ignore_noninstrumented_modules=1" LD_PRELOAD="$$($(CXX) -print-file-name=libtsan.so)" \
		$(BIN)/python -m pytest -s tests/runtime/test_threads.py tests/runtime/test_overlap.py

# Builds, tests and times within a deadline. Needs an NVIDIA GPU and no network, and uses $(PYTHON)'s own packages.
# It takes PARTS, OUT and DEADLINE; see docs/gpu.md.
gpu-check:
	PYTHONPATH="$$($(PYTHON) buildtools/link_checkout.py build/site):$$PYTHONPATH" \
		$(PYTHON) -m torch_singa_benchmarks.gpu_check $(PARTS) $(if $(OUT),--out "$(OUT)") $(if $(DEADLINE),--deadline "$(DEADLINE)")

# PyTorch's libraries and its OpenMP stay outside the wheel. The build tag tells the wheels for different torches apart.
wheel: $(VENV)/.for-demo
	$(BIN)/pip install -q "setuptools>=77" auditwheel patchelf
	rm -rf build/wheel build/lib.*
	$(BIN)/pip wheel -v --no-build-isolation --no-deps -w build/wheel . \
		--config-settings=--build-option=--build-number=$$($(BIN)/python -c 'import torch; print(torch.__version__.partition("+")[0])')torch
	PATH="$(abspath $(BIN)):$$PATH" auditwheel repair -w dist --exclude 'libtorch*' --exclude 'libc10*' --exclude 'libgomp*' build/wheel/*.whl

clean:
	rm -rf build dist *.egg-info torch_singa/*.so torch_singa/*.fatbin distributed/*/*.so torch_singa/_build_info.json

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "torch_singa needs Python 3.11 or later; name one with PYTHON=")'
	$(PYTHON) -m venv $(VENV)

# Python compiles the modules that are imported sooner than pip would compile them all.
$(VENV)/.for-demo: requirements-demo.txt pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --no-compile -r requirements-demo.txt $(TORCH_REQUIREMENT)
	$(BIN)/python buildtools/link_checkout.py
	touch $@

$(VENV)/.installed: requirements-dev.txt requirements-demo.txt pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --no-compile -r requirements-dev.txt $(TORCH_REQUIREMENT)
	$(BIN)/python buildtools/link_checkout.py
	touch $@
