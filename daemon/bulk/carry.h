/*
 * Values that are large to the store, but that travel with their operation or its reply and need
 * no hold. A put's bytes have arrived when it runs. A get's may be attached to its reply's frame,
 * and the link then sends them from the store. They always lie in host memory.
 *
 * Threads: the lane's worker, except where noted.
 */
#pragma once

#include "daemon/bulk/move.h"

enum {
    CARRY_MOST_ATTACHMENTS = 128,     /* that one lane has waiting for its link, */
    CARRY_MOST_ATTACHED = 2 << 20,    /* and their bytes */
    CARRY_FRAME_ATTACHED = 256 << 10, /* a reply frame is full once this much follows it */
    CARRY_COPIED_A_TURN = 512 << 10,  /* by one lane's puts, after which the other lanes go first */
    CARRY_PATIENCE_MS = 1000          /* for room in a cache that has nothing left to evict */
};

/*
 * Copies a put's value into an extent, and sets item's extent and size. Until carry_drop(), further
 * calls give the same extent, so a put that has to wait keeps its room. STATUS_AGAIN is the
 * store's.
 */
enum status carry_fill(struct holder *holder, struct bytes value, struct item *item);
void carry_drop(struct holder *holder);

/* A value's bytes in one place: where they lie, or else in `spare`, which has room for them. */
struct bytes carry_gather(const struct item *item, uint8_t *spare);

/* Must succeed once before the next two are called. */
enum status carry_open(struct holder *holder);

/* If there is no room, the link will make some, and wake the lane. */
bool carry_has_room(struct holder *holder);

/* Pins a value to follow a reply frame that is still open. Returns whether that frame is full. */
bool carry_attach(struct holder *holder, const struct item *item, uint32_t seq);

/* Unpins the values that the link has given back, and allows the next turn's copies. */
void carry_end_turn(struct holder *holder);

/* Unpins and frees everything. The link must have stopped. */
void carry_close(struct holder *holder);

/* The link calls these three from one thread, for each published frame in turn. */

/* How many bytes follow the frame. */
uint32_t carry_size_of(const struct holder *holder, uint32_t seq);

/* Passes those bytes to `send`, in order. They stay in place until carry_give_back(). */
void carry_take(const struct holder *holder, uint32_t seq,
                void (*send)(void *context, struct bytes bytes), void *context);

/* The link is done with all that it has taken. If this returns true, it must wake the lane. */
bool carry_give_back(const struct holder *holder);
