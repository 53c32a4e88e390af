# Every target does the set-up that it needs. docs/development.md has the details.

export PATH := $(CURDIR)/.venv/bin:$(PATH)
# Lets ccache reuse objects that were built on a precompiled header, and across checkouts.
export CCACHE_SLOPPINESS := pch_defines,time_macros,include_file_mtime,include_file_ctime
export CCACHE_BASEDIR := $(CURDIR)
# Each compiler that reads torch's headers takes up to 2 GB.
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(shell awk -v cores=$$(nproc) \
  '/MemTotal/ { jobs = int($$2 / 2e6); print (jobs < 1 ? 1 : jobs < cores ? jobs : cores) }' /proc/meminfo)

BUILD := build/cmake
READY := .venv/.ready
CXX_FILES = $(shell find planner passes runtime python tools tests -name '*.h' -o -name '*.cpp')
# Passed through the environment, so that the shell never reads a model's name as code.
export MODEL

.PHONY: demo test build bench goldens lint format clean

demo: build
	python examples/demo.py $${MODEL:+--model="$$MODEL"}

test: build
	ctest --test-dir $(BUILD) --output-on-failure --no-tests=error
	pytest

build: $(READY)
	pip install --quiet --no-build-isolation --no-deps --editable . \
	  -Cbuild-dir=$(BUILD) -Cinstall.strip=false \
	  -Ccmake.define.GRADPLAN_TESTS=ON -Ccmake.define.GRADPLAN_WERROR=ON \
	  -Ccmake.define.CMAKE_CXX_COMPILER_LAUNCHER="$$(command -v ccache)"

bench: build
	python -m tools.bench

goldens: build
	pytest tests/test_golden.py --update-goldens

# clang-tidy cannot read GCC's precompiled header, so it gets a configuration without one.
lint: $(READY)
	clang-format --dry-run --Werror $(CXX_FILES)
	cmake -S . -B build/tidy -G Ninja --log-level=ERROR -DGRADPLAN_TESTS=ON \
	  -DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON -DPython_EXECUTABLE=$(CURDIR)/.venv/bin/python
	printf '%s\n' $(filter %.cpp,$(CXX_FILES)) | \
	  xargs -n 1 -P $(CMAKE_BUILD_PARALLEL_LEVEL) clang-tidy -p build/tidy --quiet
	ruff format --check
	ruff check
	mypy

format: $(READY)
	clang-format -i $(CXX_FILES)
	ruff format
	ruff check --fix

clean:
	rm -rf build

$(READY): requirements-dev.txt tools/setup.sh
	tools/setup.sh
	touch $@
