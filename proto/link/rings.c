#include "proto/link/rings.h"

#include <stdlib.h>

bool ring_deliver(const struct ring *ring, uint32_t done, struct bytes frame)
{
    if (frame.size < FRAME_HEADER_SIZE || frame.size > ring->frame_size)
        return false;
    struct frame_header header = frame_read_header(frame.data);
    if (header.size != frame.size || header.seq - done - 1 >= ring->slots ||
        ring_has(ring, header.seq))
        return false;
    memcpy(ring_slot(ring, header.seq) + FRAME_AT_ACK, frame.data + FRAME_AT_ACK,
           frame.size - FRAME_AT_ACK);
    ring_publish(ring, header.seq);
    return true;
}

static enum status copy_frame(const struct ring *ring, uint32_t seq, uint64_t session,
                              bool checksums, uint8_t *copy, struct frame_header *header)
{
    /* A WRITE's bytes land in any order, so with checksums a wrong frame is just not whole yet. */
    enum status wrong = checksums ? STATUS_AGAIN : STATUS_PROTOCOL;
    const uint8_t *frame = ring_slot(ring, seq);

    if (!ring_has(ring, seq))
        return STATUS_AGAIN;
    size_t size = le16toh(*(const volatile uint16_t *)(const void *)(frame + FRAME_AT_SIZE));
    if (size < FRAME_HEADER_SIZE || size > ring->frame_size)
        return wrong;
    memcpy(copy, frame, size);
    /* Keeps the compiler from reading the ring again in place of the copy. */
    atomic_signal_fence(memory_order_seq_cst);

    *header = frame_read_header(copy);
    if (header->seq != seq || header->size != size || header->session != session)
        return wrong;
    if (checksums && load_u32(copy + FRAME_AT_CHECKSUM) != frame_checksum(copy, size))
        return wrong;
    if (header->kind == FRAME_WHOLE || (header->kind == FRAME_PART && size == ring->frame_size))
        return STATUS_OK;
    return STATUS_PROTOCOL;
}

enum status ring_collect(const struct ring *ring, uint32_t seq, uint64_t session, bool checksums,
                         uint8_t *copy, struct group *group)
{
    struct frame_header header;
    enum status status = copy_frame(ring, seq, session, checksums, copy, &header);
    if (status != STATUS_OK)
        return status;

    size_t used = header.size;
    while (header.kind == FRAME_PART) {
        if (used >= FRAME_HEADER_SIZE + WIRE_MAX_OP)
            return STATUS_PROTOCOL;
        /* The payload goes straight to its place, so the header covers some that came before. */
        uint8_t *frame = copy + used - FRAME_HEADER_SIZE;
        uint8_t covered[FRAME_HEADER_SIZE];

        memcpy(covered, frame, sizeof covered);
        status = copy_frame(ring, ++seq, session, checksums, frame, &header);
        if (status != STATUS_OK)
            return status;
        memcpy(frame, covered, sizeof covered);
        used += header.size - (size_t)FRAME_HEADER_SIZE;
    }
    *group = (struct group){bytes_of(copy + FRAME_HEADER_SIZE, used - FRAME_HEADER_SIZE), seq,
                            header.ack};
    return STATUS_OK;
}

void *rings_allocate(struct rings *rings)
{
    size_t size =
        sizeof *rings->signals + ring_bytes(&rings->requests) + ring_bytes(&rings->replies);
    /* Unlike aligned_alloc() and memset(), calloc() leaves fresh pages untouched. */
    uint8_t *memory = calloc(1, size + CACHE_LINE);

    if (memory) {
        uint8_t *start = memory + (-(uintptr_t)memory & (CACHE_LINE - 1));
        rings->signals = (struct lane_signals *)(void *)start;
        rings->requests.base = start + sizeof *rings->signals;
        rings->replies.base = rings->requests.base + ring_bytes(&rings->requests);
    }
    return memory;
}
