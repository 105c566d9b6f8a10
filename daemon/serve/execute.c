#include "daemon/serve/execute.h"

#include "client/lib/include/kvd.h"
#include "daemon/bulk/carry.h"
#include "daemon/bulk/holds.h"
#include "daemon/serve/client_list.h"
#include "daemon/serve/deferral.h"
#include "daemon/serve/listing.h"
#include "daemon/serve/managed.h"
#include "daemon/serve/rules.h"
#include "daemon/serve/sampling.h"
#include "proto/base/clock.h"

_Static_assert((int)STORE_MAX_SMALL == (int)WIRE_MAX_INLINE, "a value is inline or in an extent");
_Static_assert(STORE_MAX_LEASE_MS == KVD_MAX_LEASE_MS, "the store gives what the library promises");

enum { BARE_REPLY_SIZE = WIRE_MAX_REPLY - WIRE_MAX_INLINE };

/* A lane that never waits still allows the store this long to make room, which is mostly enough. */
#define PATIENCE_NS NS_PER_MS

struct request {
    struct lane_private *lane;
    struct worker_private *worker;
    struct partition *partition;
    const struct wire_op *op;
    const struct lookup *lookup;
    struct wire_reply reply;
    struct item found; /* by a get or a stat */
};

static bool has(const struct request *request, uint32_t option)
{
    return (request->op->options & option) != 0;
}

static struct store_rules rules_of(const struct request *request)
{
    return (struct store_rules){.bits = (has(request, OP_IF_ABSENT) ? STORE_IF_ABSENT : 0U) |
                                        (has(request, OP_IF_PRESENT) ? STORE_IF_PRESENT : 0U) |
                                        (has(request, OP_IF_VERSION) ? STORE_IF_VERSION : 0U) |
                                        (has(request, OP_KEEP_EXPIRY) ? STORE_KEEP_EXPIRY : 0U),
                                .if_version = request->op->if_version};
}

static struct item item_of(const struct request *request)
{
    return execute_item_of(request->op, request->worker->base.unix_ms);
}

static enum status describe(struct request *request, enum status status, const struct item *item)
{
    struct wire_reply *reply = &request->reply;

    if (status != STATUS_OK)
        return status;
    reply->fields |= REPLY_VERSION | (has(request, OP_DETAILS) ? REPLY_DETAILS : 0);
    reply->version = item->version;
    reply->size = item->size;
    reply->expires_at_ms = item->expires_at_ms;
    reply->flags = item->flags;
    reply->marks = item->marks;
    return STATUS_OK;
}

/* Has a large value travel with its reply, if the client asks for that and the lane allows it. */
static enum status carry_value(struct request *request, uint8_t *spare)
{
    const struct carry_limits *carries = &request->lane->carries;
    const struct item *item = &request->found;

    if (!has(request, OP_CARRY) || has(request, OP_RANGE) || item->on_disk)
        return STATUS_OK;
    if (item->size <= carries->attached) {
        enum status status = carry_open(&request->lane->base.holder);

        request->reply.fields |= status == STATUS_OK ? REPLY_ATTACHED : 0;
        return status;
    }
    if (item->size <= carries->in_frames)
        request->reply.payload = carry_gather(item, spare);
    return STATUS_OK;
}

static bool carries_value(const struct wire_reply *reply)
{
    return reply->payload.size > 0 || (reply->fields & REPLY_ATTACHED);
}

static enum status get(struct request *request, uint8_t *spare)
{
    const struct wire_op *op = request->op;
    struct wire_reply *reply = &request->reply;
    struct item *item = &request->found;

    if (has(request, OP_HOLD))
        holds_release(&request->lane->base.holder, op->hold);
    enum status status = partition_peek(request->partition, request->lookup, item);
    if (status != STATUS_OK)
        return status;

    uint32_t offset = MIN(op->offset, item->size);
    uint32_t length = has(request, OP_RANGE) ? MIN(op->length, item->size - offset) : item->size;
    bool is_large = item->extent || item->on_disk;
    if (is_large && length > 0 && item->size <= op->number) {
        status = carry_value(request, spare);
        bool holds = status == STATUS_OK && has(request, OP_HOLD) && !carries_value(reply);
        if (holds)
            status = holds_keep(&request->lane->base.holder, op->hold, request->lookup->key, item);
        if (status != STATUS_OK)
            return status;
        reply->fields |= holds ? REPLY_HELD : 0;
        if (holds && item->on_disk) {
            reply->fields |= REPLY_NUMBER;
            reply->number = HELD_ON_DISK;
        }
    }
    if (!is_large)
        reply->payload = bytes_of(item->value + offset, length);
    if (reply->payload.size != item->size)
        reply->fields |= REPLY_SIZE;
    return describe(request, STATUS_OK, item);
}

