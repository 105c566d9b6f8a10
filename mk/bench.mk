# The benchmark. docs/performance.md gives its method and these variables.

BENCH_TOOLS += $(addprefix $(BUILD)/bench/,floor floor_tenfold record_floor stalls rdma_path bulk_path steps)
TEST_PROGRAMS += $(addprefix $(BUILD)/bench/,floor record_floor stalls rdma_path bulk_path steps)

$(BUILD)/bench/bulk_path: $(BUILD)/obj/bench/stand_in_nic.o
$(addprefix $(BUILD)/bench/,rdma_path bulk_path steps): $(BUILD)/bench/%: $(BUILD)/obj/bench/%.o $(DAEMON) $(CLIENT) $(PROTO)
	@mkdir -p $(@D)
	$(call quiet,LINK)$(LINK) $(filter %.o,$^) $(filter %.a,$^) $(call libs,$(DAEMON_PACKAGES)) -o $@

# The yardsticks get the same flags in every build, so that their figures mean the same.
$(BUILD)/bench/floor $(BUILD)/bench/floor_tenfold: tools/floor.c
$(BUILD)/bench/floor_tenfold: KVD_CPPFLAGS += -DSCALE=10
$(BUILD)/bench/stalls: tools/stalls.c
$(BUILD)/bench/record_floor: tools/record-floor.c
$(addprefix $(BUILD)/bench/,floor floor_tenfold record_floor stalls):
	@mkdir -p $(@D)
	$(call quiet,CC)$(CC) $(KVD_CPPFLAGS) -O2 -pthread $(WARNINGS) $(SOURCE_WARNINGS) $< -o $@

bench_option = $(if $($(1)),--$(2) '$($(1))')

.PHONY: bench bench-docs
bench: all $(BENCH_TOOLS) ## Measure kvd beside the floor and its peers (ONLY, REPEATS, SECONDS, KEYS, CPUS, TRACE, BLOCK_TRACE)
	@$(PYTHON) -B -m bench --build $(BUILD) $(call bench_option,ONLY,only) \
	    $(call bench_option,REPEATS,repeats) $(call bench_option,SECONDS,seconds) \
	    $(call bench_option,KEYS,keys) $(call bench_option,CPUS,cpus) $(call bench_option,TRACE,trace) \
	    $(call bench_option,BLOCK_TRACE,block-trace)

bench-docs: ## Put the figures and plots of the last `make bench` into docs/performance.md
	@$(DEPS) --check plots
	@$(PYTHON) -B -m bench --build $(BUILD) --publish docs/performance.md

$(BUILD)/tests/kvbench_test: $(call objects,$(addprefix client/kvbench/, \
    chooser.c dialect.c dialect_memcached.c dialect_valkey.c draws.c history.c latency.c pattern.c))
