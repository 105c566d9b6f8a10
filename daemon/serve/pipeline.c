#include "daemon/serve/pipeline.h"

#include <stdlib.h>

#include "daemon/serve/execute.h"
#include "daemon/serve/plain_private.h"
#include "daemon/serve/rules.h"
#include "daemon/serve/sampling.h"
#include "daemon/serve/server.h"
#include "proto/wire/op_fields.h"

/*
 * A prefetch that misses the TLB cannot retire until its page walk ends, and the CPU overlaps only
 * the walks that lie within a few hundred instructions. So each stage first works out its
 * addresses, and then prefetches them in a burst with nothing in between.
 */
enum {
    BATCH_OPS = 128,        /* a batch runs once it has this many */
    BATCH_BYTES = 32 << 10, /* or this much */
    BURST = 128,            /* the most records that stage two takes at a time */
    REST_DISTANCE = 8,      /* from stage three to execution */
    EXTENT_DISTANCE = 6,    /* the same for extents, whose operations take longer */
    TIMED_BATCHES = 64,     /* one in this many is timed */
    MOST_OPS = BATCH_OPS + RING_COLLECT_SIZE / OP_HEAD_SIZE,
    /* A rule's check reads eight bytes of a key, however short the key is. */
    COPIES_SIZE = BATCH_BYTES + CACHE_LINE + RING_COLLECT_SIZE + sizeof(uint64_t)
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
    struct entry *staged; /* the first that has not had stage two */
    struct span spans[BATCH_OPS];
    struct entry entries[MOST_OPS + REST_DISTANCE];
    _Alignas(CACHE_LINE) uint8_t copies[COPIES_SIZE];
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

/*
 * Finds each operation, and hashes its key. Returns the entry after the last, or NULL if one is
 * malformed.
 */
static struct entry *split_ops(const struct store *store, struct entry *entry, const uint8_t *at,
                               const uint8_t *end)
{
    for (; at < end; entry++) {
        /* A head that reaches past the end stays within `copies`, and fails the check below. */
        uint32_t head = load_u32(at);
        uint32_t options = head >> OP_OPTIONS_SHIFT;
        struct bytes key = bytes_of(at + op_key_at(options), head >> OP_KEY_SHIFT & OP_KEY_MASK);

        entry->op = at;
        /* No branch on the kind of operation, which nothing can predict. */
        at = key.data + key.size + (load_u16(at + OP_HEAD_SIZE) & -(options & OP_VALUE));
        if (UNLIKELY(at > end || options > OP_KNOWN_OPTIONS))
            return NULL;
        store_hash_key(store, key, &entry->lookup);
    }
    return entry;
}

/*
 * Turns each operation that the user's rule forbids into OP_DENIED. Its key is blanked too, so that
 * not even the reply's timing can tell the user whether that key exists.
 */
__attribute__((noinline)) static void screen(const struct rule *rule, const struct store *store,
                                             struct entry *entry, const struct entry *end)
{
    const struct quick_rule quick = quick_rule_of(rule);