static enum status stat_key(struct request *request)
{
    enum status status = partition_peek(request->partition, request->lookup, &request->found);

    if (status != STATUS_OK)
        return status;
    request->reply.fields = REPLY_SIZE;
    return describe(request, STATUS_OK, &request->found);
}

static enum status put_carried(struct request *request)
{
    struct lane_private *lane = request->lane;
    const struct wire_op *op = request->op;
    struct item item = item_of(request);
    bool attached = has(request, OP_RANGE);

    if (attached) {
        item.value = session_inbox_at(lane->base.session, op->offset, op->length);
        item.size = op->length;
    }
    if (!item.value || has(request, OP_HOLD))
        return STATUS_INVALID;
    if (item.size > (attached ? lane->carries.attached : lane->carries.in_frames))
        return STATUS_TOO_LARGE;

    enum status status =
        item.size > STORE_MAX_SMALL
            ? carry_fill(&lane->base.holder, bytes_of(item.value, item.size), &item)
            : STATUS_OK;
    if (status == STATUS_OK)
        status = partition_put(request->partition, request->lookup, rules_of(request), &item);
    if (status != STATUS_AGAIN)
        carry_drop(&lane->base.holder);
    return describe(request, status, &item);
}

static enum status put(struct request *request)
{
    struct item item = item_of(request);
    bool commits = has(request, OP_HOLD);
    enum status status;

    if (item.size > WIRE_MAX_INLINE)
        status = STATUS_TOO_LARGE;
    else if (commits && !holds_filled(&request->lane->base.holder, request->op->hold, &item))
        status = STATUS_TRANSFER_FAILED;
    else
        status = partition_put(request->partition, request->lookup, rules_of(request), &item);
    if (commits && status != STATUS_AGAIN)
        holds_release(&request->lane->base.holder, request->op->hold);
    return describe(request, status, &item);
}

static enum status touch(struct request *request)
{
    struct item item = item_of(request);
    struct store_rules rules = rules_of(request);

    rules.bits |= has(request, OP_FLAGS) ? 0U : STORE_KEEP_FLAGS;
    return describe(request, partition_touch(request->partition, request->lookup, rules, &item),
                    &item);
}

static enum status incr(struct request *request)
{
    struct item item = item_of(request);
    int64_t sum = 0;
    enum status status = partition_incr(request->partition, request->lookup,
                                        (int64_t)request->op->number, &sum, &item);

    request->reply.fields = REPLY_NUMBER;
    request->reply.number = (uint64_t)sum;
    return describe(request, status, &item);
}

static enum status reserve(struct request *request)
{
    uint64_t size = request->op->number;

    if (size > WIRE_MAX_VALUE)
        return STATUS_TOO_LARGE;
    if (size <= WIRE_MAX_INLINE || !has(request, OP_HOLD))
        return STATUS_INVALID;

    enum status status = holds_reserve(&request->lane->base.holder, request->op->hold,
                                       (uint32_t)size, has(request, OP_MAY_WAIT));
    if (status == STATUS_FULL && has(request, OP_MAY_WAIT) &&
        partition_evicts(request->partition)) {
        request->reply.fields = REPLY_NUMBER;
        request->reply.number = partition_may_wait_for(request->partition, (uint32_t)size)
                                    ? FULL_CACHE_HELD_UP
                                    : FULL_CACHE_TOO_SMALL;
    }
    if (status != STATUS_PENDING)
        return status;
    request->reply.fields = REPLY_HELD;
    return STATUS_FULL;
}

static enum status run_on_key(struct request *request, struct encoder *payload)
{
    switch (request->op->code) {
    case OP_GET:
        return get(request, payload->data);
    case OP_PUT:
        return has(request, OP_CARRY) ? put_carried(request) : put(request);
    case OP_DELETE:
        return partition_delete(request->partition, request->lookup, rules_of(request));
    case OP_STAT:
        return stat_key(request);
    case OP_TOUCH:
        return touch(request);
    case OP_INCR:
        return incr(request);
    case OP_PING:
        return STATUS_OK;
    case OP_RESERVE:
        return reserve(request);
    case OP_SAMPLE:
        return sampling_answer(request->lane, request->op, payload, &request->reply);
    case OP_DENIED:
        return rule_deny(request->lane, request->op);
    default:
        return managed_run(request->lane, request->op, request->lookup, payload, &request->reply);
    }
}

