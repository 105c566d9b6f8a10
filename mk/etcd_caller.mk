# The daemon's client of etcd as a program, for tests/system/test_etcd.py.

TEST_PROGRAMS += $(BUILD)/tests/etcd_caller

$(BUILD)/tests/etcd_caller: $(call objects,tests/etcd_caller/etcd_caller.c) $(DAEMON) $(PROTO)
	@mkdir -p $(@D)
	$(call quiet,LINK)$(LINK) $^ $(call libs,$(DAEMON_PACKAGES)) -o $@
