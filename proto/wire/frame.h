/* The header that starts every frame, on every link and in both directions. */
#pragma once

#include "proto/base/bytes.h"
#include "proto/base/limits.h"

enum {
    FRAME_AT_CHECKSUM = 0, /* u32 over all that follows it; only in requests on a lossy link */
    FRAME_AT_ATTACHED = 0, /* in its place on TCP, the bytes of values that follow a reply frame */
    FRAME_AT_SEQ = 4,      /* u32, from 1 in each lane and direction */
    FRAME_AT_ACK = 8,      /* u32: the last frame of the other direction that is done with */
    FRAME_AT_SIZE = 12,    /* u16, with the header */
    FRAME_AT_KIND = 14,    /* u8 */
    FRAME_AT_WORKER = 15,  /* u8 */
    FRAME_AT_SESSION = 16, /* u64 */
    FRAME_HEADER_SIZE = 24
};

enum frame_kind {
    FRAME_WHOLE = 1,  /* its payload ends with the end of an operation or reply */
    FRAME_PART = 2,   /* its payload goes on in the next frame */
    FRAME_WAKE = 3,   /* a header alone: poll this lane, and take this ack */
    FRAME_RESEND = 4, /* the same, and send the replies after ack again */
    /* TCP carries in frames what other links have their own means for. */
    FRAME_CONTROL = 5,
    FRAME_PUSH = 6,
    FRAME_PULL = 7,
    FRAME_INBOX = 8
};

struct frame_header {
    uint32_t seq;
    uint32_t ack;
    uint16_t size;
    uint8_t kind;
    uint8_t worker;
    uint64_t session;
};

static inline struct frame_header frame_read_header(const uint8_t *frame)
{
    return (struct frame_header){
        .seq = load_u32(frame + FRAME_AT_SEQ),
        .ack = load_u32(frame + FRAME_AT_ACK),
        .size = load_u16(frame + FRAME_AT_SIZE),
        .kind = frame[FRAME_AT_KIND],
        .worker = frame[FRAME_AT_WORKER],
        .session = load_u64(frame + FRAME_AT_SESSION),
    };
}

/* Writes all but checksum and seq, which a ring's reader polls and so must come last. */
static inline void frame_write_fields(uint8_t *frame, const struct frame_header *header)
{
    store_u32(frame + FRAME_AT_ACK, header->ack);
    store_u16(frame + FRAME_AT_SIZE, header->size);
    frame[FRAME_AT_KIND] = header->kind;
    frame[FRAME_AT_WORKER] = header->worker;
    store_u64(frame + FRAME_AT_SESSION, header->session);
}

/* For a frame that lies in no ring. */
static inline void frame_write_header(uint8_t *frame, const struct frame_header *header)
{
    store_u32(frame + FRAME_AT_CHECKSUM, 0);
    store_u32(frame + FRAME_AT_SEQ, header->seq);
    frame_write_fields(frame, header);
}

uint32_t frame_checksum(const uint8_t *frame, size_t size);

/* Whether sequence number a comes after b. They wrap. */
static inline bool seq_after(uint32_t a, uint32_t b)
{
    return (int32_t)(a - b) > 0;
}