    for (; entry < end; entry++) {
        uint32_t code = entry->op[0] & OP_CODE_MASK;

        if (LIKELY(quick_rule_allows(&quick, code, entry->lookup.key)) ||
            rule_allows(rule, code, entry->lookup.key))
            continue;
        *(uint8_t *)entry->op = (uint8_t)((entry->op[0] & ~OP_CODE_MASK) | OP_DENIED);
        store_hash_key(store, bytes_of(entry->op, 0), &entry->lookup);
    }
}

static void stage_one(struct pipeline *restrict pipeline, const struct store *restrict store)
{
    const struct entry *end = pipeline->end;

    for (struct entry *entry = pipeline->entries; entry < end; entry++)
        store_find_bucket(store, &entry->lookup);
#pragma GCC unroll 8
    for (const struct entry *entry = pipeline->entries; entry < end; entry++)
        __builtin_prefetch(entry->lookup.hint);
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
    if (lane->rule)
        screen(lane->rule, partition_store(lane->worker->base.partition), pipeline->end, span->end);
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
    lane->rule = atomic_load_explicit(&lane->user->rule, memory_order_acquire);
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

/* Carried values tend to come in runs, so the next ones are prefetched while this one runs. */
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

/*
 * Stage two, for a burst from `first` on: finds each entry's record, and prefetches its start. It
 * also does stage three for those that execution will reach too soon to do it for them.
 */
static void stage_two(struct pipeline *pipeline, const struct store *restrict store,
                      struct entry *restrict first)
{
    struct entry *stop = pipeline->staged = first + MIN(BURST, pipeline->end - first);
    struct lookup *overflowed[BURST];
    const struct lookup *written[BURST];
    size_t overflows = 0;
    size_t writes = 0;

    for (struct entry *entry = first; entry < stop; entry++) {
        if (UNLIKELY(store_find_record(store, &entry->lookup))) {
            overflowed[overflows++] = &entry->lookup;
            __builtin_prefetch(entry->lookup.hint);
        }
        written[writes] = &entry->lookup;
        writes += entry->op[OP_OPTIONS_SHIFT / 8] & OP_VALUE;
    }
#pragma GCC unroll 8
    for (const struct entry *entry = first; entry < stop; entry++)
        store_prefetch_lines(entry->lookup.hint);
    for (size_t i = 0; i < writes; i++)
        __builtin_prefetch(store_accounts_of(store, written[i]));
    for (size_t i = 0; i < overflows; i++)
        store_prefetch_record(store, overflowed[i]);
    for (const struct entry *entry = first; entry < MIN(stop, first + REST_DISTANCE); entry++)
        store_prefetch_rest(&entry->lookup);
}

/*
 * Runs a span's entries up to `end`, and returns that, or the entry that stalled, or the one after
 * an entry that was deferred. The stages before it run ahead across spans.
 */
__attribute__((always_inline)) static inline struct entry *
execute_under(struct worker_private *worker, const struct lead *lead, const struct span *span,
              struct entry *entry, const struct entry *end)
{
    const struct store *store = partition_store(worker->base.partition);
    const struct entry *first = entry;
    struct pipeline *pipeline = worker->pipeline;
    struct lane_private *lane = span->lane;
    struct tally tally = {0};
    uint64_t others = 0;

    while (entry < end && lane->stall == STALL_NONE) {
        if (entry >= pipeline->staged)
            stage_two(pipeline, store, entry);
        for (const struct entry *stop = MIN(end, pipeline->staged); entry < stop; entry++) {
            if (entry[REST_DISTANCE].lookup.size_class != 0)
                store_prefetch_rest(&entry[REST_DISTANCE].lookup);
            if (LIKELY(execute_plain(worker, lead, lane, entry, &tally)))
                continue;
            lane->stall = execute_any(span, entry);
            if (lane->stall != STALL_NONE)
                break;
            others++;
            if (UNLIKELY(lane->deferring))
                stop = end = entry + 1;
        }
    }
    uint64_t plain = (uint64_t)(entry - first) - others;
    counter_add(&worker->base.counters.ops, plain);
    counter_add(&worker->base.counters.requests.put, plain - tally.hits - tally.misses);
    counter_add(&worker->base.counters.gets, tally.hits + tally.misses);
    counter_add(&worker->base.counters.hits, tally.hits);
    counter_add(&worker->base.counters.misses, tally.misses);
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

/* The slow way, for a lane that never waits: any of its replies may need a note or be deferred. */
static struct entry *execute_one_by_one(struct worker_private *worker, const struct span *span,
                                        struct entry *entry)
{
    for (; entry < span->end; entry++) {
        if (entry >= worker->pipeline->staged)
            stage_two(worker->pipeline, partition_store(worker->base.partition), entry);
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

__attribute__((noinline)) static void sample(struct worker_private *worker,
                                             const struct entry *entry, const struct entry *end)
{
    for (bool is_wanted = sampling_tend(worker); is_wanted && entry < end; entry++) {
        uint32_t code = entry->op[0] & OP_CODE_MASK;

        if (code >= OP_GET && code <= OP_INCR)
            sampling_note(worker, entry->lookup.key);
    }
}

static struct entry *execute_and_count(struct worker_private *worker, const struct span *span,
                                       struct entry *entry)
{
    uint64_t ops_before = counter_read(&worker->base.counters.ops);
    struct entry *stop = execute_span(worker, span, entry);
    uint64_t ops = counter_read(&worker->base.counters.ops) - ops_before;

    counter_add(&span->lane->ops, ops);
    counter_add(&span->lane->tally->ops, ops);
    if (UNLIKELY(!list_is_empty(&worker->samplers)))
        sample(worker, entry, stop);
    return stop;
}

static bool execute_batch(struct worker_private *worker, struct pipeline *pipeline)
{
    struct entry *entry = pipeline->entries;
    const struct span *last = &pipeline->spans[pipeline->span_count - 1];
    bool ran = false;

    for (ptrdiff_t i = 0; i < REST_DISTANCE; i++)
        pipeline->end[i].lookup.size_class = 0;
    pipeline->staged = entry;
    for (const struct span *span = pipeline->spans; span <= last; entry = span++->end) {
        struct lane_private *lane = span->lane;
        bool runs = lane->stall == STALL_NONE && !lane->broken;
        struct entry *stop = runs ? execute_and_count(worker, span, entry) : entry;

        if (LIKELY(runs && stop == span->end)) {
            uint64_t frames = span->group.last_seq - lane->executed;

            counter_add(&worker->base.counters.frames_in, frames);
            meter_in(&lane->base.holder.meter,
                     frames * FRAME_HEADER_SIZE + span->group.payload.size);
            lane->executed = span->group.last_seq;
            lane->resume_at = 0;
        } else if (runs) {
            lane->resume_at = (uint32_t)(stop->op - span->group.payload.data);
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

    stage_one(pipeline, partition_store(worker->base.partition));
    /*
     * The clocks are read after the batch was collected. With an earlier reading, a request that
     * came after a lease had ended or a key had expired could still be served.
     */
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

    /* Each lane's next frame lies on a page of its own, so these too are fetched in a burst. */
    worker->lanes_polled = 0;
    LIST_EACH (node, &worker->polled) {
        const struct lane_private *lane = CONTAINER_OF(node, struct lane_private, polled);
        const uint8_t *frame = ring_slot(&lane->base.rings.requests, lane->executed + 1);

        __builtin_prefetch(frame);
        worker->lanes_polled++;
    }
    LIST_EACH (node, &worker->polled) {
        collect_lane(pipeline, CONTAINER_OF(node, struct lane_private, polled));
        if (is_full(pipeline))
            ran |= run_batch(worker, pipeline);
    }
    if (pipeline->span_count > 0)
        ran |= run_batch(worker, pipeline);
    return ran;
}
