#include "daemon/serve/pipeline.h"

#include <stdlib.h>

#include "daemon/serve/execute.h"
#include "daemon/serve/server.h"

/*
 * A prefetch that misses the TLB cannot retire until its page walk ends, and the CPU overlaps only
 * the walks that lie within a few hundred instructions. So both stages prefetch in bursts: long
 * enough to keep the page walkers busy, and short enough to overlap with the work that follows.
 */
enum { BURST = 8 };

enum {
    BATCH_OPS = 128,        /* a batch runs once it has this many */
    BATCH_BYTES = 16 << 10, /* or this much */
    STAGE_DISTANCE = 16,    /* the least from stage two to execution: one trip to memory */
    EXTENT_DISTANCE = 6,    /* the same for extents, whose operations take longer */
    TIMED_BATCHES = 64,     /* one in this many is timed */
    MOST_OPS = BATCH_OPS + RING_COLLECT_SIZE / OP_HEAD_SIZE,
    WITHOUT_KEY_SIZE = ~(OP_KEY_MASK << OP_KEY_SHIFT)
};

struct entry {
    struct lookup lookup;
    const uint8_t *op;
};

/* One group of one lane's frames. */
struct span {
    struct lane_private *lane;
    struct group group;
    struct entry *end;
};

struct pipeline {
    size_t used;
    uint32_t span_count;
    uint32_t batches;
    struct entry *end;
    struct entry *staged;     /* the first that has not had stage two */
    struct entry *overflowed; /* needs stage two again; or lies past all entries */
    struct span spans[BATCH_OPS];
    struct entry entries[MOST_OPS];
    _Alignas(CACHE_LINE) uint8_t copies[BATCH_BYTES + CACHE_LINE + RING_COLLECT_SIZE];
};

struct pipeline *pipeline_open(void)
{
    struct pipeline *pipeline = aligned_alloc(CACHE_LINE, sizeof *pipeline);

    /* The rest is first touched by the worker, which puts it on its NUMA node. */
    if (pipeline) {
        memset(pipeline, 0, offsetof(struct pipeline, spans));
        pipeline->end = pipeline->entries;
    }
    return pipeline;
}

static inline void prefetch_buckets(const struct entry *entry, ptrdiff_t count)
{
#pragma GCC unroll 8
    for (ptrdiff_t i = 0; i < count; i++)
        __builtin_prefetch(entry[i].lookup.hint);
}

/*
 * Stage one: finds each operation and its key, and prefetches its bucket. Returns the entry after
 * the last, or NULL if one is malformed.
 */
static struct entry *split_ops(const struct store *store, struct entry *entry, const uint8_t *at,
                               const uint8_t *end)
{
    const struct entry *burst = entry;

    for (; at < end; entry++) {
        if (entry == burst + BURST) {
            prefetch_buckets(burst, BURST);
            burst = entry;
        }
        /* A head that reaches past the end stays within `copies`, and fails the check below. */
        uint32_t head = load_u32(at);
        struct bytes key;

        entry->op = at;
        if (LIKELY(head >> OP_OPTIONS_SHIFT <= OP_VALUE)) {
            /* No branch on the kind of operation, which nothing can predict. */
            size_t has_value = head >> OP_OPTIONS_SHIFT;
            key = bytes_of(at + OP_HEAD_SIZE + has_value * sizeof(uint16_t),
                           head >> OP_KEY_SHIFT & OP_KEY_MASK);
            at = key.data + key.size + (load_u16(at + OP_HEAD_SIZE) & -has_value);
        } else {
            struct wire_op op;
            size_t size = op_decode(bytes_of(at, (size_t)(end - at)), &op);
            if (size == 0)
                return NULL;
            key = op.key;
            at += size;
        }
        if (UNLIKELY(at > end))
            return NULL;
        store_find_bucket(store, key, &entry->lookup);
    }
    prefetch_buckets(burst, entry - burst);
    return entry;
}

static bool is_full(const struct pipeline *pipeline)
{
    return pipeline->end - pipeline->entries >= BATCH_OPS || pipeline->used >= BATCH_BYTES ||
           pipeline->span_count == BATCH_OPS;
}

/* Adds the group that starts at *seq to the batch, if it is there, and moves *seq past it. */
static bool collect_group(struct pipeline *pipeline, struct lane_private *lane, uint32_t *seq)
{
    struct span *span = &pipeline->spans[pipeline->span_count];
    enum status status =
        ring_collect(&lane->base.rings.requests, *seq, lane->session_id, lane->link->lossy,
                     pipeline->copies + pipeline->used, &span->group);
    if (status == STATUS_AGAIN)
        return false;

    const struct bytes *payload = &span->group.payload;
    size_t skipped = *seq == lane->executed + 1 ? lane->resume_at : 0;
    span->end = status == STATUS_OK && skipped <= payload->size
                    ? split_ops(partition_store(lane->worker->base.partition), pipeline->end,
                                payload->data + skipped, payload->data + payload->size)
                    : NULL;
    if (!span->end) {
        lane_break(lane, "it sent a malformed frame");
        return false;
    }
    lane_take_ack(lane, span->group.ack);
    span->lane = lane;
    pipeline->end = span->end;
    pipeline->used += ROUND_UP(FRAME_HEADER_SIZE + payload->size, CACHE_LINE);
    pipeline->span_count++;
    *seq = span->group.last_seq + 1;
    return true;
}

