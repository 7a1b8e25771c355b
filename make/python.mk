# `PYTHONPATH=build/python` imports the package from the checkout, edits included. It finds this
# build's programs and library as it finds installed ones: see _paths.py.
PYTHON_PACKAGE := services/worker/python/reknit
WHEEL_PYTHON ?= python3

.PHONY: python wheel-bundled

all: python

python: $(BUILD)/python/reknit $(PROGRAMS) $(LIBREKNIT) ## Let PYTHONPATH=build/python import the package

$(BUILD)/python/reknit:
	@mkdir -p $(@D)
	ln -sfnr $(PYTHON_PACKAGE) $@

wheel-bundled: ## Build in build/dist a wheel that needs no system library but the C and C++ ones
	REKNIT_WHEEL_BUNDLED=1 $(WHEEL_PYTHON) -m pip wheel --no-deps --wheel-dir $(BUILD)/dist .
