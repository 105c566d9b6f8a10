/*
 * The one memory budget, from which all partitions draw index, log and extents.
 *
 * The caller maps the memory. The pool never unmaps or discards a page, so any part of it may be
 * registered with a NIC, and it touches a page only when it is first needed.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "proto/base/error.h"

struct pool;

struct pool_config {
    void *memory; /* aligned to 2 MiB */
    size_t size;
    uint32_t partitions;
    /* Each partition's NUMA node, or NULL for one node. See pool_range_of(). */
    const uint32_t *numa_nodes;

    uint64_t device_address; /* of the GPU's pool, which is never dereferenced */
    size_t device_size;
    uint32_t device_min_value;

    /* Asks a partition's owner to run store_step(). Called from other partitions' threads. */
    void (*wake)(void *context, uint32_t partition);
    /* Asks for pool_warm() on this NUMA node. Called from partitions' threads. May be NULL. */
    void (*cold)(void *context, uint32_t numa_node);
    void *context;
};

/*
 * Refuses a budget that is too small for the partitions, and names the least that would do. The
 * caller puts the budget's name before the message.
 */
enum status pool_check_size(size_t size, uint32_t partitions, struct error *err);

enum status pool_open(const struct pool_config *config, struct pool **pool, struct error *err);
void pool_close(struct pool *pool);

struct pool_range {
    size_t offset;
    size_t size;
};

/*
 * The huge pages that a partition draws from until they are used up, as do all of its NUMA node.
 * The caller places them on that node, before it opens a store.
 */
struct pool_range pool_range_of(const struct pool *pool, uint32_t partition);

/* The most partitions that a budget of this size serves well. */
uint32_t pool_most_partitions(size_t size);

/*
 * From now on leaves a sixty-fourth of the budget unused. The same keys pack a little differently
 * in another order, so call this once after recovery, and a full store will load again.
 */
void pool_keep_margin(struct pool *pool);

/* The bytes that partitions hold now. Any thread may ask. */
size_t pool_used(const struct pool *pool);

/*
 * The bytes that are free, or that upkeep could free without dropping a live key, as of each
 * partition's last step. Any thread may ask.
 */
size_t pool_available(const struct pool *pool);

/*
 * Touches a few MiB ahead of need, so that no worker waits while the kernel clears a huge page.
 * It blocks: call it from a thread that is no worker. The node is 0 if there is only one.
 */
void pool_warm(struct pool *pool, uint32_t numa_node);

/* The same for one more huge page, needed or not. Returns its bytes, or 0 if none is left. */
size_t pool_prefault(struct pool *pool, uint32_t numa_node);