static void collect_lane(struct pipeline *pipeline, struct lane_private *lane)
{
    bool stalled = lane->stall != STALL_NONE;

    lane->stall = STALL_NONE;
    lane->listed = false;
    if (UNLIKELY(stalled) && lane->base.rings.signals)
        lane_take_ack(lane,
                      atomic_load_explicit(&lane->base.rings.signals->ack, memory_order_acquire));

    /* A lane that has just stalled is likely to again, so it does not get to fill the batch. */
    const struct ring *ring = &lane->base.rings.requests;
    for (uint32_t seq = lane->executed + 1; ring_has(ring, seq) && !lane->halted;) {
        if (is_full(pipeline)) {
            ring_prefetch(ring, seq);
            break;
        }
        if (!collect_group(pipeline, lane, &seq) || stalled)
            break;
    }
}

static inline bool has_room(struct lane_private *lane, size_t size)
{
    struct packer *replies = &lane->replies;

    return LIKELY(size <= packer_room(replies)) ||
           (size <= packer_frame_payload(replies) && packer_reserve(replies, size, lane->executed));
}

/* Returns where its value goes. The frame must have room. */
static inline uint8_t *write_plain_reply(struct packer *replies, enum status status,
                                         uint64_t version, uint32_t value_size)
{
    uint8_t *at = replies->at;

    prefetch_for_store(at + PACKER_LOOKAHEAD);
    replies->at = at + PLAIN_REPLY_SIZE + value_size;
    store_u32(at, reply_head(status, REPLY_VERSION, value_size));
    store_u64(at + REPLY_HEAD_SIZE, version);
    return at + PLAIN_REPLY_SIZE;
}

__attribute__((always_inline)) static inline bool get_plain(struct worker_private *worker,
                                                            const struct lead *lead,
                                                            struct lane_private *lane,
                                                            const struct entry *entry)
{
    struct item item;

    if (UNLIKELY(partition_peek_under(worker->base.partition, lead, &entry->lookup, &item) !=
                     STATUS_OK ||
                 !has_room(lane, (size_t)PLAIN_REPLY_SIZE + item.size)))
        return false;
    copy_small(write_plain_reply(&lane->replies, STATUS_OK, item.version, item.size), item.value,
               item.size);
    partition_note_use(worker->base.partition, &item);
    return true;
}

__attribute__((always_inline)) static inline bool put_plain(struct worker_private *worker,
                                                            const struct lead *lead,
                                                            struct lane_private *lane,
                                                            const struct entry *entry)
{
    struct item item = {.value = entry->lookup.key.data + entry->lookup.key.size,
                        .size = load_u16(entry->op + OP_HEAD_SIZE)};

    if (UNLIKELY(item.size > WIRE_MAX_INLINE || packer_room(&lane->replies) < PLAIN_REPLY_SIZE))
        return false;
    enum status status = partition_put_under(worker->base.partition, lead, &entry->lookup,
                                             (struct store_rules){0}, &item);
    if (UNLIKELY(status == STATUS_AGAIN))
        return false;
    write_plain_reply(&lane->replies, status, item.version, 0);
    return true;
}

/* The two plainest operations, without decoding. False leaves the entry to execute_op(). */
__attribute__((always_inline)) static inline bool
execute_plain(struct worker_private *worker, const struct lead *lead, struct lane_private *lane,
              const struct entry *entry, uint64_t *hits)
{
    uint32_t kind = load_u32(entry->op) & (uint32_t)WITHOUT_KEY_SIZE;

    if (UNLIKELY(kind != op_head(OP_GET, 0, 0)))
        return kind == op_head(OP_PUT, 0, OP_VALUE) && put_plain(worker, lead, lane, entry);
    if (UNLIKELY(!get_plain(worker, lead, lane, entry)))
        return false;
    ++*hits;
    return true;
}

/* One carried value mostly comes among others, whose extents are then fetched while it runs. */
static void prefetch_extents(const struct worker_private *worker, const struct entry *entry)
{
    const struct store *store = partition_store(worker->base.partition);
    ptrdiff_t left = worker->pipeline->end - entry;

    for (ptrdiff_t i = 0; i < MIN(left, EXTENT_DISTANCE); i++)
        store_prefetch_extent(store, &entry[i].lookup);
    if (left > 1 && (load_u32(entry[1].op) & OP_CODE_MASK) == OP_GET)
        store_prefetch_value(store, &entry[1].lookup);
}

