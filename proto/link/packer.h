/* Packs operations or replies into the frames of a ring. Both ends use it. */
#pragma once

#include "proto/link/rings.h"
#include "proto/wire/op.h"

/* How far ahead of `at` a busy packer takes the ring's lines back from their reader. */
enum { PACKER_LOOKAHEAD = 12 * CACHE_LINE };

struct packer {
    uint8_t *at;  /* where the next bytes go in the open frame */
    uint8_t *end; /* equal to at while no frame is open */
    struct ring ring;
    uint32_t sealed; /* the last frame that is complete */
    uint32_t acked;  /* the last one that the reader is done with */
    uint32_t told;   /* the ack in the last frame sealed */
    uint64_t session;
    uint64_t sealed_bytes;
    uint16_t last_size; /* of the last frame sealed, which the next one is likely to resemble */
    uint8_t worker;
    bool checksums;
};

void packer_init(struct packer *packer, const struct ring *ring, uint64_t session, uint32_t worker,
                 bool checksums);

static inline bool packer_is_open(const struct packer *packer)
{
    return packer->end != NULL;
}

/* The bytes left in the open frame. Write them at `at`, and move it on. */
static inline size_t packer_room(const struct packer *packer)
{
    return (size_t)((uintptr_t)packer->end - (uintptr_t)packer->at);
}

static inline size_t packer_frame_payload(const struct packer *packer)
{
    return packer->ring.frame_size - (size_t)FRAME_HEADER_SIZE;
}

/* For `size` bytes that are about to be written: takes back as many, some way ahead. */
static inline void packer_prefetch(const struct packer *packer, size_t size)
{
    const uint8_t *ahead = packer->at + PACKER_LOOKAHEAD;

    if (packer->last_size < PACKER_LOOKAHEAD)
        return;
    prefetch_for_store(ahead);
    for (size_t at = CACHE_LINE; at < size; at += CACHE_LINE)
        prefetch_for_store(ahead + at);
}

/* Whether packer_append() of this many bytes would succeed. */
bool packer_fits(const struct packer *packer, size_t size);

/*
 * Makes room in the open frame for size bytes, which one frame can hold, sealing and opening
 * frames as needed. False if the ring is full. ack goes into any frame that is sealed.
 */
bool packer_reserve(struct packer *packer, size_t size, uint32_t ack);

/* Appends bytes of any size, all or none. Those that span frames get frames of their own. */
bool packer_append(struct packer *packer, struct bytes bytes, uint32_t ack);

/* Completes the open frame, if there is one. Its reader sees it after packer_publish(). */
void packer_seal(struct packer *packer, uint32_t ack);

/* Gives a sealed frame its number and checksum, and returns it. */
struct bytes packer_publish(const struct packer *packer, uint32_t seq);

/* A published frame that is not acknowledged yet. */
struct bytes packer_frame(const struct packer *packer, uint32_t seq);

/* Takes the reader's word for what it is done with. False if that is past `published`. */
bool packer_take_ack(struct packer *packer, uint32_t ack, uint32_t published);

/* packer_append() for an operation of at most WIRE_MAX_OP bytes, and a reply likewise. */
bool packer_append_op(struct packer *packer, const struct wire_op *op, uint32_t ack);
bool packer_append_reply(struct packer *packer, const struct wire_reply *reply, uint32_t ack);

/*
 * How many reply frames a client may be done with, unknown to the worker, before it must say
 * so: any more, and the worker might be waiting for room.
 */
uint32_t packer_ack_threshold(const struct ring *replies);
