# `make soak SOAK_FLAGS='--faults 50'` passes options to tests/soak/soak.py, and
# `make soak-drills DRILL_ROUNDS=5 DRILLS=config/drills/freeze.yaml` repeats fewer.
DRILLS ?= $(sort $(wildcard config/drills/*.yaml))
DRILL_ROUNDS ?= 50

.PHONY: soak soak-run soak-drills

soak: ## Put one job on 3 hosts through 1,000 random kills and freezes
	@scripts/packages.sh build test
	@$(MAKE) $(REMAKE) --silent soak-run

soak-run: all $(PROBE) $(VENV)/installed
	PYTHONPATH=tests/process $(PYTHON) tests/soak/soak.py $(SOAK_FLAGS)

soak-drills: ## Run every drill in config/drills/ 50 times
	@scripts/packages.sh build
	@$(MAKE) $(REMAKE) --silent all
	@scripts/repeat-drills.sh $(BUILD)/bin/reknit $(DRILL_ROUNDS) $(BUILD)/drills $(DRILLS)
