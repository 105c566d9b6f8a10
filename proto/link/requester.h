/*
 * The state of a lane at the end that sends requests. It packs and publishes request frames, reads
 * reply frames in order, and knows what each end has acknowledged. It does no I/O: its user carries
 * frames and acks to the worker, and matches replies to operations.
 */
#pragma once

#include "proto/link/packer.h"

/* How frames reach the worker. */
enum requester_kind {
    REQUESTER_SHARED, /* the worker reads these very rings */
    REQUESTER_COPIED, /* a link copies the frames */
    REQUESTER_CHECKED /* the same, and it may tear them, so they carry checksums */
};

struct requester {
    struct packer requests;
    uint32_t published; /* the last request frame that the worker may see */
    struct ring replies;
    uint32_t received; /* the last reply frame that we are done with */
    uint32_t known;    /* the highest value of `received` that is sure to reach the worker */
    uint32_t ack_threshold;
    bool copied;
};

static inline void requester_init(struct requester *requester, const struct rings *rings,
                                  uint64_t session, uint32_t worker, enum requester_kind kind)
{
    *requester = (struct requester){.replies = rings->replies,
                                    .ack_threshold = packer_ack_threshold(&rings->replies),
                                    .copied = kind != REQUESTER_SHARED};
    packer_init(&requester->requests, &rings->requests, session, worker, kind == REQUESTER_CHECKED);
}

/* Copies an operation into the open frame, which may seal frames. False if the ring is full. */
static inline bool requester_append(struct requester *requester, const struct wire_op *op)
{
    return packer_append_op(&requester->requests, op, requester->received);
}

/* Makes room for size bytes in one frame, which may seal another. False if the ring is full. */
static inline bool requester_reserve(struct requester *requester, size_t size)
{
    return packer_reserve(&requester->requests, size, requester->received);
}

/* Completes the open frame, if there is one. */
static inline void requester_seal(struct requester *requester)
{
    packer_seal(&requester->requests, requester->received);
}

/* Whether a complete frame waits for requester_publish(). */
static inline bool requester_has_sealed(const struct requester *requester)
{
    return requester->published != requester->requests.sealed;
}

/* Publishes the oldest such frame, and returns it. It stays unchanged until it is acknowledged. */
static inline struct bytes requester_publish(struct requester *requester)
{
    return packer_publish(&requester->requests, ++requester->published);
}

/* How many published frames the worker has yet to acknowledge. */
static inline uint32_t requester_unacknowledged(const struct requester *requester)
{
    return requester->published - requester->requests.acked;
}

/*
 * Finds the next group of replies, and takes the ack that comes with it. The payload lies in the
 * ring, or in `copy`, which has RING_COLLECT_SIZE bytes. It stays there until requester_finish().
 * STATUS_AGAIN: the group has not arrived. STATUS_PROTOCOL: it is malformed.
 */
static inline enum status requester_peek(struct requester *requester, uint8_t *copy,
                                         struct group *group)
{
    struct packer *requests = &requester->requests;
    enum status status =
        ring_peek(&requester->replies, requester->received + 1, requests->session, copy, group);
    if (status != STATUS_OK)
        return status;

    uint32_t acked = requests->acked;
    if (!packer_take_ack(requests, group->ack, requester->published))
        return STATUS_PROTOCOL;
    /* The worker takes the ack in a request frame only when it runs that frame. */
    if (requester->copied && requests->acked != acked) {
        uint32_t told = load_u32(ring_slot(&requests->ring, group->ack) + FRAME_AT_ACK);
        requester->known = seq_after(told, requester->known) ? told : requester->known;
    }
    return STATUS_OK;
}

/* We are done with the group, so the worker may use its frames again once it is told. */
static inline void requester_finish(struct requester *requester, const struct group *group)
{
    requester->received = group->last_seq;
}

/* Whether the worker might be waiting for room to reply, unless it gets an ack. */
static inline bool requester_owes_ack(const struct requester *requester)
{
    return requester->received - requester->known >= requester->ack_threshold;
}

/* Returns the ack, which the caller must then send to the worker. */
static inline uint32_t requester_give_ack(struct requester *requester)
{
    requester->known = requester->received;
    return requester->received;
}
