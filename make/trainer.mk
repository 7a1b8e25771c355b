# The built-in trainer: its vector flags, its CUDA module, and what its tests link.

# Each of these lets loops become vector code, and none changes a result.
$(call objects,services/trainer/backend_cpu.c): \
    FILE_FLAGS := -O3 -fopenmp-simd -fno-math-errno -fno-trapping-math

# setup.c calls libreknit, and these tests run with no job.
TRAINER_PARTS := $(filter-out %/setup.o,$(call parts,trainer))
TRAINER_LIBRARIES = $(shell pkg-config --libs openblas zlib) -lm -ldl
TRAINER_RIG := $(call objects,tests/support/trainer_rig.c)

$(BUILD)/tests/gpu/trainer_ops: $(call objects,tests/gpu/trainer_ops.c) $(TRAINER_PARTS) $(TRAINER_RIG)
	@mkdir -p $(@D)
	$(LINK) $(filter %.o,$^) $(TRAINER_LIBRARIES) -o $@

ifneq ($(NVCC),)
TRAINER_CUDA := $(BUILD)/lib/libreknit-trainer-cuda.so

all $(BUILD)/tests/gpu/trainer_ops: $(TRAINER_CUDA)

$(TRAINER_CUDA): $(addprefix services/trainer/,backend_cuda.cu backend.h formulas.h problem.h)
	@mkdir -p $(@D)
	$(NVCC) $(NVCC_FLAGS) -shared -cudart static $< -lcublas -o $@
endif