__attribute__((noinline)) static enum stall execute_any(const struct span *span,
                                                        const struct entry *entry)
{
    const uint8_t *end = span->group.payload.data + span->group.payload.size;
    struct wire_op op;

    op_decode(bytes_of(entry->op, (size_t)(end - entry->op)), &op);
    if (op.options & OP_CARRY)
        prefetch_extents(span->lane->worker, entry);
    return execute_op(span->lane, &op, &entry->lookup,
                      entry + 1 == span->end ? span->group.last_seq : span->lane->executed);
}

static inline void stage_two(struct pipeline *pipeline, const struct store *store, ptrdiff_t count)
{
    struct entry *entry = pipeline->staged;
    struct entry *stop = entry + MIN(count, pipeline->end - entry);

    pipeline->staged = stop;
    for (; entry < stop; entry++) {
        if (UNLIKELY(store_prefetch_record(store, &entry->lookup)))
            pipeline->overflowed = entry;
    }
}

static void repeat_stage_two(struct pipeline *pipeline, const struct store *store)
{
    store_prefetch_record(store, &pipeline->overflowed->lookup);
    pipeline->overflowed = pipeline->entries + MOST_OPS;
}

/*
 * Stage two runs ahead of execution, across spans, so that the CPU works while
 * memory does. Runs a span's entries up to `end`, and returns that, or the entry that stalled,
 * or the one after an entry that was deferred.
 */
__attribute__((always_inline)) static inline struct entry *
execute_under(struct worker_private *worker, const struct lead *lead, const struct span *span,
              struct entry *entry, const struct entry *end)
{
    const struct store *store = partition_store(worker->base.partition);
    const struct entry *first = entry;
    struct pipeline *pipeline = worker->pipeline;
    struct lane_private *lane = span->lane;
    uint64_t hits = 0;
    uint64_t others = 0;

    while (entry < end && lane->stall == STALL_NONE) {
        const struct entry *stop = entry + MIN(BURST, end - entry);

        if (UNLIKELY(pipeline->overflowed - stop < BURST))
            repeat_stage_two(pipeline, store);
        stage_two(pipeline, store, stop - entry);
        for (; entry < stop; entry++) {
            if (LIKELY(execute_plain(worker, lead, lane, entry, &hits)))
                continue;
            lane->stall = execute_any(span, entry);
            if (lane->stall != STALL_NONE)
                break;
            others++;
            if (UNLIKELY(lane->deferring))
                stop = end = entry + 1;
        }
    }
    counter_add(&worker->base.counters.ops, (uint64_t)(entry - first) - others);
    counter_add(&worker->base.counters.gets, hits);
    counter_add(&worker->base.counters.hits, hits);
    return entry;
}

/* The loop is compiled twice, so that a node outside a managed cluster pays nothing for one. */
__attribute__((noinline, nonnull)) static struct entry *
execute_led(struct worker_private *worker, const struct lead *lead, const struct span *span,
            struct entry *entry, const struct entry *end)
{
    return execute_under(worker, lead, span, entry, end);
}

static struct entry *execute_entries(struct worker_private *worker, const struct span *span,
                                     struct entry *entry, const struct entry *end)
{
    const struct lead *lead = partition_lead(worker->base.partition);

    return lead ? execute_led(worker, lead, span, entry, end)
                : execute_under(worker, NULL, span, entry, end);
}

/* For a lane that never waits, whose every reply may need a note or be deferred. */
static struct entry *execute_one_by_one(struct worker_private *worker, const struct span *span,
                                        struct entry *entry)
{
    for (; entry < span->end; entry++) {
        stage_two(worker->pipeline, partition_store(worker->base.partition), 1);
        span->lane->stall = execute_any(span, entry);
        if (span->lane->stall != STALL_NONE)
            break;
    }
    return entry;
}

/* The first entry from here whose reply may have to wait for a change to settle. */
static struct entry *first_to_wait(const struct partition *partition, struct entry *entry,
                                   const struct entry *end, uint64_t settled)
{
    bool all_settled = settled >= partition_mark(partition);

    while (entry < end && !execute_may_see_news(load_u32(entry->op) & OP_CODE_MASK) &&
           (all_settled || partition_mark_of(partition, &entry->lookup, settled) <= settled))
        entry++;
    return entry;
}

/*
 * Runs a span while replies wait for changes to settle, and notes the mark that these must wait
 * for. Replies leave in whole frames, so those that need not wait are sent off first.
 */
