/*
 * The store's host or GPU memory, registered with one NIC a chunk at a time: all of them at the
 * start with `prefault`, and otherwise as the store grows. Registering touches every page, so a
 * helper does it.
 *
 * Threads: the port's bulk thread, except where noted.
 */
#pragma once

#include "daemon/base/offload.h"
#include "daemon/link/verbs/nic.h"

struct chunk {
    struct ibv_mr *mr;
    bool refused;
};

/* Whoever has asked for a registration keeps the NIC open until it is done. */
struct chunk_asker {
    uint32_t waits;
    void (*answered)(struct chunk_asker *asker);
};

struct chunks {
    struct nic *nic;
    struct region memory;
    size_t chunk_size;
    size_t count;
    struct chunk *table;
    size_t allowance; /* of the memlock limit, for this kind of memory on all NICs */
    bool told_route;
    bool told_staging;

    /* One registration at a time. */
    struct chunk_asker *asker;
    struct offload offload;
    size_t wanted;
    struct ibv_mr *result;
    const char *route;
    struct error failure;
};

/* From any thread. memory may be empty. */
enum status chunks_open(struct chunks *chunks, struct nic *nic, const struct region *memory,
                        struct error *err);
void chunks_close(struct chunks *chunks);

/* From any thread, before the first move: registers a chunk, and waits for that. */
void chunks_register_now(struct chunks *chunks, size_t index);

/*
 * Sets piece->lkey for the bytes at piece->addr, and cuts piece->length at their chunk's end.
 * STATUS_UNSUPPORTED: stage them. STATUS_AGAIN: ask again after the thread's next job.
 */
enum status chunks_find(struct chunks *chunks, struct ibv_sge *piece, struct chunk_asker *asker);
