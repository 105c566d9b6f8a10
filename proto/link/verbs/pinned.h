/* Registering memory with a NIC. Threads: any. It touches every page, so it can be slow. */
#pragma once

#include "proto/link/verbs/port.h"
#include "proto/memory/region.h"

/* Host memory that is the link's own, and that no peer can reach. */
struct pinned {
    struct region region;
    struct ibv_mr *mr;
};

/* what is for the error: "pin the reply buffers". */
enum status pinned_open(struct pinned *pinned, struct ibv_pd *pd, size_t size, const char *what,
                        struct error *err);

/* Registers the same memory in another domain, in place of its first. Close it even on failure. */
enum status pinned_move(struct pinned *pinned, struct ibv_pd *pd, const char *what,
                        struct error *err);

/* Does nothing to a zeroed one. With `forked`, it only unmaps a child's copy. */
void pinned_close(struct pinned *pinned, bool forked);

static inline uint8_t *pinned_at(const struct pinned *pinned, size_t offset)
{
    return pointer_to(pinned->region.address + offset);
}

static inline struct ibv_sge pinned_piece(const struct pinned *pinned, size_t offset, size_t size)
{
    return (struct ibv_sge){pinned->region.address + offset, (uint32_t)size, pinned->mr->lkey};
}

/*
 * Registers host or GPU memory for bulk transfers, under its own addresses. *route names the way
 * to GPU memory. Fails with STATUS_LIMIT or STATUS_UNSUPPORTED, and then the caller stages.
 */
enum status pinned_register(struct ibv_pd *pd, const struct region *region, unsigned access,
                            struct ibv_mr **mr, const char **route, struct error *err);
