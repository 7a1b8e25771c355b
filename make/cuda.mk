# The GPU parts are built where nvcc is found. `make NVCC=` leaves them out.
NVCC ?= $(firstword $(shell command -v nvcc) $(wildcard /usr/local/cuda/bin/nvcc))
# The arithmetic flags keep the bits equal to the CPU's. The PTX serves GPUs newer than sm_90.
NVCC_FLAGS := -std=c++17 -O2 -lineinfo -I. \
              -gencode arch=compute_80,code=sm_80 \
              -gencode 'arch=compute_90,code=[sm_90,compute_90]' \
              --fmad=false --ftz=false --prec-div=true --prec-sqrt=true \
              -Xcompiler -fPIC,-fvisibility=hidden
ifneq ($(WARNINGS),)
NVCC_FLAGS += --Werror all-warnings -Xcompiler -Wall,-Wextra,-Werror
endif

LANE_PARTS := $(call objects,$(wildcard services/worker/lane*.c))
LANE_RIG := $(call objects,tests/support/lane_rig.c) $(LANE_PARTS)
CREW := $(call objects,tests/support/crew.c) $(LANE_RIG)

# These build without nvcc too, and then report that they were skipped.
DEVICE_TESTS := $(BUILD)/tests/gpu/fold $(BUILD)/tests/gpu/lane

$(DEVICE_TESTS): $(BUILD)/tests/gpu/%: $(BUILD)/obj/tests/gpu/%.o $(COMMON)
	@mkdir -p $(@D)
	$(LINK) $(filter %.o,$^) $(COMMON) $(LIBRARIES) -o $@

$(BUILD)/tests/gpu/lane: $(CREW)

ifneq ($(NVCC),)
# nvcc may be a link or a wrapper, so ask it where its toolkit is.
CUDA_ROOT := $(abspath $(shell $(NVCC) --dryrun -c none.cu 2>&1 | sed -n 's/^#\$$ TOP=//p'))
CUDA_INCLUDE := -isystem $(CUDA_ROOT)/include
CUDA_RUNTIME := -L$(CUDA_ROOT)/lib64 -Wl,-rpath,$(CUDA_ROOT)/lib64 -lcudart_static -lrt
HAS_NCCL := $(wildcard $(CUDA_ROOT)/include/nccl.h /usr/local/include/nccl.h /usr/include/nccl.h)

CUDA_MODULE := $(BUILD)/lib/libreknit-cuda.so
CUDA_KERNEL := $(BUILD)/obj/common/device/cuda/kernel.o
CUDA_OBJECTS := $(call objects,$(filter-out %/$(if $(HAS_NCCL),without_nccl,nccl).c, \
                                            $(wildcard common/device/cuda/*.c)))
GPU_BENCHES := $(BUILD)/bench/gpu-fold $(if $(HAS_NCCL),$(BUILD)/bench/gpu-nccl)

all $(DEVICE_TESTS) $(GPU_BENCHES): $(CUDA_MODULE)

$(CUDA_OBJECTS) $(call objects,$(wildcard bench/gpu/*.c)): FILE_FLAGS := $(CUDA_INCLUDE)

$(CUDA_KERNEL): common/device/cuda/kernel.cu
	@mkdir -p $(@D)
	$(NVCC) $(NVCC_FLAGS) -MMD -MP -c $< -o $@

# The runtime's symbols stay inside, apart from whichever runtime the trainer has loaded.
$(CUDA_MODULE): $(CUDA_OBJECTS) $(CUDA_KERNEL) $(COMMON)
	@mkdir -p $(@D)
	$(LINK) -shared -Wl,--no-undefined,--exclude-libs,ALL $^ $(CUDA_RUNTIME) -lstdc++ $(LIBRARIES) -o $@

$(GPU_BENCHES): $(BUILD)/bench/gpu-%: $(BUILD)/obj/bench/gpu/%.o $(COMMON)
	@mkdir -p $(@D)
	$(LINK) $(filter %.o,$^) $(COMMON) $(CUDA_RUNTIME) $(LIBRARIES) -o $@

$(BUILD)/bench/gpu-nccl: $(CREW)
$(BUILD)/bench/gpu-nccl: private LIBRARIES += -lnccl
endif
