# `make help` lists the targets. Sources are found by folder, so a new file needs no line here.
BUILD ?= build
CFLAGS ?= -O2 -g
SANITIZE ?=

PACKAGES := libzmq yaml-0.1 libprotobuf-c jansson libxxhash libsodium libcrypto
WARNINGS := -Wall -Wextra -Werror -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wvla \
            -Wno-format-truncation -Wno-unknown-warning-option
# No contraction: a fused multiply-add would change the bits from one machine to the next.
LANGUAGE = -std=c11 -D_GNU_SOURCE -ffp-contract=off -I. -isystem $(BUILD)/gen -Iservices/worker \
           $(shell pkg-config --cflags $(PACKAGES) openblas zlib)
SANITIZER_FLAGS := $(if $(SANITIZE),-fsanitize=$(SANITIZE) -fno-sanitize-recover=all -fno-omit-frame-pointer)
COMPILE = $(CC) $(LANGUAGE) $(WARNINGS) $(CFLAGS) $(SANITIZER_FLAGS) -pthread -fPIC \
          -fvisibility=hidden -MMD -MP
LINK = $(CC) $(CFLAGS) $(SANITIZER_FLAGS) $(LDFLAGS) -pthread -Wl,--as-needed \
       -Wl,-rpath,'$$ORIGIN/../lib'
LIBRARIES = $(shell pkg-config --libs $(PACKAGES)) -lm -ldl

objects = $(patsubst %.c,$(BUILD)/obj/%.o,$(1))
# A service's objects but for its main, as tests link them.
parts = $(call objects,$(filter-out %/main.c,$(wildcard services/$(1)/*.c)))

COMMON := $(BUILD)/obj/libcommon.a
# Its number changes only when programs built against an earlier reknit.h would break.
SONAME := libreknit.so.0
LIBREKNIT := $(BUILD)/lib/$(SONAME)
SERVICES := $(addprefix $(BUILD)/bin/reknit-,membership reducer buffers)
PROGRAMS := $(BUILD)/bin/reknit $(SERVICES) $(BUILD)/bin/reknit-trainer
EXAMPLE_PLUGIN := $(BUILD)/lib/reknit-median.so

.PHONY: all clean help packages
.SECONDEXPANSION:
.SECONDARY:
.DELETE_ON_ERROR:

all: $(PROGRAMS) $(BUILD)/lib/libreknit.so $(EXAMPLE_PLUGIN) ## Build the commands and the library

# Nearly everything waits for the generated header, and so for this.
packages:
	@command -v protoc-c >/dev/null && \
	    pkg-config --exists $(PACKAGES) openblas zlib libmicrohttpd 2>/dev/null || \
	    { echo "Some tools or libraries are missing. To install them: scripts/packages.sh build" >&2; exit 1; }

$(BUILD)/gen/wire.pb-c.c $(BUILD)/gen/wire.pb-c.h &: common/wire/wire.proto | packages
	@mkdir -p $(BUILD)/gen
	protoc-c -Icommon/wire --c_out=$(BUILD)/gen $<

$(BUILD)/obj/wire.pb-c.o: $(BUILD)/gen/wire.pb-c.c
	@mkdir -p $(@D)
	$(COMPILE) -c $< -o $@

$(BUILD)/obj/%.o: %.c $(BUILD)/gen/wire.pb-c.h
	@mkdir -p $(@D)
	$(COMPILE) $(FILE_FLAGS) -c $< -o $@

# The assembler embeds the page's files, so the compiler's list of dependencies lacks them.
$(call objects,common/report/report.c): $(wildcard common/report/page/*)

$(COMMON): $$(call objects,$$(wildcard common/*/*.c)) $(BUILD)/obj/wire.pb-c.o
	@rm -f $@
	$(AR) rcs $@ $^

$(LIBREKNIT): $(call parts,worker) $(COMMON)
	@mkdir -p $(@D)
	$(LINK) -shared -Wl,-soname,$(SONAME) $^ $(LIBRARIES) -o $@

# The name that -lreknit finds, and that programs built against 0.1.0 ask for when they start.
$(BUILD)/lib/libreknit.so: $(LIBREKNIT)
	ln -sf $(SONAME) $@

$(SERVICES): $(BUILD)/bin/reknit-%: $$(call objects,$$(wildcard services/$$*/*.c)) $(COMMON)
	@mkdir -p $(@D)
	$(LINK) $(filter %.o,$^) $(COMMON) $(LIBRARIES) -o $@

# Membership alone links an HTTP library.
$(BUILD)/bin/reknit-membership: $(call objects,$(wildcard services/membership/monitor/*.c))
$(BUILD)/bin/reknit-membership: private LIBRARIES += $(shell pkg-config --libs libmicrohttpd)
$(BUILD)/obj/services/membership/monitor/%.o: FILE_FLAGS = $(shell pkg-config --cflags libmicrohttpd)

$(BUILD)/bin/reknit: $(call objects,$(wildcard services/cli/*.c services/drill/*.c)) $(COMMON) \
                     $(LIBREKNIT)
	@mkdir -p $(@D)
	$(LINK) $^ $(LIBRARIES) -o $@

$(BUILD)/bin/reknit-trainer: $(call objects,$(wildcard services/trainer/*.c)) $(LIBREKNIT)
	@mkdir -p $(@D)
	$(LINK) $^ $(shell pkg-config --libs openblas zlib) -lm -ldl -o $@

$(BUILD)/obj/examples/plugin/%.o: FILE_FLAGS = -Iservices/buffers
$(EXAMPLE_PLUGIN): $(call objects,examples/plugin/median.c)
	@mkdir -p $(@D)
	$(LINK) -shared $^ -o $@

# In order of name, so a prerequisite that a later file defines is written $$(NAME).
include $(sort $(wildcard make/*.mk))

clean: ## Remove everything built
	rm -rf $(BUILD)

help: ## List the targets
	@grep -hE '^[a-z-]+:.*## ' $(MAKEFILE_LIST) | sed -E 's/:.*## /\t/' | expand -t 16

-include $(shell find $(BUILD)/obj -name '*.d' 2>/dev/null)
