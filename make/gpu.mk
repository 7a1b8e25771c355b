# These install nothing, so that they run on a machine with no network. GPU_PYTHON needs pytest,
# psutil, safetensors, PyTorch, torchvision and transformers.
GPU_PYTHON ?= python3
GPU_RUN = TEST_BUILD=$(abspath $(BUILD)) PYTHONDONTWRITEBYTECODE=1 PYTHONPATH=tests/process
ON_ONE_GPU := REKNIT_TEST_NCCL_ON_ONE_GPU=1 NCCL_SOCKET_IFNAME=lo NCCL_NET=Socket

.PHONY: gpu-programs test-gpu bench-gpu

gpu-programs: all $(DEVICE_TESTS) $(GPU_BENCHES) $(BUILD)/tests/gpu/trainer_ops \
              $$(PROBE) $$(RANDOM_TRAINER)

# With pytest-xdist, the tests run in parallel. They then share the GPU, and so get a longer timeout.
GPU_PARALLEL = $(shell $(GPU_PYTHON) -c 'import xdist' 2>/dev/null && \
                       echo --numprocesses auto --maxprocesses 8 --dist loadgroup)

test-gpu: ## Run the tests that need a GPU
	@$(MAKE) $(REMAKE) --silent gpu-programs
	TEST_DEADLINE_S=$${TEST_DEADLINE_S:-180} $(TEST_ENVIRONMENT) $(WITH_PACKAGE):$(abspath bench/gpu) \
	    $(GPU_PYTHON) $(PYTEST) -m 'gpu or cuda' tests/gpu tests/torch $(GPU_PARALLEL) $(PYTEST_FLAGS)

bench-gpu: ## Time the fold, NCCL, a committed step, recovery and PyTorch on a GPU
	@$(MAKE) $(REMAKE) --silent gpu-programs
	$(BUILD)/bench/gpu-fold
	$(BUILD)/bench/gpu-nccl
	for path in shared staged nccl; do $(ON_ONE_GPU) $(BUILD)/bin/reknit bench allreduce --json \
	    --workers 4 --bytes 100MiB --set device=cuda --set gpu.path=$$path || exit; done
	$(ON_ONE_GPU) $(GPU_RUN) $(GPU_PYTHON) bench/recovery.py bench/gpu/recovery.json
	$(ON_ONE_GPU) $(TEST_ENVIRONMENT) $(WITH_PACKAGE):$(abspath bench) $(GPU_PYTHON) bench/gpu/steps.py
