# Each tests/fuzz/NAME_fuzz.c is a target of libFuzzer. For `make test` the usual compiler links it
# with a driver that replays its seeds and the inputs in tests/fuzz/found/NAME.

flags_fuzz := -O1 -DKVD_CHECKED \
              -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all \
              -fno-omit-frame-pointer -Wno-unknown-warning-option
FUZZ_CC ?= clang
FUZZ_TARGETS := $(patsubst tests/fuzz/%_fuzz.c,%,$(wildcard tests/fuzz/*_fuzz.c))
FUZZERS := $(FUZZ_TARGETS:%=$(BUILD)/tests/fuzz-%)
TEST_PROGRAMS += $(FUZZERS)

FUZZ_SUPPORT := $(BUILD)/obj/fuzz.a
$(FUZZ_SUPPORT): $(call objects,tests/fuzz/fuzz.c tests/fuzz/still_server.c tests/fuzz/still_agent.c \
                                tests/support/storage_rig.c tests/support/virtual_disk.c \
                                client/kvctl/dump_format.c client/kvctl/input.c)
fuzzing := $(filter fuzz,$(VARIANT))

$(FUZZERS): $(BUILD)/tests/fuzz-%: $(BUILD)/obj/tests/fuzz/%_fuzz.o $(call objects,tests/fuzz/$(if $(fuzzing),libfuzzer,replay).c) \
                                   $(FUZZ_SUPPORT) $(DAEMON) $(CLIENT) $(PROTO)
	@mkdir -p $(@D)
	$(call quiet,LINK)$(LINK) $(if $(fuzzing),-fsanitize=fuzzer) $^ $(call libs,$(DAEMON_PACKAGES)) -o $@

FUZZ ?= $(FUZZ_TARGETS)
FUZZ_SECONDS ?= 600
# The driver finds hangs itself, by CPU time.
FUZZ_OPTIONS ?= -max_len=10000 -timeout=0 -report_slow_units=1000000 -rss_limit_mb=4096 -print_final_stats=1

.PHONY: fuzz
fuzz: ## Run each fuzzer, or those in FUZZ, for FUZZ_SECONDS of CPU time
	@$(DEPS) --check build fuzz
	@$(MAKE) $(SUBMAKE_FLAGS) VARIANT=fuzz CC=$(FUZZ_CC) $(FUZZ:%=build/fuzz/tests/fuzz-%)
	@for name in $(FUZZ); do \
	    export FUZZ_CORPUS=build/fuzz/corpus/$$name FUZZ_SECONDS=$(FUZZ_SECONDS); \
	    mkdir -p $$FUZZ_CORPUS tests/fuzz/found/$$name && \
	    build/fuzz/tests/fuzz-$$name $(FUZZ_OPTIONS) -artifact_prefix=tests/fuzz/found/$$name/ \
	        $$FUZZ_CORPUS tests/fuzz/found/$$name || exit; \
	done
