# What the tests over Soft-RoCE need, and the benchmark between two guests.

STRICT_VERBS := $(BUILD)/tests/strict_verbs.so
TEST_PROGRAMS += $(STRICT_VERBS) $(BUILD)/tests/handle

# It has no sanitizer or coverage of its own, so that any program can load it.
$(STRICT_VERBS): $(wildcard tests/strict_verbs/*.[ch])
	@mkdir -p $(@D)
	$(call quiet,CC)$(CC) $(KVD_CPPFLAGS) $(WARNINGS) -std=gnu11 -g -O2 -fPIC -fvisibility=hidden \
	    -pthread -shared $(filter %.c,$^) $(call libs,libibverbs) -o $@

$(BUILD)/tests/handle: $(call objects,tests/guest/handle.c) $(BUILD)/lib/libkvd.so
	@mkdir -p $(@D)
	$(call quiet,LINK)$(LINK) -fno-lto $< -L$(BUILD)/lib -lkvd -Wl,-rpath,'$$ORIGIN/../lib' -o $@

.PHONY: bench-rdma
bench-rdma: all ## Count packets and compare with perftest, between two guests (ONLY, REPEATS, SECONDS)
	@$(DEPS) --check guests
	@KVD_BUILD=$(BUILD) $(PYTHON) -B -m bench.rdma_guests $(call bench_option,ONLY,only) \
	    $(call bench_option,REPEATS,repeats) $(call bench_option,SECONDS,seconds)
