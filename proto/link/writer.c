#include "proto/link/writer.h"

void writer_init(struct writer *writer, const struct ring *ring, uint64_t session, uint32_t worker,
                 bool checksums)
{
    *writer = (struct writer){
        .ring = *ring, .session = session, .worker = (uint8_t)worker, .checksums = checksums};
}

static uint32_t frames_for(const struct ring *ring, size_t size)
{
    size_t payload = ring->frame_size - (size_t)FRAME_HEADER_SIZE;

    return size <= payload ? 1 : (uint32_t)((size + payload - 1) / payload);
}

bool writer_fits(const struct writer *writer, size_t size)
{
    if (writer_is_open(writer) && size <= writer_room(writer))
        return true;
    uint32_t used = writer->sealed + writer_is_open(writer) - writer->acked;
    return frames_for(&writer->ring, size) <= writer->ring.slots - used;
}

static void open_frame(struct writer *writer)
{
    uint8_t *frame = ring_slot(&writer->ring, writer->sealed + 1);

    /* Stores retire in order, so each line that is still the reader's would hold up the rest. */
    for (size_t at = CACHE_LINE; at <= WRITER_LOOKAHEAD; at += CACHE_LINE)
        prefetch_for_store(frame + at);
    writer->at = frame + FRAME_HEADER_SIZE;
    writer->end = frame + writer->ring.frame_size;
}

static void seal_as(struct writer *writer, enum frame_kind kind, uint32_t ack)
{
    uint8_t *frame = writer->end - writer->ring.frame_size;

    frame_write_fields(frame, &(struct frame_header){.ack = ack,
                                                     .size = (uint16_t)(writer->at - frame),
                                                     .kind = (uint8_t)kind,
                                                     .worker = writer->worker,
                                                     .session = writer->session});
    writer->at = writer->end = NULL;
    writer->sealed++;
    writer->told = ack;
}

void writer_seal(struct writer *writer, uint32_t ack)
{
    if (writer_is_open(writer))
        seal_as(writer, FRAME_WHOLE, ack);
}

bool writer_reserve(struct writer *writer, size_t size, uint32_t ack)
{
    if (writer_is_open(writer) && size <= writer_room(writer))
        return true;
    if (!writer_fits(writer, size))
        return false;
    writer_seal(writer, ack);
    open_frame(writer);
    return true;
}

bool writer_append(struct writer *writer, struct bytes bytes, uint32_t ack)
{
    bool spans = bytes.size > writer_frame_payload(writer);

    if (!writer_reserve(writer, bytes.size, ack))
        return false;
    for (size_t room = writer_room(writer); bytes.size > room;) {
        memcpy(writer->at, bytes.data, room);
        writer->at += room;
        bytes = bytes_of(bytes.data + room, bytes.size - room);
        seal_as(writer, FRAME_PART, ack);
        open_frame(writer);
    }
    memcpy(writer->at, bytes.data, bytes.size);
    writer->at += bytes.size;
    if (spans)
        seal_as(writer, FRAME_WHOLE, ack);
    return true;
}

static uint8_t *take(struct writer *writer, size_t size)
{
    writer->at += size;
    return writer->at - size;
}

bool writer_append_op(struct writer *writer, const struct wire_op *op, uint32_t ack)
{
    size_t size = op_size(op);

    if (size > writer_frame_payload(writer)) {
        uint8_t whole[WIRE_MAX_OP];
        op_encode(whole, op);
        return writer_append(writer, bytes_of(whole, size), ack);
    }
    if (!writer_reserve(writer, size, ack))
        return false;
    op_encode(take(writer, size), op);
    return true;
}

bool writer_append_reply(struct writer *writer, const struct wire_reply *reply, uint32_t ack)
{
    size_t size = reply_size(reply);

    if (size > writer_frame_payload(writer)) {
        uint8_t whole[WIRE_MAX_REPLY];
        reply_encode(whole, reply);
        return writer_append(writer, bytes_of(whole, size), ack);
    }
    if (!writer_reserve(writer, size, ack))
        return false;
    reply_encode(take(writer, size), reply);
    return true;
}

struct bytes writer_frame(const struct writer *writer, uint32_t seq)
{
    const uint8_t *frame = ring_slot(&writer->ring, seq);

    return bytes_of(frame, load_u16(frame + FRAME_AT_SIZE));
}

struct bytes writer_publish(const struct writer *writer, uint32_t seq)
{
    struct bytes frame = writer_frame(writer, seq);

    ring_publish(&writer->ring, seq);
    if (writer->checksums)
        store_u32(ring_slot(&writer->ring, seq) + FRAME_AT_CHECKSUM,
                  frame_checksum(frame.data, frame.size));
    return frame;
}

bool writer_take_ack(struct writer *writer, uint32_t ack, uint32_t published)
{
    if (!seq_after(ack, writer->acked))
        return true;
    if (ack - writer->acked > published - writer->acked)
        return false;
    writer->acked = ack;
    return true;
}

uint32_t writer_ack_threshold(const struct ring *replies)
{
    return MIN(replies->slots / 2, replies->slots - frames_for(replies, WIRE_MAX_REPLY) + 1);
}
