#include "proto/link/packer.h"

void packer_init(struct packer *packer, const struct ring *ring, uint64_t session, uint32_t worker,
                 bool checksums)
{
    *packer = (struct packer){
        .ring = *ring, .session = session, .worker = (uint8_t)worker, .checksums = checksums};
}

static uint32_t frames_for(const struct ring *ring, size_t size)
{
    size_t payload = ring->frame_size - (size_t)FRAME_HEADER_SIZE;

    return size <= payload ? 1 : (uint32_t)((size + payload - 1) / payload);
}

bool packer_fits(const struct packer *packer, size_t size)
{
    if (packer_is_open(packer) && size <= packer_room(packer))
        return true;
    uint32_t used = packer->sealed + packer_is_open(packer) - packer->acked;
    return frames_for(&packer->ring, size) <= packer->ring.slots - used;
}

static void open_frame(struct packer *packer)
{
    uint8_t *frame = ring_slot(&packer->ring, packer->sealed + 1);

    /* Stores retire in order, so each line that is still the reader's would hold up the rest. */
    for (size_t at = CACHE_LINE; at < MIN(packer->last_size, (size_t)PACKER_LOOKAHEAD);
         at += CACHE_LINE)
        prefetch_for_store(frame + at);
    packer->at = frame + FRAME_HEADER_SIZE;
    packer->end = frame + packer->ring.frame_size;
}

static void seal_as(struct packer *packer, enum frame_kind kind, uint32_t ack)
{
    uint8_t *frame = packer->end - packer->ring.frame_size;

    frame_write_fields(frame, &(struct frame_header){.ack = ack,
                                                     .size = (uint16_t)(packer->at - frame),
                                                     .kind = (uint8_t)kind,
                                                     .worker = packer->worker,
                                                     .session = packer->session});
    packer->last_size = (uint16_t)(packer->at - frame);
    packer->sealed_bytes += packer->last_size;
    packer->at = packer->end = NULL;
    packer->sealed++;
    packer->told = ack;
}

void packer_seal(struct packer *packer, uint32_t ack)
{
    if (packer_is_open(packer))
        seal_as(packer, FRAME_WHOLE, ack);
}

bool packer_reserve(struct packer *packer, size_t size, uint32_t ack)
{
    if (packer_is_open(packer) && size <= packer_room(packer))
        return true;
    if (!packer_fits(packer, size))
        return false;
    packer_seal(packer, ack);
    open_frame(packer);
    return true;
}

static void write_across_frames(struct packer *packer, struct bytes bytes, uint32_t ack)
{
    for (size_t room; bytes.size > (room = packer_room(packer));) {
        memcpy(packer->at, bytes.data, room);
        packer->at += room;
        bytes = bytes_of(bytes.data + room, bytes.size - room);
        seal_as(packer, FRAME_PART, ack);
        open_frame(packer);
    }
    copy_small(packer->at, bytes.data, bytes.size);
    packer->at += bytes.size;
}

static bool append_both(struct packer *packer, struct bytes front, struct bytes rest, uint32_t ack)
{
    if (!packer_reserve(packer, front.size + rest.size, ack))
        return false;
    write_across_frames(packer, front, ack);
    write_across_frames(packer, rest, ack);
    if (front.size + rest.size > packer_frame_payload(packer))
        seal_as(packer, FRAME_WHOLE, ack);
    return true;
}

bool packer_append(struct packer *packer, struct bytes bytes, uint32_t ack)
{
    return append_both(packer, bytes, bytes_of(NULL, 0), ack);
}

static uint8_t *take(struct packer *packer, size_t size)
{
    packer->at += size;
    return packer->at - size;
}

bool packer_append_op(struct packer *packer, const struct wire_op *op, uint32_t ack)
{
    size_t size = op_size(op);

    if (size > packer_frame_payload(packer)) {
        uint8_t front[WIRE_MAX_OP];
        size_t front_size = op_encode_front(front, op);
        return append_both(packer, bytes_of(front, front_size),
                           bytes_of(op->value.data, size - front_size), ack);
    }
    if (!packer_reserve(packer, size, ack))
        return false;
    op_encode(take(packer, size), op);
    return true;
}

bool packer_append_reply(struct packer *packer, const struct wire_reply *reply, uint32_t ack)
{
    size_t size = reply_size(reply);

    if (size > packer_frame_payload(packer)) {
        uint8_t front[WIRE_MAX_REPLY - WIRE_MAX_INLINE];
        return append_both(packer, bytes_of(front, reply_encode_front(front, reply)),
                           reply->payload, ack);
    }
    if (!packer_reserve(packer, size, ack))
        return false;
    reply_encode(take(packer, size), reply);
    return true;
}

struct bytes packer_frame(const struct packer *packer, uint32_t seq)
{
    const uint8_t *frame = ring_slot(&packer->ring, seq);

    return bytes_of(frame, load_u16(frame + FRAME_AT_SIZE));
}

struct bytes packer_publish(const struct packer *packer, uint32_t seq)
{
    struct bytes frame = packer_frame(packer, seq);

    ring_publish(&packer->ring, seq);
    if (packer->checksums)
        store_u32(ring_slot(&packer->ring, seq) + FRAME_AT_CHECKSUM,
                  frame_checksum(frame.data, frame.size));
    return frame;
}

bool packer_take_ack(struct packer *packer, uint32_t ack, uint32_t published)
{
    if (!seq_after(ack, packer->acked))
        return true;
    if (ack - packer->acked > published - packer->acked)
        return false;
    packer->acked = ack;
    return true;
}

uint32_t packer_ack_threshold(const struct ring *replies)
{
    return MIN(replies->slots / 2, replies->slots - frames_for(replies, WIRE_MAX_REPLY) + 1);
}
