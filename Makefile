# kvd. `make help` lists the targets. Each file in mk/ adds those of one concern.

.DEFAULT_GOAL := all
.DELETE_ON_ERROR:
.SECONDARY:

VERSION := $(shell sed -n 's/.*KVD_VERSION "\(.*\)"/\1/p' proto/base/version.h)
SOVERSION := 0
PYTHON ?= /usr/bin/python3

# VARIANT=asan, tsan or coverage builds into a directory of its own.
VARIANT ?=
BUILD := build$(if $(VARIANT),/$(VARIANT))
# A vector load of two fields that were just stored one by one stalls until all stores have landed.
flags_ := -O2 -fno-lto -fno-tree-slp-vectorize
flags_asan := -O1 -DKVD_CHECKED -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer
flags_tsan := -O1 -DKVD_CHECKED -fsanitize=thread -Wno-tsan
flags_coverage := -O1 -fno-inline --coverage -fprofile-update=atomic

LIBRARY_PACKAGES := libibverbs librdmacm libmemcached libsodium libssl libcrypto
DAEMON_PACKAGES := $(LIBRARY_PACKAGES) libconfig libsystemd numa libmicrohttpd libcurl jansson
TOOL_PACKAGES := $(LIBRARY_PACKAGES) jansson
libs = $(shell pkg-config --libs $(1)) -pthread -ldl -lm

# A newer compiler may warn of more, so only the checks make warnings fatal.
WERROR ?=
WARNINGS := -Wall -Wextra -Wshadow -Wstrict-prototypes -Wformat=2 -Wno-format-truncation $(WERROR)
SOURCE_WARNINGS := -Wconversion -Wmissing-prototypes
KVD_CPPFLAGS = -I. -Iclient/lib/include -D_GNU_SOURCE $(CPPFLAGS)
KVD_CFLAGS = -std=gnu11 -g -fPIC -fvisibility=hidden -pthread $(flags_$(VARIANT)) $(CFLAGS)
LINK = $(CC) $(KVD_CFLAGS) -Wl,--as-needed $(LDFLAGS)

sources = $(sort $(shell find $(1) -name '*.c' 2>/dev/null))
objects = $(patsubst %.c,$(BUILD)/obj/%.o,$(1))
quiet = $(if $(V),,@printf '  %-5s %s\n' $(1) $@;)

PROTO := $(BUILD)/obj/proto.a
DAEMON := $(BUILD)/obj/daemon.a
CLIENT := $(BUILD)/obj/client.a
LIBRARY_OBJECTS := $(call objects,$(call sources,client/lib))

.PHONY: all help clean
all: $(addprefix $(BUILD)/,bin/kvd bin/kvctl bin/kvbench lib/libkvd.a lib/libkvd.so include/kvd.h) ## Build the programs and the library

help: ## List the targets
	@grep -hE '^[a-z_.-]+:.*## ' $(MAKEFILE_LIST) | sort | awk -F':.*## ' '{printf "  %-22s %s\n", $$1, $$2}'

clean: ## Remove all that was built
	rm -rf build compile_commands.json

$(BUILD)/obj/tests/%.o: SOURCE_WARNINGS :=
$(BUILD)/obj/%.o: %.c
	@mkdir -p $(@D)
	$(call quiet,CC)$(CC) $(KVD_CPPFLAGS) $(KVD_CFLAGS) $(WARNINGS) $(SOURCE_WARNINGS) -MMD -MP -c $< -o $@

$(PROTO): $(call objects,$(call sources,proto))
$(DAEMON): $(call objects,$(filter-out daemon/main.c,$(call sources,daemon)))
$(CLIENT): $(LIBRARY_OBJECTS)
$(BUILD)/obj/%.a:
	@mkdir -p $(@D) && rm -f $@
	$(call quiet,AR)$(AR) qcs $@ $^

$(BUILD)/bin/kvd: $(call objects,daemon/main.c) $(DAEMON) $(CLIENT) $(PROTO)
	@mkdir -p $(@D)
	$(call quiet,LINK)$(LINK) $^ $(call libs,$(DAEMON_PACKAGES)) -o $@

$(BUILD)/bin/kvctl: $(call objects,$(call sources,client/kvctl)) $(CLIENT) $(PROTO)
$(BUILD)/bin/kvbench: $(call objects,$(call sources,client/kvbench)) $(CLIENT) $(PROTO)
$(BUILD)/bin/kvctl $(BUILD)/bin/kvbench:
	@mkdir -p $(@D)
	$(call quiet,LINK)$(LINK) $^ $(call libs,$(TOOL_PACKAGES)) -o $@

# nodelete: a thread that is still dialling must not lose its code to dlclose().
$(BUILD)/lib/libkvd.so: $(LIBRARY_OBJECTS) $(PROTO) client/lib/libkvd.map
	@mkdir -p $(@D)
	$(call quiet,LINK)$(LINK) -shared -Wl,-soname,libkvd.so.$(SOVERSION),-z,nodelete \
	    -Wl,--version-script=client/lib/libkvd.map $(LIBRARY_OBJECTS) $(PROTO) \
	    $(call libs,$(LIBRARY_PACKAGES)) -o $@.$(VERSION)
	@ln -sf libkvd.so.$(VERSION) $@.$(SOVERSION) && ln -sf libkvd.so.$(SOVERSION) $@

# One object with only the kvd_ names global, so that ours never clash with a program's.
$(BUILD)/lib/libkvd.a: $(LIBRARY_OBJECTS) $(PROTO)
	@mkdir -p $(@D) && rm -f $@
	@$(CC) -r -nostdlib -fno-lto $^ -o $(BUILD)/obj/libkvd.o
	@objcopy --localize-hidden -R '.gnu.lto_*' -R '.gnu.debuglto_*' $(BUILD)/obj/libkvd.o
	$(call quiet,AR)$(AR) rcs $@ $(BUILD)/obj/libkvd.o

$(BUILD)/include/kvd.h: client/lib/include/kvd.h
	@install -D -m 644 $< $@

# Each tests/unit/NAME_test.c is a cmocka program. tests/support/ holds what they share.
SUPPORT := $(BUILD)/obj/support.a
$(SUPPORT): $(call objects,$(call sources,tests/support))
UNIT_TESTS := $(patsubst tests/unit/%.c,$(BUILD)/tests/%,$(wildcard tests/unit/*_test.c))
$(BUILD)/tests/%_test: $(BUILD)/obj/tests/unit/%_test.o $(SUPPORT) $(DAEMON) $(CLIENT) $(PROTO)
	@mkdir -p $(@D)
	$(call quiet,LINK)$(LINK) -fno-lto $(filter %.o,$^) $(filter %.a,$^) \
	    $(call libs,$(DAEMON_PACKAGES) cmocka) -o $@

include $(wildcard mk/*.mk)
-include $(shell find $(BUILD)/obj -name '*.d' 2>/dev/null)
