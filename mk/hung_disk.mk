# A library that tests preload into kvd, to make its disk hang.

HUNG_DISK := $(BUILD)/tests/hung_disk.so
TEST_PROGRAMS += $(HUNG_DISK)

$(HUNG_DISK): tests/hung_disk/hung_disk.c
	@mkdir -p $(@D)
	$(call quiet,CC)$(CC) $(KVD_CPPFLAGS) $(WARNINGS) -std=gnu11 -g -O2 -fPIC -shared $< -o $@
