/*
 * The store's host or GPU memory, registered with one NIC a chunk at a time, as moves need it.
 * Registering touches every page, so a helper does it.
 *
 * Threads: the bulk loop, once opened.
 */
#pragma once

#include "daemon/base/offload.h"
#include "daemon/link/verbs/nic.h"
#include "daemon/serve/session.h"

struct chunk {
    struct ibv_mr *mr;
    bool refused;
};

struct chunks {
    void (*on_change)(struct chunks *chunks);
    struct nic *nic;
    struct region memory;
    size_t chunk_size;
    size_t count;
    struct chunk *table;
    size_t allowance; /* of the memlock limit, for this kind of memory on all NICs */
    bool told_route;
    bool told_staging;

    /* One registration at a time. The session that asked for it keeps the NIC open. */
    struct session *asker;
    struct offload offload;
    size_t wanted;
    struct ibv_mr *result;
    const char *route;
    struct error failure;
};

/* on_change is called after each registration. memory may be empty. */
enum status chunks_open(struct chunks *chunks, struct nic *nic, const struct region *memory,
                        void (*on_change)(struct chunks *chunks), struct error *err);
void chunks_close(struct chunks *chunks);

/*
 * Sets piece->lkey for the bytes at piece->addr, and cuts piece->length at their chunk's end.
 * STATUS_UNSUPPORTED: stage them. STATUS_AGAIN: ask again after on_change.
 */
enum status chunks_find(struct chunks *chunks, struct ibv_sge *piece, struct session *asker,
                        struct loop *helper);