static void count_lookup(const struct request *request)
{
    struct counters *counters = &request->worker->base.counters;

    counter_add(&counters->lookups, 1);
    if (request->reply.status != STATUS_OK)
        return;
    counter_add(&counters->lookup_hits, 1);
    partition_note_use(request->partition, &request->found);
    partition_lease(request->partition, request->lookup, &request->found, request->op->ttl_ms);
}

static void count_kind(struct counters *counters, uint8_t code)
{
    _Atomic uint64_t *const kinds[] = {
        [OP_PUT] = &counters->requests.put,    [OP_DELETE] = &counters->requests.delete,
        [OP_STAT] = &counters->requests.stat,  [OP_TOUCH] = &counters->requests.touch,
        [OP_INCR] = &counters->requests.incr,  [OP_SCAN] = &counters->requests.scan,
        [OP_CLEAR] = &counters->requests.clear};

    if (code >= OP_PUT && code <= OP_CLEAR)
        counter_add(kinds[code], 1);
}

/* An attached value lies outside the frames, so the frames' count of bytes leaves it out. */
static void count_attached(const struct request *request)
{
    struct meter *meter = &request->lane->base.holder.meter;

    if (request->reply.fields & REPLY_ATTACHED)
        meter_out(meter, request->found.size);
    else if (request->op->code == OP_PUT && request->reply.status == STATUS_OK)
        meter_in(meter, request->op->length);
}

static void count(const struct request *request)
{
    struct counters *counters = &request->worker->base.counters;
    uint8_t code = request->op->code;

    counter_add(&counters->ops, code >= OP_GET && code <= OP_INCR);
    count_kind(counters, code);
    if (has(request, OP_CARRY))
        count_attached(request);
    if (code == OP_STAT && has(request, OP_LOOKUP))
        count_lookup(request);
    if (code != OP_GET)
        return;
    counter_add(&counters->gets, 1);
    counter_add(request->reply.status == STATUS_OK ? &counters->hits : &counters->misses, 1);
    if (request->reply.status != STATUS_OK)
        return;
    partition_note_use(request->partition, &request->found);
    if (request->found.on_disk && (request->reply.fields & REPLY_HELD))
        counter_add(&counters->disk_hits, 1);
    if (request->found.extent && carries_value(&request->reply))
        counter_add(&counters->bulk_bytes_out, request->found.size);
}

/* Listings are slow, so a lane runs at most one in each turn of its worker. */
static enum status run_listing(struct request *request, struct encoder *payload)
{
    struct lane_private *lane = request->lane;
    uint8_t code = request->op->code;

    if (lane->listed)
        return STATUS_AGAIN;
    lane->listed = true;
    return (code == OP_SCAN       ? listing_scan
            : code == OP_CLEAR    ? listing_clear
            : code == OP_SESSIONS ? client_list_answer
                                  : listing_stats)(lane, request->op, payload, &request->reply);
}

static bool is_listing(uint8_t code)
{
    return code == OP_SCAN || code == OP_CLEAR || code == OP_STATS || code == OP_SESSIONS;
}

/*
 * Whether a lane that never waits has waited long enough. Once it has, it does not wait again
 * until the worker has managed a put, or a hung disk would cost its clients that wait each time.
 */
static bool loses_patience(struct lane_private *lane)
{
    const struct worker *worker = &lane->worker->base;
    uint64_t puts = counter_read(&worker->counters.puts) + 1;

    if (lane->stalled_since_ns == 0)
        lane->stalled_since_ns = worker->now_ns;
    if (puts != lane->puts_when_deferred && worker->now_ns - lane->stalled_since_ns < PATIENCE_NS)
        return false;
    lane->puts_when_deferred = puts;
    return true;
}

static void defer(struct lane_private *lane, uint32_t ack)
{
    lane->deferring = true;
    lane->stalled_since_ns = 0;
    lane->cleared = 0;
    bool appended =
        packer_append_reply(&lane->replies, &(struct wire_reply){.fields = REPLY_DEFERRED}, ack);
    ASSERT(appended);
}

