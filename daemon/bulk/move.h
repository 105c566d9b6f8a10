/*
 * A move is one step of a bulk transfer: bytes between a pinned extent and a client's pieces. A
 * lane's holds make it, and the lane's link carries it out.
 */
#pragma once

#include "daemon/base/loop.h"
#include "daemon/base/meter.h"
#include "daemon/store/store.h"
#include "proto/memory/region.h"
#include "proto/wire/op.h"

struct holder;
struct move;

/* What a link does for the bulk path. Each is called on the lane's worker. */
struct bulk_link {
    /* Takes a move, and gives it to move_finish() exactly once, from any thread. */
    void (*start_move)(struct move *move);

    /*
     * For a link whose start_move is copy_start(): makes a piece safe to touch until give_back(),
     * which may be NULL. A lane may have several at once.
     */
    enum status (*borrow)(struct holder *holder, const struct piece *piece, struct region *memory);
    void (*give_back)(struct holder *holder, const struct piece *piece);

    /* What pins a borrowed piece of host memory for the GPU. May be NULL, and may return it. */
    struct pinning *(*pinning_of)(struct holder *holder, const struct piece *piece);

    /*
     * Its holds and moves are allowed even when sessions.memory is used up. A front needs this,
     * since its own clients' buffers may be what fills that, and it has a fixed number of lanes.
     */
    bool may_overdraw;
};

/* A lane, as the bulk path knows it. The lane embeds it, and sets the fields before `holds`. */
struct holder {
    struct bulk *bulk;
    const struct bulk_link *link;
    void (*move_returned)(struct holder *holder); /* it may free the holder */
    bool ended;                                   /* so its client's memory is out of bounds */
    /* When any move of its session last advanced. NULL if unrelated clients share the session. */
    _Atomic uint64_t *moved_ns;
    struct holds *holds; /* NULL while it has none */
    struct meter meter;  /* of its lane, frames included */

    /*
     * Set before move_returned() if the move's value could not be read from the disk tier, so that
     * its get ends as a miss. The lane clears it.
     */
    bool saw_loss;

    /* For carry.h. */
    _Atomic(struct attachments *) attachments; /* NULL until the first */
    struct extent *filled;                     /* pinned, with the value of a put that waits */
    uint32_t filled_size;
    uint32_t copied;           /* in this turn */
    uint64_t patient_until_ns; /* 0 unless its last put has found the store full */
};

struct move {
    struct holder *holder; /* it, its lane and its session outlive the move */
    const struct extent *extent;
    bool to_client;
    uint32_t offset; /* in the extent */
    uint32_t size;   /* above 0; the pieces add up to exactly this, and none is empty */
    uint32_t piece_count;
    const struct piece *pieces; /* as the client sent them: the link checks address and key */

    uint32_t rail; /* as the client named it, or 0 */

    /* The link's, while it has the move. Zero at first. */
    void *link_state;
    struct job job;
    struct list queued;
    uint32_t done;         /* move_advance() keeps these three */
    uint32_t piece;        /* the piece that holds byte `done` */
    uint32_t piece_offset; /* and where in it */
    uint32_t outstanding;
    enum status status;
};

/* Bytes that are contiguous at both ends. */
struct stretch {
    struct run local;
    struct piece remote; /* of the same size */
};

/* The next stretch, of at most `most` bytes, while done is below size. */
struct stretch move_next(const struct move *move, uint32_t most);
void move_advance(struct move *move, uint32_t size);

/*
 * From any thread, for a link on which a move can take long: some of its bytes have crossed. That
 * keeps its session's holds from expiring, and puts that wait for room from giving up.
 */
void move_note_progress(const struct move *move, uint64_t now_ns);

/*
 * Hands the move back to its worker, from any thread. Nothing may touch its bytes any more, and
 * on STATUS_OK they are in place, where the client's or the store's CPU or GPU will see them.
 * STATUS_UNAVAILABLE tells the client that the move's rail has failed, and that it may try another.
 */
void move_finish(struct move *move, enum status status);
