# The simulator links the services' own objects, less their shells.
SIM_SHELLS := services/membership/main.c services/worker/agent.c services/worker/sigterm.c \
              $(addprefix services/buffers/,main.c plugins.c plugin_host.c) \
              $(addprefix services/membership/,documents.c history.c journal.c summary.c checkpoints.c) \
              $(addprefix services/reducer/,main.c peers.c desk.c gpu.c archive.c)
SIM_SOURCES := $(wildcard tests/sim/*.c) \
    $(filter-out $(SIM_SHELLS),$(wildcard $(addsuffix /*.c,$(addprefix services/,membership buffers reducer worker))))
SIM := $(BUILD)/tests/sim
SEEDS ?= 10000

.PHONY: test-sim test-mutants

SIM_INPUTS = $(call objects,$(SIM_SOURCES)) $(COMMON)
SIM_LINK = $(LINK) -Wl,--wrap=settings_parse

$(SIM): $(SIM_INPUTS)
	@mkdir -p $(@D)
	$(SIM_LINK) $^ $(LIBRARIES) -o $@

test-sim: $(SIM) ## Simulate SEEDS faulty jobs, and one on 512 hosts
	$(SIM) --seeds $(SEEDS)
	$(SIM) --hosts 512

test-mutants: $(SIM) ## Show that the simulator fails without each rule of the protocol
	@MUTANT_FOLDER="$(BUILD)/mutants" COMPILE="$(COMPILE)" LINK="$(subst $$,\$$,$(SIM_LINK))" \
	    INPUTS="$(SIM_INPUTS) $(LIBRARIES)" python3 tests/sim/mutants.py '$(RULES)'
