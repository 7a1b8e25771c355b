# `make bench BENCH_FLAGS='allreduce --quick'` passes options to bench/main.py.
MPI_ALLREDUCE := $(BUILD)/bench/mpi-allreduce
BENCH_PROGRAMS := $(addprefix $(BUILD)/bench/, \
                    buckets-trainer history memory-copy scaling-trainer tcp-streams)
# Beside the tests' environment, whose PyTorch they use.
PEERS := $(BUILD)/bench/peers

.PHONY: bench bench-programs bench-run bench-buckets bench-pytorch bench-failover bench-recovery \
        bench-history

$(MPI_ALLREDUCE): bench/mpi_allreduce.c
	@mkdir -p $(@D)
	mpicc -std=c11 -D_GNU_SOURCE $(WARNINGS) -O3 -march=native $< -o $@

$(BENCH_PROGRAMS): $(BUILD)/bench/%: $(BUILD)/obj/bench/$$(subst -,_,$$*).o $(COMMON) $(LIBREKNIT)
	@mkdir -p $(@D)
	$(LINK) $(filter %.o,$^) $(COMMON) $(LIBREKNIT) $(LIBRARIES) -o $@

$(BUILD)/bench/history: $(call objects,$(addprefix services/membership/,history.c journal.c))

$(PEERS)/installed: bench/requirements.txt | $$(TORCH_VENV)/installed
	@rm -rf $(@D)
	$(TORCH_VENV)/bin/pip install --quiet --disable-pip-version-check --no-deps --no-compile \
	    --target $(@D) --requirement $<
	@touch $@

bench-programs: all $(MPI_ALLREDUCE) $(BENCH_PROGRAMS) $(PEERS)/installed

bench: ## Measure reknit beside its peers, and write docs/benchmarks.md
	@scripts/packages.sh build test bench
	@$(MAKE) $(REMAKE) --silent bench-run

bench-run: bench-programs
	$(TEST_ENVIRONMENT) $(WITH_PACKAGE):$(abspath $(PEERS)):$(abspath bench):$(abspath tests/process) \
	    $(TORCH_VENV)/bin/python bench/main.py $(BENCH_FLAGS)

bench-buckets bench-pytorch bench-failover bench-recovery: bench-%:
	@$(MAKE) --no-print-directory bench BENCH_FLAGS='$* $(BENCH_FLAGS)'

bench-history:
	@$(MAKE) --no-print-directory bench BENCH_FLAGS='scaling $(BENCH_FLAGS)'
