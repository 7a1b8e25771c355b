# Tests of the Python package.
TORCH_TESTS := $(TEST_ENVIRONMENT) $(WITH_PACKAGE) $(TORCH_VENV)/bin/python $(PYTEST)

.PHONY: test-torch test-upstream test-torch-long test-torch-long-run

test-torch test-upstream test-torch-long-run: all $(PROBE) $(TORCH_VENV)/installed

test-torch: ## Run the tests of the Python package
	$(TORCH_TESTS) tests/torch $(PYTEST_FLAGS)

test-upstream: ## Run PyTorch's own distributed tests on reknit
	TEST_DEADLINE_S=300 $(TORCH_TESTS) tests/torch/check_upstream.py $(PYTEST_FLAGS)

test-torch-long: ## Drill the PyTorch examples in full, and try inductor and the frameworks
	@scripts/packages.sh build test demo
	@$(MAKE) $(REMAKE) --silent test-torch-long-run

test-torch-long-run:
	TEST_DEADLINE_S=900 $(TORCH_TESTS) tests/torch/job_long.py tests/torch/frameworks_long.py \
	    tests/torch/warm_start_long.py $(PYTEST_FLAGS)