/* The mark that the reply must wait for, where the pipeline does not find it; otherwise 0. */
static uint64_t mark_seen(const struct request *request)
{
    struct lane_private *lane = request->lane;
    bool sees_all = request->op->code == OP_SCAN || request->op->code == OP_CLEAR;

    /* Under a lead, even a read's miss may be a change. */
    if (lane->from_member ||
        (!sees_all && !lane_never_waits(lane) && request->reply.status != STATUS_NOT_FOUND))
        return 0;

    uint64_t settled = partition_settled(request->partition);
    uint64_t mark = sees_all ? partition_mark(request->partition)
                             : partition_mark_of(request->partition, request->lookup, settled);
    return mark > settled ? mark : 0;
}

/*
 * Appends both or neither. The smallest ring has just the two frames that the longest reply needs,
 * so a note that went ahead would take one of them at every try.
 */
__attribute__((noinline)) static bool append_with_note(const struct request *request, uint64_t mark,
                                                       uint32_t ack)
{
    struct wire_reply note = {.fields = REPLY_MARK_NOTE, .number = mark};
    uint8_t both[BARE_REPLY_SIZE + WIRE_MAX_REPLY];
    size_t note_size = reply_size(&note);

    reply_encode(both, &note);
    reply_encode(both + note_size, &request->reply);
    return packer_append(&request->lane->replies,
                         bytes_of(both, note_size + reply_size(&request->reply)), ack);
}

static bool append_reply(const struct request *request, uint32_t ack)
{
    struct lane_private *lane = request->lane;

    if (UNLIKELY(partition_replies_wait(request->partition))) {
        uint64_t mark = mark_seen(request);

        lane->mark = MAX(lane->mark, mark);
        if (mark != 0 && lane_never_waits(lane))
            return append_with_note(request, mark, ack);
    }
    return packer_append_reply(&lane->replies, &request->reply, ack);
}

static enum stall run_and_reply(struct request *request, uint32_t ack)
{
    struct lane_private *lane = request->lane;
    uint8_t buffer[WIRE_MAX_IN_FRAMES]; /* only a get uses more than the payload's capacity */
    struct encoder payload = {.data = buffer, .capacity = WIRE_MAX_INLINE};

    request->reply.status = lane->deferring                 ? STATUS_AGAIN
                            : is_listing(request->op->code) ? run_listing(request, &payload)
                                                            : run_on_key(request, &payload);
    if (UNLIKELY(request->reply.status == STATUS_AGAIN)) {
        if (!lane_never_waits(lane) || !(lane->deferring || loses_patience(lane)))
            return STALL_STORE;
        defer(lane, ack);
        return STALL_NONE;
    }
    bool attaches = request->reply.fields & REPLY_ATTACHED;
    if ((attaches && !carry_has_room(&lane->base.holder)) || !append_reply(request, ack))
        return STALL_CLIENT;
    if (attaches && carry_attach(&lane->base.holder, &request->found, lane->replies.sealed + 1))
        packer_seal(&lane->replies, ack);
    count(request);
    return STALL_NONE;
}

static enum stall start_move(struct lane_private *lane, const struct wire_op *op, uint32_t ack)
{
    struct wire_reply refusal = {.status = holds_start_move(&lane->base.holder, op),
                                 .fields = REPLY_MOVED | REPLY_NUMBER,
                                 .number = op->number};

    if (refusal.status != STATUS_PENDING) {
        bool appended = packer_append_reply(&lane->replies, &refusal, ack);

        ASSERT(appended);
    }
    return STALL_NONE;
}

enum stall execute_op(struct lane_private *lane, const struct wire_op *op,
                      const struct lookup *lookup, uint32_t ack)
{
    if (op->hold >= WIRE_HOLDS) {
        lane_break(lane, "it named a hold that does not exist");
        return STALL_CLIENT;
    }
    /* Only what changes nothing has a longer reply, and that can simply run again. */
    if (!packer_fits(&lane->replies, BARE_REPLY_SIZE))
        return STALL_CLIENT;

    if (UNLIKELY(op->code >= OP_WATCH_MARK) && lane_never_waits(lane)) {
        if (op->code == OP_END_RUN)
            lane->deferring = false;
        else
            lane->mark = MAX(lane->mark, op->number);
        return STALL_NONE;
    }
    if (op->code == OP_RELEASE) {
        holds_release(&lane->base.holder, op->hold);
        return STALL_NONE;
    }
    if (op->code == OP_MOVE)
        return start_move(lane, op, ack);

    struct request request = {.lane = lane,
                              .worker = lane->worker,
                              .partition = lane->worker->base.partition,
                              .op = op,
                              .lookup = lookup};
    return run_and_reply(&request, ack);
}
