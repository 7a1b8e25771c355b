C_FOLDERS := $(wildcard bench common examples services tests)
C_FILES := $(sort $(shell find $(C_FOLDERS) -name '*.[ch]' -o -name '*.cu'))
SHELL_FILES = $(shell grep -rlE '^.!.*[/ ](ba)?sh$$' $(wildcard docker examples scripts tests))
# Left out where the headers of CUDA, NCCL or Open MPI are missing.
CUDA_C_FILES := $(filter common/device/cuda/%.c bench/gpu/%.c,$(C_FILES))
UNTIDIED := $(if $(NVCC),$(if $(HAS_NCCL),,%/nccl.c),$(CUDA_C_FILES)) \
            $(if $(shell command -v mpicc),,bench/mpi_%.c)
TIDY_RUNS := $(addprefix tidy/,$(filter-out $(UNTIDIED),$(filter %.c,$(C_FILES))))

.PHONY: lint lint-all lint-structure lint-style lint-types lint-tidy lint-tidy-when-idle $(TIDY_RUNS)

lint: ## Check all C, CUDA, shell and Python, the layers of includes, and the docs' links
	@scripts/packages.sh build test lint
	@$(MAKE) $(REMAKE) --silent --keep-going lint-all

lint-all: lint-structure lint-style lint-types lint-tidy

lint-tidy: $(TIDY_RUNS)

# It takes the time in which the tests wait. In their make, its hundreds of jobs would all start
# before any test that has yet to be linked. The analyser gives up on a function sooner here: at its
# own limit it takes a third of all the time of `make check`.
lint-tidy-when-idle: $(BUILD)/gen/wire.pb-c.h
	@MAKEFLAGS= nice -n 19 $(MAKE) --no-print-directory -j$$(nproc) --silent --keep-going lint-tidy \
	    ANALYSER='-Xclang -analyzer-config -Xclang max-nodes=40000'

lint-structure:
	python3 scripts/lint_layers.py
	python3 scripts/lint_links.py
	python3 scripts/lint_torch_internals.py

lint-style: $(VENV)/installed
	clang-format --dry-run --Werror $(C_FILES)
	shellcheck .ci/run $(SHELL_FILES)
	$(VENV)/bin/ruff check --no-cache
	$(VENV)/bin/ruff format --no-cache --check

lint-types: $(TORCH_VENV)/installed
	$(TORCH_VENV)/bin/mypy --strict --cache-dir $(BUILD)/mypy $(PYTHON_PACKAGE)

tidy/examples/plugin/%: TIDY_FLAGS = -Iservices/buffers
tidy/bench/mpi_%: TIDY_FLAGS = $(addprefix -isystem ,$(shell mpicc --showme:incdirs))

$(TIDY_RUNS): tidy/%: $(BUILD)/gen/wire.pb-c.h
	@findings=$$(clang-tidy --quiet $* -- $(LANGUAGE) $(CUDA_INCLUDE) $(TIDY_FLAGS) \
	    $(ANALYSER) 2>&1) || \
	    { echo "$$findings"; exit 1; }
