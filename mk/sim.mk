# The deterministic simulator. It sees every allocation, to count it or to fail it.

SIMULATOR := $(BUILD)/tests/simulator
TEST_PROGRAMS += $(SIMULATOR)
WRAPPED := malloc calloc realloc aligned_alloc free
REPLACED := mmap munmap madvise log_write readers_add_eviction partition_lose_value

# The virtual disk's memory stands for a disk's, and must not fail like the product's.
$(BUILD)/obj/tests/sim/disk.o: $(call objects,tests/support/virtual_disk.c)
	@mkdir -p $(@D)
	@objcopy $(foreach name,$(WRAPPED),--redefine-sym $(name)=__real_$(name)) $< $@

# The simulator always has the daemon's slow assertions. Outside the sanitizers' builds, the files
# that have any are compiled again with them.
CHECKED_SOURCES := $(if $(VARIANT),,$(call sources,$(addprefix daemon/,bulk changes cluster partition persist replicate serve store tier)))
$(BUILD)/obj/checked/%.o: %.c
	@mkdir -p $(@D)
	$(call quiet,CC)$(CC) $(KVD_CPPFLAGS) -DKVD_CHECKED $(KVD_CFLAGS) $(WARNINGS) -MMD -MP -c $< -o $@
$(BUILD)/obj/checked.a: $(call objects,$(CHECKED_SOURCES:%=checked/%))

SIMULATOR_PARTS := $(call objects,$(call sources,tests/sim) tests/support/history.c) $(BUILD)/obj/tests/sim/disk.o \
                   $(if $(CHECKED_SOURCES),$(BUILD)/obj/checked.a) $(DAEMON) $(CLIENT) $(PROTO)
link_simulator = $(LINK) -Wl,--start-group $^ -Wl,--end-group \
                 $(foreach name,$(WRAPPED) $(REPLACED),-Wl,--wrap=$(name)) $(call libs,$(DAEMON_PACKAGES)) -o $@

$(SIMULATOR): $(SIMULATOR_PARTS)
	@mkdir -p $(@D)
	$(call quiet,LINK)$(link_simulator)

# tests/broken_rules.py writes a changed copy of one source file, which takes the original's place.
$(BUILD)/broken/%.o: $(BUILD)/broken/%.c
	$(call quiet,CC)$(CC) $(KVD_CPPFLAGS) -DKVD_CHECKED $(KVD_CFLAGS) -c $< -o $@
$(BUILD)/broken/%.simulator: $(BUILD)/broken/%.o $(SIMULATOR_PARTS)
	$(call quiet,LINK)$(link_simulator)

SEED ?= $(shell date +%s)000000
SEEDS ?= 1000000000
SOAK_SECONDS ?= 600
CLUSTER ?= fixed managed

.PHONY: soak
soak: $(SIMULATOR) ## Simulate each kind of CLUSTER for SOAK_SECONDS, or for SEEDS seeds from SEED
	for kind in $(CLUSTER); do $(SIMULATOR) $$kind $(SEED) $(SEEDS) $(SOAK_SECONDS) || exit; done

.PHONY: break-rules
break-rules: $(SIMULATOR) ## Break each rule of replication, or those in RULES, and see the simulator fail
	+$(PYTHON) -B tests/broken_rules.py $(BUILD) $(RULES)
