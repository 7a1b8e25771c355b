# Each tests/fuzz/targets/NAME.c is a fuzz target. An input that once broke it is kept in
# tests/fuzz/regressions/NAME/. `make fuzz FUZZ_TARGETS=wire FUZZ_SECONDS=600` dwells on one.
FUZZ_TARGETS ?= $(basename $(notdir $(wildcard tests/fuzz/targets/*.c)))
FUZZ_SECONDS ?= 60

# What feeds the targets: `replay` needs only gcc, and `libfuzzer` is guided by coverage.
FUZZ_ENGINE := replay
FUZZ := $(BUILD)/tests/fuzz
FUZZ_PROGRAMS := $(addprefix $(FUZZ)/,$(FUZZ_TARGETS))
FUZZ_REPLAYS := $(addprefix test-fuzz-,$(FUZZ_TARGETS))
FUZZ_SCRIPTS := $(call objects,$(addprefix tests/fuzz/,script.c script_mutator.c))
LIBFUZZER_BUILD := $(BUILD)/libfuzzer

.PHONY: fuzz fuzz-programs test-fuzz $(FUZZ_REPLAYS)

$(FUZZ_PROGRAMS): $(FUZZ)/%: $(BUILD)/obj/tests/fuzz/targets/%.o \
                  $(call objects,tests/fuzz/fuzz.c tests/fuzz/$(FUZZ_ENGINE).c) $(COMMON)
	@mkdir -p $(@D)
	$(LINK) $(filter %.o,$^) $(COMMON) $(LIBRARIES) $(shell pkg-config --libs zlib) -o $@

$(addprefix $(FUZZ)/,link buffers membership reducer worker): $(FUZZ_SCRIPTS)
$(FUZZ)/buffers: $(call parts,buffers)
$(FUZZ)/membership: $(call parts,membership)
$(FUZZ)/reducer: $(call parts,reducer)
$(FUZZ)/worker: $(call objects,$(addprefix services/worker/,core.c tasks.c attendance.c minute_book.c \
                                                             fixed_rank.c))
$(FUZZ)/history: $(call objects,services/membership/history.c services/membership/journal.c)
$(FUZZ)/drill: $(call objects,$(addprefix services/drill/,scenario.c fields.c fault_rules.c))
$(FUZZ)/idx: $(call objects,services/trainer/idx.c)

test-fuzz: $(FUZZ_REPLAYS) ## Run each fuzz target on its seeds and on fixed mutations of them

$(FUZZ_REPLAYS): test-fuzz-%: $(FUZZ)/%
	@timeout 300 $< $<.input $(sort $(wildcard tests/fuzz/regressions/$*/*)) || \
	    { echo "$<: failed on $<.input"; exit 1; }

fuzz-programs: $(FUZZ_PROGRAMS)

# The warning flags are gcc's, and so is the last word on warnings.
fuzz: ## Run each fuzz target under libFuzzer, ASan and UBSan for FUZZ_SECONDS
	@scripts/packages.sh fuzz
	@$(MAKE) $(REMAKE) --silent fuzz-programs BUILD=$(LIBFUZZER_BUILD) FUZZ_ENGINE=libfuzzer \
	    CC=clang CFLAGS='-O1 -g -w' LDFLAGS=-fsanitize=fuzzer \
	    SANITIZE=address,undefined,fuzzer-no-link
	@status=0; for name in $(FUZZ_TARGETS); do \
	    program=$(LIBFUZZER_BUILD)/tests/fuzz/$$name; kept=tests/fuzz/regressions/$$name; \
	    mkdir -p $$program.corpus; [ ! -d $$kept ] || cp $$kept/* $$program.corpus; \
	    if FUZZ_CORPUS=$$program.corpus $$program $$program.corpus -artifact_prefix=$$program- \
	        -max_total_time=$(FUZZ_SECONDS) -max_len=16384 -timeout=10 -malloc_limit_mb=256 \
	        2>$$program.log; \
	    then echo "$$name: $$(tail -n 1 $$program.log)"; \
	    else status=1; echo "$$name: FAILED"; grep -vE '^(#|INFO)' $$program.log | tail -n 80; fi; \
	done; exit $$status
