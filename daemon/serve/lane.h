/* The worker's end of a lane, as links see it. */
#pragma once

#include "daemon/serve/session.h"

struct worker;

struct lane {
    /* These never change once the lane is ready. The link's open_lane() sets the last four. */
    struct session *session;
    struct worker *worker;
    uint32_t index; /* the worker's */
    struct rings rings;
    uint64_t address;
    uint32_t key;
    void *link_state;

    /* Only the worker touches these. */
    _Alignas(CACHE_LINE) struct holder holder;
    uint32_t borrowed; /* pieces of the client's memory, for a link that counts them */
};

static inline struct lane *lane_of(struct holder *holder)
{
    return CONTAINER_OF(holder, struct lane, holder);
}

static inline struct lane *lane_of_move(const struct move *move)
{
    return lane_of(move->holder);
}

/* From the session's owner, until the session ends: has the worker poll the lane again. */
void lane_wake(struct lane *lane);

/* On the worker: sends a reply frame, even an empty one, so that the client does not time out. */
void lane_show_progress(struct lane *base);

/* On the worker: takes a FRAME_WAKE or FRAME_RESEND. One for no lane of its own is ignored. */
void lane_take_nudge(struct worker *worker, const struct frame_header *nudge);
