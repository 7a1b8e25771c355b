# The suites together. Each has a file of its own.
.PHONY: test check test-all test-sanitized

test: ## Run the unit, process, PyTorch and simulator tests, most under sanitizers
	@scripts/packages.sh build test
	@$(MAKE) $(REMAKE_TESTS) --silent test-all

check: ## Run `test`, `test-mutants` and `lint` side by side
	@scripts/packages.sh build test lint
	@$(MAKE) $(REMAKE_TESTS) --silent --keep-going --output-sync \
	    test-all test-metrics lint-tidy-when-idle test-mutants lint-structure lint-style lint-types

# Each process test runs once, under sanitizers where they can find something.
test-all: PLAIN_SELECTION := -m 'plain_only or gpu'
# The longest first.
test-all: $(TORCH_VENV)/installed test-sanitized test-torch test-process test-unit test-sim

# A report need not fail a test: Criterion ignores leaks, and a job replaces a process that dies.
REPORTS := $(abspath $(BUILD))/sanitized/reports

# These CFLAGS halve the time to compile, and still put line numbers in a report.
test-sanitized: $(VENV)/installed ## Run the unit and process tests under ASan and UBSan
	@rm -rf $(REPORTS) && mkdir -p $(REPORTS)
	@ASAN_OPTIONS=log_path=$(REPORTS)/asan UBSAN_OPTIONS=log_path=$(REPORTS)/ubsan:print_stacktrace=1 \
	    $(MAKE) --no-print-directory BUILD=$(BUILD)/sanitized VENV=$(VENV) NVCC= CFLAGS='-O1 -g1' \
	    SANITIZE=address,undefined test-process test-unit test-fuzz test-sim SEEDS=500; \
	    status=$$?; ! grep -r '' $(REPORTS) && exit $$status
