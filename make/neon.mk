# The fold's NEON variant, compiled for AArch64 and run in an emulator. On Debian that takes
# gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user.
NEON_CC ?= aarch64-linux-gnu-gcc
NEON_RUNNER ?= qemu-aarch64
NEON_SOURCES := tests/neon/fold.c $(wildcard common/fold/fold*.c) common/base/basics.c common/base/block.c

$(BUILD)/neon/fold: $(NEON_SOURCES) $(wildcard common/base/*.h common/fold/*.h tests/support/*fold*.h)
	@mkdir -p $(@D)
	$(NEON_CC) $(LANGUAGE) $(WARNINGS) -O2 -static $(NEON_SOURCES) -lm -o $@

.PHONY: test-neon
test-neon: $(BUILD)/neon/fold ## Check the fold for Arm against the reference, under QEMU
	$(NEON_RUNNER) $<
