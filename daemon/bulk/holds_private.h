/* A lane's holds, as holds.c and held_moves.c share them. Threads: the lane's worker. */
#pragma once

#include "daemon/bulk/holds.h"
#include "daemon/bulk/private.h"

struct hold {
    struct extent *extent; /* pinned; NULL while the hold is empty, or its value is not in memory */
    struct holder *holder; /* set for a value that was on disk, as are the next two */
    enum status load;      /* STATUS_PENDING, and then how the load ended */
    struct value_wait wait;
    uint32_t size;
    bool reserved;
    uint64_t used_ns;

    /* A reserved extent still has bytes of other keys, so it is committed only once it is full. */
    uint32_t requested; /* the bytes for which moves have begun */
    uint32_t arrived;

    /*
     * The bytes of the moves whose rails have failed, and the offset of the first of them. Once all
     * other moves are back, the client may send the value again from that offset.
     */
    uint32_t lost;
    uint32_t gap;

    struct waiter waiter; /* room that it is given stays here until the client asks again */
};

struct holds {
    struct holder *holder;
    struct list listed; /* among the worker's holders */
    uint64_t checked_ns;
    uint32_t moves_out;  /* with the link */
    uint32_t moves_owed; /* those, and the ones in `loading` and `returned` */
    uint32_t reads_owed; /* how many of those go to the client */
    struct list loading; /* the moves that wait for their values */
    struct list returned;
    struct hold holds[WIRE_HOLDS];
};

static inline uint64_t holder_now_ns(const struct holder *holder)
{
    return *holder->bulk->config.now_ns;
}

static inline bool holder_charge(const struct holder *holder, size_t size)
{
    struct budget *memory = holder->bulk->config.memory;

    if (!holder->link->may_overdraw)
        return budget_take(memory, size);
    budget_overdraw(memory, size);
    return true;
}

static inline bool hold_has_value(const struct hold *hold)
{
    return hold->extent || hold->load != STATUS_OK;
}

/* held_moves.c: frees the moves that the link does not have. False if it still has some. */
bool held_moves_close(struct holds *holds);
