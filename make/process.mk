# Tests of real processes. `make test-process PYTEST_FLAGS='-k reload'` passes options to pytest.
.PHONY: test-process test-metrics test-install test-install-run

# Each tests/trainers/NAME/ is a trainer, build/tests/NAME-trainer.
TEST_TRAINERS := $(patsubst tests/trainers/%/main.c,$(BUILD)/tests/%-trainer, \
                            $(wildcard tests/trainers/*/main.c))
PROBE := $(BUILD)/tests/probe-trainer
RANDOM_TRAINER := $(BUILD)/tests/random-trainer
FAULTY_PLUGIN := $(BUILD)/tests/faulty-plugin.so

$(TEST_TRAINERS): $(BUILD)/tests/%-trainer: $$(call objects,$$(wildcard tests/trainers/$$*/*.c)) \
                                            $(COMMON) $(LIBREKNIT)
	@mkdir -p $(@D)
	$(LINK) $^ $(LIBRARIES) -o $@

$(FAULTY_PLUGIN): $(call objects,tests/support/faulty_plugin.c)
	@mkdir -p $(@D)
	$(LINK) -shared $^ -o $@

STORAGE_FAULTS := $(BUILD)/tests/storage-faults.so

# Without sanitizers, because it is preloaded into programs that have none.
$(STORAGE_FAULTS): tests/support/storage_faults.c
	@mkdir -p $(@D)
	$(CC) -D_GNU_SOURCE -shared -fPIC $< -ldl -o $@

# The programs again, beside a stand-in for the CUDA module: each finds its module by its own path.
MOCK_GPU := $(BUILD)/tests/mock-gpu

$(MOCK_GPU)/lib/libreknit-cuda.so: $(call objects,tests/support/mock_gpu.c) $(COMMON) $(PROGRAMS) \
                                   $(RANDOM_TRAINER)
	@mkdir -p $(MOCK_GPU)/bin $(@D)
	ln -f $(PROGRAMS) $(RANDOM_TRAINER) $(MOCK_GPU)/bin && ln -f $(LIBREKNIT) $(@D)
	$(LINK) -shared $< $(COMMON) $(LIBRARIES) -o $@

test-process: $(TEST_TRAINERS) $(FAULTY_PLUGIN) $(STORAGE_FAULTS) $(MOCK_GPU)/lib/libreknit-cuda.so
test-process: all $(VENV)/installed ## Run real jobs, and disturb them
	$(PYTHON) $(PYTEST) tests/process \
	    $(if $(SANITIZE),-m 'not plain_only',tests/gpu $(PLAIN_SELECTION)) $(PYTEST_FLAGS)

ifeq ($(SANITIZE),)
test-process: $(DEVICE_TESTS) $(BUILD)/tests/gpu/trainer_ops
endif

# Debian's package would start a Prometheus server, so the one program is taken out of it.
PROMTOOL := $(or $(shell command -v promtool),$(BUILD)/promtool/usr/bin/promtool)

$(BUILD)/promtool/usr/bin/promtool:
	rm -rf $(BUILD)/promtool && mkdir -p $(BUILD)/promtool
	cd $(BUILD)/promtool && apt-get download -qq prometheus && \
	    dpkg-deb --fsys-tarfile *.deb | tar -x ./usr/bin/promtool && rm *.deb

test-metrics: all $(TEST_TRAINERS) $(VENV)/installed $(PROMTOOL) ## Check /metrics with promtool
	PATH="$(abspath $(dir $(PROMTOOL))):$$PATH" \
	    $(PYTHON) $(PYTEST) tests/process/test_http.py -k promtool

test-install: ## Install with make, and with pip in every way, in clean environments
	@scripts/packages.sh build test
	@$(MAKE) $(REMAKE) --silent test-install-run

test-install-run: all $(PROBE) $(VENV)/installed
	$(PYTHON) $(PYTEST) tests/process/test_install.py tests/install $(PYTEST_FLAGS)
