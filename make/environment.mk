# What the tests, the linters and the benchmarks run in.

# A target that installs packages leaves its work to a second make, because the first may have asked
# pkg-config before they were there. That one uses every processor unless it is told how many.
remake = --no-print-directory $(if $(filter -j%,$(MAKEFLAGS)),,-j$$(($$(nproc) + $(1))))
REMAKE = $(call remake,0)
# Tests of real processes, and pip, wait for much of their time.
REMAKE_TESTS = $(call remake,2)

# `make test VENV=DIR` uses an environment that has tests/requirements-torch.txt, and never changes
# it. Otherwise PyTorch gets one of its own, so that the other tests run while its 5 GB arrive.
ifdef VENV
TORCH_VENV := $(VENV)

.PHONY: $(VENV)/installed
$(VENV)/installed:
	@[ -x $(VENV)/bin/python ] || { echo "VENV=$(VENV) is not a Python environment" >&2; exit 1; }
else
VENV := $(BUILD)/venv
TORCH_VENV := $(BUILD)/venv-torch

$(TORCH_VENV)/installed: tests/requirements-torch.txt
$(VENV)/installed $(TORCH_VENV)/installed: tests/requirements.txt
	python3 -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet --disable-pip-version-check --no-compile \
	    $(addprefix --requirement ,$^)
	@touch $@
endif

# Without cached bytecode, every worker of every test would compile PyTorch again.
TEST_ENVIRONMENT := TEST_BUILD=$(abspath $(BUILD)) PYTHONDONTWRITEBYTECODE= \
                    PYTHONPYCACHEPREFIX=$(abspath $(BUILD))/pycache
WITH_PACKAGE := PYTHONPATH=$(abspath $(BUILD))/python
PYTHON := $(TEST_ENVIRONMENT) $(VENV)/bin/python
PYTEST := -m pytest --quiet -c tests/pytest.ini
