/*
 * Scans and clears. Neither is atomic, so each is recorded as one event for every key with its
 * prefix, which may take effect at any time while the scan or clear lasts.
 */
#include "tests/sim/sim.h"

/* It is longer than a key of the ballast. */
#define STILL_PREFIX "still"

enum { STILL_KEYS = 64, STILL_PREFIX_SIZE = sizeof STILL_PREFIX - 1, MOST_MOVES = 12 };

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
        /* A managed cluster's scan stays exact even if it has to be asked again. */
        if (sim.managed && (status == KVD_UNAVAILABLE || status == KVD_TIMEOUT) && sim_below(4))
            return;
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

/* Keys that nobody else touches, and enough of them that a slot is often half listed. */
static bool put_still_keys(kvd_client *handle)
{
    uint8_t keys[STILL_KEYS][STILL_PREFIX_SIZE + 1];
    kvd_op ops[STILL_KEYS];

    for (uint32_t i = 0; i < STILL_KEYS; i++) {
        memcpy(keys[i], STILL_PREFIX, sizeof STILL_PREFIX);
        keys[i][STILL_PREFIX_SIZE] = (uint8_t)i;
        ops[i] = (kvd_op){.type = KVD_PUT, .key = keys[i], .key_size = sizeof keys[i]};
    }
    return kvd_batch(handle, ops, STILL_KEYS) == KVD_OK;
}

/* Runs until a node proposes a map. False if none does so soon. */
static bool await_proposal(void)
{
    const struct slot_map *map = maps_newest();

    for (uint64_t until_ns = sim.now_ns + sim.lease_ns; sim.now_ns < until_ns;) {
        sim_run(sim.now_ns + NS_PER_MS, NULL);
        if (!etcd_is_quiet() || maps_newest() != map)
            return true;
    }
    return false;
}

static void list_still_keys(kvd_client *handle, void (*change)(struct sim_node *),
                            struct sim_node *node)
{
    uint64_t moves = sim_below(MOST_MOVES);
    bool listed[STILL_KEYS] = {0};
    uint32_t count = 0;
    kvd_status status;
    kvd_scan *cursor;
    kvd_key found;

    SIM_CHECK(kvd_scan_open(handle, STILL_PREFIX, STILL_PREFIX_SIZE, &cursor) == KVD_OK);
    status = kvd_scan_next(cursor, &found);
    change(node);
    for (; status == KVD_OK; status = kvd_scan_next(cursor, &found), count++) {
        uint8_t key = ((const uint8_t *)found.data)[STILL_PREFIX_SIZE];
        if (listed[key])
            sim_fail("a scan gave a key twice while slots moved");
        listed[key] = true;
        if (moves > 0 && sim_below(4) == 0)
            moves = await_proposal() ? moves - 1 : 0;
    }
    if (status != KVD_NOT_FOUND)
        sim_fail("a scan failed while slots moved: %s", kvd_last_error());
    if (count != STILL_KEYS && !sim.evict)
        sim_fail("a scan gave %u of %d keys while slots moved", count, STILL_KEYS);
    kvd_scan_close(cursor);
}

void scans_check_among_moves(kvd_client *handle, void (*change)(struct sim_node *),
                             struct sim_node *node)
{
    uint64_t first_epoch = maps_newest()->epoch;
    uint64_t deleted;
    kvd_scan *cursor;

    if (!put_still_keys(handle)) {
        change(node);
        return;
    }
    list_still_keys(handle, change, node);
    await_proposal();
    if (kvd_clear(handle, STILL_PREFIX, STILL_PREFIX_SIZE, &deleted) != KVD_OK)
        sim_fail("a clear failed while slots moved: %s", kvd_last_error());
    if (sim.evict ? deleted > STILL_KEYS : deleted != STILL_KEYS)
        sim_fail("a clear counted %lu of %d keys while slots moved", deleted, STILL_KEYS);
    sim.tallies.maps_under_scans += maps_newest()->epoch - first_epoch;

    SIM_CHECK(kvd_scan_open(handle, STILL_PREFIX, STILL_PREFIX_SIZE, &cursor) == KVD_OK);
    if (kvd_scan_next(cursor, &(kvd_key){0}) != KVD_NOT_FOUND)
        sim_fail("a clear left a key while slots moved");
    kvd_scan_close(cursor);
}
