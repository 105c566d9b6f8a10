/* The state of a lane's transfers, which transfers.c and moves.c share. */
#pragma once

#include "client/lib/session/transfers_private.h"

enum { MOVES_A_TRANSFER = 8, DIRECT = -1 };

/*
 * A transfer fails once it has had to go back this often for moves that a rail lost. Without a
 * bound it could go on for ever on a network that passes small packets but not large ones.
 */
enum { MOST_REWINDS = 8 };

enum phase {
    PHASE_ASKED,
    PHASE_IN_LINE,     /* a put has a place in a cache's line, and will ask again */
    PHASE_ASKED_AGAIN, /* with no moves behind the question, since most answers are "not yet" */
    PHASE_MOVING,
    PHASE_COMMITTING
};

struct transfer {
    kvd_op *op; /* NULL while its hold is free */
    struct list listed;
    enum phase phase;
    enum status status;
    bool held;        /* the worker holds something for it */
    bool released;    /* the worker has been told to let go of it */
    uint32_t start;   /* where in the stored value the caller's memory begins */
    uint32_t size;    /* to move; until a get is answered, the most that it could be */
    uint32_t asked;   /* how much of that has been asked for in moves */
    uint32_t moves;   /* in flight */
    bool has_gap;     /* a move was lost with its rail. When all are back, it goes on from `gap` */
    bool awaits_disk; /* its value is being loaded, so a move may take long to return */
    uint32_t gap;
    uint32_t rewinds;
    uint32_t pause_ms;     /* its last wait in line between two questions */
    uint64_t ask_again_ns; /* when that wait ends */
};

/* A move that the worker has not answered yet. */
struct motion {
    struct transfer *transfer; /* NULL while its id is free */
    uint32_t offset;
    uint32_t size;
    int slot; /* of the session's staging buffer, or DIRECT */
    struct rail_choice choice;
};

struct transfers {
    struct list open; /* oldest first */
    uint32_t uploads; /* whose commit has not been sent */
    uint32_t moves;
    struct transfer transfers[WIRE_HOLDS];
    struct motion motions[WIRE_MOVES];
};

static inline bool is_upload(const struct transfer *transfer)
{
    return transfer->op->type != KVD_GET;
}

static inline uint8_t hold_of(const struct client_lane *lane, const struct transfer *transfer)
{
    return (uint8_t)(transfer - lane->transfers->transfers);
}

/* Sends as many of a transfer's moves as can be sent now. A failure is the link's. */
enum status transfer_send_moves(struct client_lane *lane, struct transfer *transfer,
                                struct error *err);
