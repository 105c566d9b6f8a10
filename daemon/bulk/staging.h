/*
 * Slots of host memory, through which a link passes the bytes of the store that it cannot reach
 * where they lie: a socket cannot reach a GPU, and a NIC cannot reach what it failed to register.
 * The link uses one slot while the GPU copies another.
 *
 * Threads: one at a time.
 */
#pragma once

#include "daemon/base/counters.h"
#include "daemon/bulk/copier.h"
#include "daemon/store/store.h"

struct staging_config {
    uint8_t *memory; /* the caller's, aligned to a page; it must outlive the staging */
    uint32_t slots;
    uint32_t slot_size;
    const struct gpu *gpu;     /* the store's, or NULL */
    struct counters *counters; /* the shared set */
};

/* A zeroed one is closed. */
struct staging {
    struct staging_config config;
    struct copier copier;
    bool pinned;
};

enum status staging_open(struct staging *staging, const struct staging_config *config,
                         struct error *err);
void staging_close(struct staging *staging);

static inline uint8_t *staging_slot(const struct staging *staging, uint32_t slot)
{
    return staging->config.memory + (size_t)slot * staging->config.slot_size;
}

/* Each starts a copy of a run of the store, which fits in a slot. */
void staging_fetch(struct staging *staging, uint32_t slot, const struct run *from);
void staging_store(struct staging *staging, uint32_t slot, const struct run *to);

/* Waits for the copies since the last call. STATUS_TRANSFER_FAILED if any of them failed. */
enum status staging_wait(struct staging *staging);
