/*
 * A lane is what one session has at one worker: a ring of request frames and a ring of reply
 * frames. Frame n lies in slot n % slots. Each end writes one ring and polls the other, and a
 * link's whole job is to make frames appear in the other end's copy. On shared memory there is
 * only one copy.
 */
#pragma once

#include <stdatomic.h>

#include "proto/base/status.h"
#include "proto/wire/frame.h"

struct ring {
    uint8_t *base; /* zeroed at first, and aligned to a cache line */
    uint32_t slots;
    uint32_t frame_size;
};

/* What two ends that share memory tell each other. Each word has a line to itself. */
struct lane_signals {
    /* Client: the last reply frame that it is done with. Read only when the ring seems full. */
    _Alignas(CACHE_LINE) _Atomic uint32_t ack;
    /* Client: not 0 while it sleeps, and different each time. */
    _Alignas(CACHE_LINE) _Atomic uint32_t client_asleep;
    /* Worker: not 0 while the lane is parked, and different each time. */
    _Alignas(CACHE_LINE) _Atomic uint32_t parked;
    /* Both: the CLAIM_ bits. */
    _Alignas(CACHE_LINE) _Atomic uint32_t claim;
};

enum {
    CLAIM_COPYING = 1, /* the worker is using one of the client's buffers */
    CLAIM_REVOKED = 2  /* the client forbids it to start again */
};

struct rings {
    struct ring requests;
    struct ring replies;
    struct lane_signals *signals; /* NULL where the ends share no memory */
};

static inline size_t ring_bytes(const struct ring *ring)
{
    return (size_t)ring->slots * ring->frame_size;
}

static inline uint8_t *ring_slot(const struct ring *ring, uint32_t seq)
{
    return ring->base + (size_t)(seq & (ring->slots - 1)) * ring->frame_size;
}

static inline _Atomic uint32_t *ring_seq_word(const struct ring *ring, uint32_t seq)
{
    return (_Atomic uint32_t *)(void *)(ring_slot(ring, seq) + FRAME_AT_SEQ);
}

/* Pairs with the release in ring_publish(). */
static inline bool ring_has(const struct ring *ring, uint32_t seq)
{
    return le32toh(atomic_load_explicit(ring_seq_word(ring, seq), memory_order_acquire)) == seq;
}

static inline void ring_publish(const struct ring *ring, uint32_t seq)
{
    atomic_store_explicit(ring_seq_word(ring, seq), htole32(seq), memory_order_release);
}

/* Asks for all the lines of a frame that is there. A wrong size in it does no harm. */
static inline void ring_prefetch(const struct ring *ring, uint32_t seq)
{
    const uint8_t *frame = ring_slot(ring, seq);
    size_t size = load_u16(frame + FRAME_AT_SIZE);

    for (size_t at = CACHE_LINE; at < MIN(size, ring->frame_size); at += CACHE_LINE)
        __builtin_prefetch(frame + at);
}

/*
 * Puts a frame that a link received into its slot. done is the last frame that the ring's reader
 * has finished with. Returns false for one that is malformed, a duplicate, or beyond the window.
 */
bool ring_deliver(const struct ring *ring, uint32_t done, struct bytes frame);

/* The frames from one that starts an operation or reply to the first that ends with one. */
struct group {
    struct bytes payload;
    uint32_t last_seq;
    uint32_t ack;
};

/* What ring_collect() may write. */
enum { RING_COLLECT_SIZE = FRAME_HEADER_SIZE + WIRE_MAX_OP + WIRE_MAX_FRAME };

/*
 * Copies out the group that starts at seq, and checks the copy, so that nothing which its writer
 * does meanwhile matters. STATUS_AGAIN: it is not all there, or a checksum does not hold yet.
 * STATUS_PROTOCOL: it never will be.
 */
enum status ring_collect(const struct ring *ring, uint32_t seq, uint64_t session, bool checksums,
                         uint8_t *copy, struct group *group);

/* The same for a writer that is trusted to leave it alone: one frame is read where it lies. */
static inline enum status ring_peek(const struct ring *ring, uint32_t seq, uint64_t session,
                                    uint8_t *copy, struct group *group)
{
    const uint8_t *frame = ring_slot(ring, seq);

    /* Even one small reply reaches into the second line. Fetch both at once. */
    __builtin_prefetch(frame + CACHE_LINE);
    if (!ring_has(ring, seq))
        return STATUS_AGAIN;
    size_t size = load_u16(frame + FRAME_AT_SIZE);
    if (frame[FRAME_AT_KIND] != FRAME_WHOLE || size < FRAME_HEADER_SIZE || size > ring->frame_size)
        return ring_collect(ring, seq, session, false, copy, group);
    /* Each reply says where the next begins, so its reader would wait for one line at a time. */
    ring_prefetch(ring, seq);
    *group = (struct group){bytes_of(frame + FRAME_HEADER_SIZE, size - FRAME_HEADER_SIZE), seq,
                            load_u32(frame + FRAME_AT_ACK)};
    return STATUS_OK;
}

/*
 * Gives rings whose shapes are set zeroed memory of their own, signals included. Returns what
 * goes to free(), or NULL.
 */
void *rings_allocate(struct rings *rings);
