/* The engine's side of the slow path, which slow.h describes. */
#pragma once

#include "daemon/front/engine/marks_private.h"
#include "daemon/front/engine/routing_private.h"
#include "daemon/front/engine/slow.h"

/*
 * A request on one key that takes several operations: an update, or one whose value is too large
 * to go inline. Transactions on one key wait for each other, so that a front's clients do not keep
 * making each other start again. attempt.c has the steps that both ways of running one share.
 */
struct front_transaction {
    struct front_sender sender;
    struct list queued;
    struct bytes key;
    uint8_t phase;
    uint32_t conflicts;
    uint64_t give_up_ns;
    struct front_plan plan;
    uint8_t *answer_end; /* of an answer that was written ahead of its value, or NULL */
    uint8_t decoded_key[WIRE_MAX_KEY];

    union {
        /* lane_transaction.c */
        struct {
            uint8_t hold;
            bool must_release;   /* the hold has a value that no move is going to free */
            bool must_pause;     /* the store has answered `op` with STATUS_AGAIN */
            uint64_t stalled_ns; /* since when it has kept its queue waiting for the store, or 0 */
            uint64_t mark;       /* the highest that its replies have had */
            struct wire_op op;   /* the next to send */

            /* The value that is being moved. */
            uint64_t address;
            uint32_t size;
            uint32_t moved;
            uint8_t piece[PIECE_SIZE];
        };
        /* routed_transaction.c */
        struct {
            struct front_calls calls;
            kvd_op call;
            size_t capacity; /* the room that its read offers for the value */
            uint8_t small_value[WIRE_MAX_INLINE];
        };
    };
};

struct front_listing {
    struct front_sender sender;
    front_key_writer *write;
    front_step *done;
    uint64_t cursor; /* of the next page */
    bool scans;      /* it awaits a page */
    bool deferred;   /* the scan must be sent again */
    bool is_last_page;
    bool stopped;

    uint32_t walked; /* in a routed front: how many keys of the walk's page are done */

    /* The keys up to `written` are done, and those from there to `asked` await their details. */
    size_t written;
    size_t asked;
    size_t page_size;
    uint8_t page[WIRE_MAX_INLINE]; /* the payload of a scan's reply */
};

struct front_slow_run {
    struct front_slow slow;

    /* The connection sets these, and slow.request. */
    const struct front_protocol *protocol;
    struct front_buffer *out; /* has room for an answer with an inline value */
    struct front_marks *marks;
    struct front_worker *origin;
    front_step *done;   /* runs at the origin */
    uint32_t size_seen; /* of the value, if a read in a round has seen it; or 0 */

    /* If not 0 at the end, nothing has happened, because the output could not get this room. */
    size_t room_wanted;

    /* If set at the end, nothing has happened, because the store cannot take a write now. */
    bool deferred;

    /* If set at the origin, the request has only paused, and goes on with this step. */
    front_step *after_pause;
    uint32_t paused_on; /* the worker that runs it */

    struct front_walk *walk; /* of a routed front's listing, or NULL. The connection closes it */

    size_t output_before;
    front_step *step; /* the next to run */
    struct job job;
    union {
        struct front_transaction transaction;
        struct front_clear clear;
        struct front_listing listing;
    };
};

static inline struct front_slow_run *front_run_of(struct front_slow *slow)
{
    return CONTAINER_OF(slow, struct front_slow_run, slow);
}

/* On the origin's thread. */
void front_slow_start(struct front_slow_run *run);

/* Holds the request's output back for a mark, or 0, of the worker where it is. */
void front_slow_saw(struct front_slow_run *run, uint64_t mark);

/* Lets the connection send all its output, and then runs the step on this worker. */
void front_slow_pause(struct front_slow *slow, front_step *step);

/* On the origin's thread, once the output of a request that has paused is sent. */
void front_slow_go_on(struct front_slow_run *run);

/* One of these is the first step of every request that is not FRONT_CUSTOM. */
front_step front_lane_transaction_start;
front_step front_routed_transaction_start;
