/*
 * Scans and clears. Neither is atomic, so each is recorded as one event for every key with its
 * prefix, which may take effect at any time while the scan or clear lasts.
 */
#include "tests/sim/sim.h"

static struct {
    kvd_scan *cursor; /* NULL while none is under way */
    const kvd_client *handle;
    struct event *events[SIM_KEYS];
    bool listed[SIM_KEYS];
} scan;

static struct bytes random_prefix(void)
{
    return bytes_of(key_bytes((uint32_t)sim_below(sim.key_count)).data, 1 + sim_below(2));
}

static void begin_for_prefix(struct event **events, struct bytes prefix, uint32_t line,
                             enum action action)
{
    for (uint32_t key = 0; key < sim.key_count; key++)
        events[key] = memcmp(key_bytes(key).data, prefix.data, prefix.size) == 0
                          ? events_begin(line, key, action)
                          : NULL;
}

/* A scan that was cut short says nothing of the keys that it did not list. */
static void end_scan(kvd_status status)
{
    /* Nor does that of a managed cache, whose primary may lack a key that a backup has. */
    kvd_status unlisted = sim.managed && sim.evict ? KVD_UNAVAILABLE : status;

    for (uint32_t key = 0; key < sim.key_count; key++)
        if (scan.events[key])
            events_end(scan.events[key], scan.listed[key] ? KVD_OK : unlisted);
    sim.tallies.scans += status == KVD_NOT_FOUND;
    kvd_scan_close(scan.cursor);
    memset(&scan, 0, sizeof scan);
}

void scans_go_on(kvd_client *handle)
{
    struct bytes prefix = random_prefix();
    kvd_key found;

    if (!scan.cursor) {
        if (kvd_scan_open(handle, prefix.data, prefix.size, &scan.cursor) != KVD_OK)
            return;
        scan.handle = handle;
        begin_for_prefix(scan.events, prefix, LINE_SCANS, ACT_EXISTS);
    }
    for (uint64_t left = 1 + sim_below(SIM_KEYS); left > 0; left--) {
        kvd_status status = kvd_scan_next(scan.cursor, &found);
        if (status != KVD_OK) {
            end_scan(status);
            return;
        }
        int key = key_find(bytes_of(found.data, found.size));
        if (key < 0 && found.size == sizeof(uint32_t)) /* ballast */
            continue;
        SIM_CHECK(key >= 0 && scan.events[key] && !scan.listed[key]);
        scan.listed[key] = true;
    }
}

void scans_forget(const kvd_client *handle)
{
    if (scan.cursor && scan.handle == handle)
        end_scan(KVD_UNAVAILABLE);
}

void scans_clear(kvd_client *handle)
{
    struct bytes prefix = random_prefix();
    struct event *clears[SIM_KEYS];
    struct event *repeats[SIM_KEYS];

    begin_for_prefix(clears, prefix, LINE_CLEARS, ACT_CLEAR);
    /* A step that had to wait runs again, and may then remove a key that was put meanwhile. */
    begin_for_prefix(repeats, prefix, LINE_CLEARS, ACT_EVICT);
    bool whole = kvd_clear(handle, prefix.data, prefix.size, NULL) == KVD_OK;
    sim.tallies.clears += whole;
    for (uint32_t key = 0; key < sim.key_count; key++) {
        if (clears[key]) {
            events_end(clears[key], whole ? KVD_OK : KVD_OUTCOME_UNKNOWN);
            events_end(repeats[key], KVD_OK);
        }
    }
}
