/* A pool with its partitions, driven by one thread as workers would drive them. */
#pragma once

#include "daemon/store/store.h"

#define MIB (UINT64_C(1) << 20)
#define RIG_DEVICE_ADDRESS UINT64_C(0x7000000000000000) /* faults if it is dereferenced */
#define RIG_START_MS UINT64_C(1700000000000)

enum { RIG_MAX_PARTITIONS = 8, RIG_MAX_KEY = 512, RIG_DEVICE_MIN_VALUE = 64 << 10 };

struct rig_config {
    uint64_t size;
    uint64_t device_size;
    uint32_t partitions; /* 0 for 1 */
    uint32_t key_size;   /* 0 for 16 */
    bool evict;
    bool (*may_evict)(void *context, struct bytes key);
    void *context;
};

/* Key number n is n in decimal, padded with zeros, and lives in partition n % partitions. */
struct rig {
    struct rig_config config;
    uint8_t *memory;
    uint8_t *device; /* what the device's memory would hold */
    struct pool *pool;
    struct store *stores[RIG_MAX_PARTITIONS];
    bool awake[RIG_MAX_PARTITIONS];
    uint64_t now_ms;
    uint8_t key[RIG_MAX_KEY];
};

void rig_open(struct rig *rig, struct rig_config config);
void rig_close(struct rig *rig);

/* The seed in KVD_SEED, else a fixed one; printed either way. */
uint64_t rig_seed(void);
uint64_t rig_random(uint64_t *state);

/* Steps the partitions that were used or woken, as a partition that is neither would sleep. */
bool rig_step(struct rig *rig);
void rig_settle(struct rig *rig);
void rig_pass_time(struct rig *rig, uint64_t ms);
void rig_set_clock_back(struct rig *rig, uint64_t ms);

/* For a caller that got STATUS_AGAIN: steps, and fails the test if it has waited too often. */
bool rig_retry(struct rig *rig, enum status status, uint32_t *tries);

struct store *rig_store(struct rig *rig, uint64_t key);

/* Both stages. The lookup borrows rig->key. */
struct lookup rig_lookup(struct rig *rig, uint64_t key);
uint64_t rig_key_number(struct bytes key);

/* A value's bytes follow from its stamp. Only the start of each KiB of a large one is written. */
void rig_fill_small(uint8_t *value, uint32_t size, uint64_t stamp);
void rig_fill_extent(struct rig *rig, const struct extent *extent, uint32_t size, uint64_t stamp);
void rig_check_value(struct rig *rig, const struct item *item, uint64_t stamp);

/* Each of these waits out STATUS_AGAIN. rig_write() makes a value of item->size. */
enum status rig_reserve(struct rig *rig, uint64_t key, uint32_t size, struct extent **extent);
enum status rig_write(struct rig *rig, uint64_t key, uint64_t stamp, struct store_rules rules,
                      struct item *item);
enum status rig_put(struct rig *rig, uint64_t key, uint32_t size);
enum status rig_put_expiring(struct rig *rig, uint64_t key, uint32_t size, uint64_t in_ms);
enum status rig_delete(struct rig *rig, uint64_t key);

/* Puts keys from `first` on until the store is full, and returns how many it took. */
uint64_t rig_fill(struct rig *rig, uint64_t first, uint64_t stride, uint32_t size);

/* Whether the key is there. If so, checks that its value is the one that rig_put() gives it. */
bool rig_get(struct rig *rig, uint64_t key);

/* Summed over the partitions. */
struct store_stats rig_stats(const struct rig *rig);
