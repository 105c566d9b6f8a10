/*
 * The quick way to run a plain operation, which is a get or a put of a small value with no
 * condition. All of it is inlined into the loop in pipeline.c.
 */
#pragma once

#include "daemon/serve/execute.h"
#include "proto/wire/op_fields.h"

enum { WITHOUT_KEY_SIZE = ~(OP_KEY_MASK << OP_KEY_SHIFT) };

/* One operation of a batch. `op` points at its bytes, in the worker's own copy of the frame. */
struct entry {
    struct lookup lookup;
    const uint8_t *op;
};

/* Plain gets are counted here, and added to the worker's counters once for many. */
struct tally {
    uint64_t hits;
    uint64_t misses;
};

static inline bool has_room(struct lane_private *lane, size_t size)
{
    struct packer *replies = &lane->replies;

    return LIKELY(size <= packer_room(replies)) || lane_open_frame(lane, size);
}

/* Writes a reply's head, and returns where its value goes. The frame must have room. */
static inline uint8_t *write_plain_reply(struct packer *replies, enum status status,
                                         uint64_t version, uint32_t value_size)
{
    uint8_t *at = replies->at;

    packer_prefetch(replies, PLAIN_REPLY_SIZE + value_size);
    replies->at = at + PLAIN_REPLY_SIZE + value_size;
    store_u32(at, reply_head(status, REPLY_VERSION, value_size));
    store_u64(at + REPLY_HEAD_SIZE, version);
    return at + PLAIN_REPLY_SIZE;
}

__attribute__((always_inline)) static inline bool
get_plain(struct worker_private *worker, const struct lead *lead, struct lane_private *lane,
          const struct entry *entry, struct tally *tally)
{
    struct item item;
    uint64_t mark = lead ? lead->mark : 0;
    enum status status = partition_peek_under(worker->base.partition, lead, &entry->lookup, &item);

    if (status != STATUS_OK) {
        /* Under a lead, a miss may have sent a removal, which its reply must then wait for. */
        if (status != STATUS_NOT_FOUND || (lead && lead->mark != mark) ||
            !has_room(lane, REPLY_HEAD_SIZE))
            return false;
        store_u32(lane->replies.at, reply_head(STATUS_NOT_FOUND, 0, 0));
        lane->replies.at += REPLY_HEAD_SIZE;
        tally->misses++;
        return true;
    }
    if (UNLIKELY(!has_room(lane, (size_t)PLAIN_REPLY_SIZE + item.size)))
        return false;
    tally->hits++;
    copy_small(write_plain_reply(&lane->replies, STATUS_OK, item.version, item.size), item.value,
               item.size);
    partition_note_use(worker->base.partition, &item);
    return true;
}

__attribute__((always_inline)) static inline bool
put_plain(struct worker_private *worker, const struct lead *lead, struct lane_private *lane,
          const struct entry *entry, uint32_t options)
{
    struct wire_op op;

    op_decode_fields(entry->op, options, &op);
    op.value.data = entry->lookup.key.data + entry->lookup.key.size;

    struct item item = execute_item_of(&op, worker->base.unix_ms);
    bool opens_frame = packer_room(&lane->replies) < PLAIN_REPLY_SIZE;
    if (UNLIKELY(item.size > WIRE_MAX_INLINE ||
                 (opens_frame && !packer_fits(&lane->replies, PLAIN_REPLY_SIZE))))
        return false;
    enum status status = partition_put_under(worker->base.partition, lead, &entry->lookup,
                                             (struct store_rules){0}, &item);
    if (UNLIKELY(status == STATUS_AGAIN))
        return false;
    /*
     * The frame is opened only after the put has run. If a put that has to wait sent a frame, its
     * client would take that for progress.
     */
    if (UNLIKELY(opens_frame))
        lane_open_frame(lane, PLAIN_REPLY_SIZE);
    write_plain_reply(&lane->replies, status, item.version, 0);
    return true;
}

/* Returns false if the entry is not plain or cannot run at once. execute_op() must then run it. */
__attribute__((always_inline)) static inline bool
execute_plain(struct worker_private *worker, const struct lead *lead, struct lane_private *lane,
              const struct entry *entry, struct tally *tally)
{
    uint32_t kind = load_u32(entry->op) & (uint32_t)WITHOUT_KEY_SIZE;

    if (LIKELY(kind == op_head(OP_GET, 0, 0)))
        return get_plain(worker, lead, lane, entry, tally);
    if (kind == op_head(OP_PUT, 0, OP_VALUE))
        return put_plain(worker, lead, lane, entry, OP_VALUE);
    return (kind & ~op_head(0, 0, OP_PLAIN_PUT & ~OP_VALUE)) == op_head(OP_PUT, 0, OP_VALUE) &&
           put_plain(worker, lead, lane, entry, kind >> OP_OPTIONS_SHIFT & OP_PLAIN_PUT);
}
