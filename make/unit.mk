# Each tests/unit/NAME.c is a Criterion program of its own, build/tests/NAME.
UNIT_NAMES := $(basename $(notdir $(wildcard tests/unit/*.c)))
UNIT_RUNS := $(addprefix test-unit-,$(UNIT_NAMES))

.PHONY: test-unit $(UNIT_RUNS)

test-unit: $(UNIT_RUNS) ## Run the Criterion programs; test-unit-NAME runs one

# Criterion's own timeouts can deadlock its runner.
$(UNIT_RUNS): test-unit-%: $(BUILD)/tests/%
	@timeout --kill-after 10 300 $< >$<.log 2>&1 || { cat $<.log; exit 1; }
	@! grep 'runtime error:' $<.log # UBSan ignores log_path when gcc links it beside ASan
	@echo "$<: $$(sed -n 's/.*Synthesis: //p' $<.log)"

$(addprefix $(BUILD)/tests/,$(UNIT_NAMES)): $(BUILD)/tests/%: $(BUILD)/obj/tests/unit/%.o $(COMMON) \
    $(call objects,tests/support/fork_safe_malloc.c)
	@mkdir -p $(@D)
	$(LINK) $(filter %.o,$^) $(COMMON) $(LIBRARIES) $(shell pkg-config --libs criterion zlib) -o $@

# ---- What they link beyond common/

$(BUILD)/tests/buffers $(BUILD)/tests/policy: $(call parts,buffers)
$(BUILD)/tests/buffers: $(call objects,services/worker/values.c tests/trainers/probe/allocations.c)

$(BUILD)/tests/bench_pattern: $(call objects,services/cli/bench_pattern.c)
$(BUILD)/tests/hangup: $(call objects,services/cli/hangup.c)
$(BUILD)/tests/relay: $(call objects,services/drill/relay.c)

$(BUILD)/tests/checkpoints: $(call objects,services/membership/checkpoints.c)
$(BUILD)/tests/history: $(call objects,$(addprefix services/membership/,history.c journal.c summary.c))
$(BUILD)/tests/site: $(call objects,$(addprefix services/membership/monitor/,site.c metrics.c))
$(BUILD)/tests/tally: $(call objects,services/membership/monitor/tally.c)

$(BUILD)/tests/archive: $(call objects,services/reducer/archive.c)

$(BUILD)/tests/trainer_data: $(call objects,$(addprefix services/trainer/,idx.c dataset.c))
$(BUILD)/tests/trainer_network: $(TRAINER_PARTS) $(TRAINER_RIG)
$(BUILD)/tests/trainer_network: private LIBRARIES += $(TRAINER_LIBRARIES)

$(BUILD)/tests/buckets: $(call objects,services/worker/readiness.c)
$(addprefix $(BUILD)/tests/,extras state strides): \
    $(call objects,$(addprefix services/worker/,state.c extra_list.c))
$(BUILD)/tests/lane: $(LANE_RIG) $(call objects,tests/support/fake_collective.c)
$(BUILD)/tests/minute_book: $(call objects,services/worker/minute_book.c)
