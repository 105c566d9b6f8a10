# The deterministic simulator. It sees every allocation, to count it or to fail it.

SIMULATOR := $(BUILD)/tests/simulator
TEST_PROGRAMS += $(SIMULATOR)
WRAPPED := malloc calloc realloc aligned_alloc free

# The virtual disk's memory stands for a disk's, and must not fail like the product's.
$(BUILD)/obj/tests/sim/disk.o: $(call objects,tests/support/virtual_disk.c)
	@mkdir -p $(@D)
	@objcopy $(foreach name,$(WRAPPED),--redefine-sym $(name)=__real_$(name)) $< $@

# The simulator always has the daemon's slow assertions. Outside the sanitizers' builds, the files
# that have any are compiled again with them.
CHECKED_SOURCES := $(if $(VARIANT),,$(call sources,$(addprefix daemon/,bulk changes partition persist serve store)))
$(BUILD)/obj/checked/%.o: %.c
	@mkdir -p $(@D)
	$(call quiet,CC)$(CC) $(KVD_CPPFLAGS) -DKVD_CHECKED $(KVD_CFLAGS) $(WARNINGS) -MMD -MP -c $< -o $@
$(BUILD)/obj/checked.a: $(call objects,$(CHECKED_SOURCES:%=checked/%))

$(SIMULATOR): $(call objects,$(call sources,tests/sim) tests/support/history.c) $(BUILD)/obj/tests/sim/disk.o \
              $(if $(CHECKED_SOURCES),$(BUILD)/obj/checked.a) $(DAEMON) $(CLIENT) $(PROTO)
	@mkdir -p $(@D)
	$(call quiet,LINK)$(LINK) -Wl,--start-group $^ -Wl,--end-group $(WRAPPED:%=-Wl,--wrap=%) \
	    -Wl,--wrap=readers_add_eviction $(call libs,$(DAEMON_PACKAGES)) -o $@

SEED ?= $(shell date +%s)000000
SEEDS ?= 1000000000
SOAK_SECONDS ?= 600

.PHONY: soak
soak: $(SIMULATOR) ## Run the simulator for SOAK_SECONDS, or SEEDS seeds from SEED
	$(SIMULATOR) $(SEED) $(SEEDS) $(SOAK_SECONDS)