static struct entry *execute_and_mark(struct worker_private *worker, const struct span *span,
                                      struct entry *entry)
{
    const struct partition *partition = worker->base.partition;
    struct lane_private *lane = span->lane;
    uint64_t settled = partition_settled(partition);
    uint64_t mark_before = partition_mark(partition);

    if (lane->mark <= settled) {
        entry = execute_entries(worker, span, entry,
                                first_to_wait(partition, entry, span->end, settled));
        if (entry == span->end || lane->stall != STALL_NONE)
            return entry;
        if (packer_is_open(&lane->replies))
            lane_flush(lane);
    }

    struct entry *stop = execute_entries(worker, span, entry, span->end);
    if (lane->from_member)
        return stop;
    if (partition_mark(partition) != mark_before)
        lane->mark = partition_mark(partition);
    for (; entry < stop && lane->mark < mark_before; entry++) {
        uint64_t mark = partition_mark_of(partition, &entry->lookup, settled);

        lane->mark = MAX(lane->mark, mark);
    }
    return stop;
}

static struct entry *execute_span(struct worker_private *worker, const struct span *span,
                                  struct entry *entry)
{
    struct lane_private *lane = span->lane;
    bool replies_wait = partition_replies_wait(worker->base.partition);

    if (UNLIKELY(replies_wait)) {
        struct lead *lead = partition_lead(worker->base.partition);

        if (lead)
            lead->caller_epoch = lane->epoch;
        if (lane->from_member)
            return execute_entries(worker, span, entry, span->end);
        if (!lane_never_waits(lane))
            return execute_and_mark(worker, span, entry);
    }
    if (LIKELY(!replies_wait && !lane->deferring))
        entry = execute_entries(worker, span, entry, span->end);
    return LIKELY(entry == span->end) || lane->stall != STALL_NONE
               ? entry
               : execute_one_by_one(worker, span, entry);
}

/* Brings stage two to where execute_entries() expects it for an entry. */
static void prime(struct pipeline *pipeline, const struct store *store, struct entry *entry)
{
    pipeline->overflowed = pipeline->entries + MOST_OPS;
    pipeline->staged = entry;
    stage_two(pipeline, store, STAGE_DISTANCE);
}

static bool execute_batch(struct worker_private *worker, struct pipeline *pipeline)
{
    struct entry *entry = pipeline->entries;
    const struct span *last = &pipeline->spans[pipeline->span_count - 1];
    bool ran = false;

    prime(pipeline, partition_store(worker->base.partition), entry);
    for (const struct span *span = pipeline->spans; span <= last; entry = span++->end) {
        struct lane_private *lane = span->lane;
        bool runs = lane->stall == STALL_NONE && !lane->broken;
        struct entry *stop = runs ? execute_span(worker, span, entry) : entry;

        if (LIKELY(runs && stop == span->end)) {
            counter_add(&worker->base.counters.frames_in, span->group.last_seq - lane->executed);
            lane->executed = span->group.last_seq;
            lane->resume_at = 0;
        } else {
            if (runs)
                lane->resume_at = (uint32_t)(stop->op - span->group.payload.data);
            prime(pipeline, partition_store(worker->base.partition), span->end);
        }
        if (stop > entry && lane->stall == STALL_NONE)
            lane->stalled_since_ns = 0;
        /* A client that reads the ring itself can start on these replies at once. */
        if (span == last || span[1].lane != lane || !lane->link->send_reply)
            lane_flush(lane);
        if (stop > entry || (runs && stop == span->end)) {
            lane_activate(lane);
            ran = true;
        }
    }
    return ran;
}

static bool run_batch(struct worker_private *worker, struct pipeline *pipeline)
{
    uint64_t (*now_ns)(void) = worker->base.server->config.now_ns;
    bool timed = pipeline->batches++ % TIMED_BATCHES == 0;
    uint64_t start_ns = timed ? now_ns() : 0;
    struct lead *lead = partition_lead(worker->base.partition);

    /* Only now, so that no request in the batch can have come after a lease's end or an expiry. */
    if (lead) {
        lead->ops->check_leases(lead);
        worker_set_unix_ms(&worker->base, worker->base.server->config.unix_ms());
    }

    bool ran = execute_batch(worker, pipeline);
    if (timed)
        histogram_add(&worker->base.counters.batch_time, now_ns() - start_ns);
    pipeline->used = 0;
    pipeline->span_count = 0;
    pipeline->end = pipeline->entries;
    return ran;
}

bool pipeline_run(struct worker_private *worker)
{
    struct pipeline *pipeline = worker->pipeline;
    bool ran = false;

    LIST_EACH (node, &worker->polled) {
        collect_lane(pipeline, CONTAINER_OF(node, struct lane_private, polled));
        if (is_full(pipeline))
            ran |= run_batch(worker, pipeline);
    }
    if (pipeline->span_count > 0)
        ran |= run_batch(worker, pipeline);
    return ran;
}
