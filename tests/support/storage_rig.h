/*
 * Real stores, journals, writers and recovery in one thread, on a virtual disk and clock, with a
 * model of what each key may hold after a crash. A worker or a writer runs only when it would in
 * the daemon, so a lost wake-up fails the test.
 */
#pragma once

#include "daemon/partition/reader.h"
#include "daemon/persist/storage.h"
#include "tests/support/virtual_disk.h"

enum { RIG_MAX_WORKERS = 5, RIG_KEY_SIZE = 520 };

/* What one change left. Its bytes follow from seed; with 0 they are zeros. */
struct rig_value {
    bool present;
    uint8_t marks;
    uint32_t size;
    uint32_t flags;
    uint64_t seed;
    uint64_t version;
    uint64_t expires_at_ms;
};

struct rig_state {
    struct rig_value value;
    uint64_t mark; /* partition_mark() after it */
    uint64_t made_ns;
};

struct rig_key {
    struct rig_state *states; /* the first is certain to be on the disk */
    size_t count;
    uint64_t top_version;
};

struct rig_worker {
    struct change_cursor cursor;
    struct change_reader evictions; /* a second reader beside the journal, which tells the model */
    struct rig *rig;
    struct partition *partition;
    struct store *store;
    struct counters counters;
    bool awake;
    bool writer_awake;
};

struct rig {
    /* For tests to set between a close and an open. */
    struct virtual_disk *disk;
    struct storage_config config;
    struct members members;
    uint64_t unix_ms;
    uint64_t first_version;

    struct error err;
    bool died; /* a writer met a fault that stops the daemon */
    uint64_t random;
    struct storage *storage;
    struct rig_worker workers[RIG_MAX_WORKERS];

    struct rig_key *keys;
    uint32_t key_count;
    struct storage_worker parts[RIG_MAX_WORKERS];
    struct placement_map *map;
    struct pool *pool;
    void *memory;
};

/* Closed, with an empty disk, one worker, "always", and small buffers. One rig at a time. */
struct rig *storage_rig_create(uint64_t seed, uint32_t key_count);
void storage_rig_destroy(struct rig *rig);

uint64_t rig_below(struct rig *rig, uint64_t limit);

enum status storage_rig_open(struct rig *rig);
enum status storage_rig_stop(struct rig *rig); /* cleanly, and closes */
void storage_rig_kill(struct rig *rig);        /* the disk keeps all that was written */

/* Each waits while the journal says STATUS_AGAIN. STATUS_SYSTEM if the rig died meanwhile. */
enum status storage_rig_put(struct rig *rig, uint32_t key, struct rig_value value);
enum status storage_rig_touch(struct rig *rig, uint32_t key, struct rig_value value);
enum status storage_rig_delete(struct rig *rig, uint32_t key);

/* One step of each that is due. Returns whether any was. */
bool rig_turn_workers(struct rig *rig);
bool rig_turn_writers(struct rig *rig);

/* Lets time pass, and everything that becomes due run. */
void rig_pass(struct rig *rig, uint64_t ns);

/* What the store holds, with its bytes checked against *expected's seed if the versions match. */
bool rig_holds(struct rig *rig, uint32_t key, const struct rig_value *expected);

static inline struct rig_value rig_latest(const struct rig *rig, uint32_t key)
{
    return rig->keys[key].states[rig->keys[key].count - 1].value;
}

/*
 * After an open: whether each key holds what was acknowledged or something later, and versions go
 * on above all earlier ones. The model then goes on from what the stores hold.
 */
bool rig_recovered(struct rig *rig);

/* The sum of one counter over the workers. */
#define RIG_COUNT(rig, name) rig_count((rig), offsetof(struct counters, name))
uint64_t rig_count(const struct rig *rig, size_t offset);

/* The name of the first file that starts with prefix, or NULL. */
const char *rig_file(const struct rig *rig, const char *prefix);
