#include "daemon/front/engine/batch_private.h"

enum entry_stage {
    UNSENT,
    SENT,
    DECIDED, /* its outcome is known, and it waits for its turn to be answered */
    FOR_SLOW_PATH
};

enum { FILTER_SHIFT = 11, SEVERAL_OWNERS = WIRE_MAX_WORKERS };

struct round {
    uint32_t count;
    uint32_t owner; /* of all its keys, or SEVERAL_OWNERS */
    bool writes;
    bool may_write; /* one of its reads may turn into an update, which then runs after the round */
    uint64_t keys_read[(1 << FILTER_SHIFT) / 64]; /* a Bloom filter with one hash */
};

static void take_input(struct front_batch *batch, size_t size)
{
    size_t present = MIN(size, front_buffer_size(&batch->in));

    front_buffer_take(&batch->in, present);
    batch->to_skip = size - present;
}

/* Takes in the request that the protocol has put in the first free entry. */
static inline void add_entry(struct front_batch *batch, struct front_entry *entry, size_t size)
{
    static const uint8_t first_stages[] = {[FRONT_NO_OPERATION] = DECIDED,
                                           [FRONT_READ] = UNSENT,
                                           [FRONT_WRITE] = UNSENT,
                                           [FRONT_UPDATE] = FOR_SLOW_PATH,
                                           [FRONT_CUSTOM] = FOR_SLOW_PATH};

    entry->stage = first_stages[entry->request.kind];
    if (UNLIKELY(entry->request.value.size > WIRE_MAX_INLINE) && entry->stage == UNSENT)
        entry->stage = FOR_SLOW_PATH;
    entry->status = STATUS_OK;
    entry->size = 0;
    entry->mark = 0;
    batch->count++;
    batch->requests++;
    if (size > 0)
        take_input(batch, size);
}

bool front_batch_parse(struct front_batch *batch)
{
    ASSERT_CHECKED(front_batch_is_empty(batch));
    if (batch->stop.verdict == FRONT_NEEDS_MORE)
        return false;
    batch->answered = batch->count = 0;
    take_input(batch, batch->to_skip);
    for (struct front_entry *entry = batch->entries; batch->count < FRONT_BATCH; entry++) {
        struct front_parsed parsed = batch->protocol->parse(
            &batch->parser, front_buffer_contents(&batch->in), &entry->request);

        if (parsed.verdict != FRONT_PARSED) {
            batch->stop = parsed;
            break;
        }
        add_entry(batch, entry, parsed.size);
    }
    return batch->count > 0;
}

void front_batch_refuse_value(struct front_batch *batch)
{
    ASSERT(batch->count == 0 && batch->stop.verdict == FRONT_NEEDS_VALUE);
    batch->protocol->refuse_value(&batch->worker->context, &batch->entries[0].request);
    add_entry(batch, &batch->entries[0], batch->stop.size);
}

void front_batch_end_first(struct front_batch *batch, enum status status)
{
    ASSERT_CHECKED(!front_batch_is_empty(batch));
    if (UNLIKELY(front_is_failure(status)) && front_has(front_batch_first(batch), FRONT_PARTIAL))
        batch->broken = true;
    batch->answered++;
}

bool front_batch_mend(struct front_batch *batch)
{
    if (!batch->routed || batch->entries[batch->answered - 1].request.kind == FRONT_CUSTOM)
        return false;
    for (bool more = true; more; batch->answered++) {
        if (front_batch_is_empty(batch) && !front_batch_parse(batch))
            return false;
        more = front_has(front_batch_first(batch), FRONT_PARTIAL);
    }
    batch->broken = false;
    return true;
}

void front_batch_fail_first(struct front_batch *batch, enum status status)
{
    batch->entries[batch->answered].stage = DECIDED;
    batch->entries[batch->answered].status = (uint8_t)status;
}

/* Only a routed front knows more than the status, which front_batch_fail_first() may have set. */
__attribute__((noinline)) static const char *
cause_of(struct front_batch *batch, const struct front_entry *entry, enum status status)
{
    uint8_t scratch[WIRE_MAX_KEY];

    if (!batch->routed || status == STATUS_NO_MEMORY)
        return NULL;
    return front_round_explain(batch->routed, (uint32_t)(entry - batch->entries),
                               front_key(batch->protocol, &entry->request, scratch));
}

/* Answers a request, unless an earlier one has not been answered or the output is full. */
static bool answer(struct front_batch *batch, const struct front_entry *entry,
                   struct front_outcome *outcome, struct bytes value)
{
    struct front_context *context = &batch->worker->context;

    if (&entry->request != front_batch_first(batch) || batch->broken ||
        !front_buffer_reserve(&batch->out, FRONT_MAX_ANSWER + value.size))
        return false;
    if (UNLIKELY(entry->mark != 0))
        front_marks_add(&batch->marks, entry->owner, entry->mark, front_buffer_size(&batch->out));
    if (UNLIKELY(front_is_failure(outcome->status)))
        outcome->cause = cause_of(batch, entry, outcome->status);

    struct front_answer written = batch->protocol->answer(
        front_buffer_room(&batch->out), &entry->request, outcome, value, context->unix_ms);
    ASSERT_CHECKED(written.end <= front_buffer_room(&batch->out) + FRONT_MAX_ANSWER + value.size);
    front_buffer_commit(&batch->out, written.end);
    batch->protocol->count(context, &entry->request, outcome);
    front_batch_end_first(batch, outcome->status);
    return true;
}

static void answer_decided(struct front_batch *batch, const struct front_entry *entry)
{
    struct front_outcome outcome = {.status = entry->status, .version = entry->version};

    answer(batch, entry, &outcome, bytes_of(NULL, 0));
}

static bool read_needs_slow_path(const struct front_batch *batch,
                                 const struct front_request *request,
                                 const struct wire_reply *reply,
                                 const struct front_outcome *outcome)
{
    struct front_plan plan;

    if (outcome->size > reply->payload.size && outcome->status == STATUS_OK &&
        front_has(request, FRONT_RETURNS_VALUE))
        return true;
    if (!front_has(request, FRONT_MAY_WRITE) && outcome->marks == 0)
        return false;
    batch->protocol->plan_rest(&batch->worker->context, request, reply, &plan);
    return plan.write.code != 0;
}

static void take_reply(struct front_batch *batch, struct front_entry *entry,
                       const struct local_reply *received)
{
    const struct wire_reply *reply = &received->wire;
    struct front_outcome outcome = front_outcome_of(reply);

    entry->mark = received->mark;
    if (UNLIKELY(outcome.status == STATUS_AGAIN)) {
        entry->stage = UNSENT;
        batch->delay = FRONT_DEFERRED;
    } else if (entry->request.kind == FRONT_WRITE) {
        entry->stage = DECIDED;
        entry->status = (uint8_t)outcome.status;
        entry->version = outcome.version;
        answer_decided(batch, entry);
    } else if (read_needs_slow_path(batch, &entry->request, reply, &outcome)) {
        entry->stage = FOR_SLOW_PATH;
        entry->size = outcome.size;
    } else if (!answer(batch, entry, &outcome, reply->payload)) {
        entry->stage = UNSENT;
    }
}

bool front_batch_collect(struct front_batch *batch)
{
    for (; batch->collected < batch->sent; batch->collected++) {
        struct front_entry *entry = &batch->entries[batch->collected];
        struct local_reply reply;

        ASSERT_CHECKED(entry->stage == DECIDED || entry->stage == SENT);
        if (entry->stage == DECIDED)
            answer_decided(batch, entry);
        else if (batch->routed ? front_round_receive(batch->routed, batch->collected, &reply)
                               : front_receive(batch->worker, entry->owner, &reply))
            take_reply(batch, entry, &reply);
        else if (batch->routed)
            entry->stage = UNSENT;
        else
            return false;
    }
    return true;
}

/* Hashes a key's two ends, where keys mostly differ. A collision only ends a round early. */
static uint32_t filter_bit(struct bytes key)
{
    uint64_t mixed = key.size;

    if (key.size >= 8)
        mixed += load_u64(key.data) * 31 + load_u64(key.data + key.size - 8);
    else
        for (size_t i = 0; i < key.size; i++)
            mixed = mixed << 8 | key.data[i];
    return (uint32_t)((mixed ^ mixed >> 32) * UINT64_C(0x9e3779b97f4a7c15) >> (64 - FILTER_SHIFT));
}

/* Sends a request, unless it must wait for the next round or take the slow path. */
static bool send_entry(struct front_batch *batch, struct front_entry *entry, struct round *round)
{
    const struct front *front = batch->worker->context.front;
    uint8_t scratch[WIRE_MAX_KEY];
    struct bytes key = front_key(batch->protocol, &entry->request, scratch);
    uint32_t owner =
        front->share_count > 1 ? placement_worker(placement_hash(key), front->share_count) : 0;
    uint32_t bit = filter_bit(key);
    bool writes = entry->request.kind == FRONT_WRITE;
    struct wire_op op;

    /* Only operations in one lane run in the order of sending. */
    if (round->count > 0 && round->owner != owner && (writes || round->writes))
        return false;
    if (writes && (round->may_write || (round->keys_read[bit / 64] >> bit % 64 & 1)))
        return false;
    if (writes && atomic_load_explicit(&front->workers[owner].contended, memory_order_relaxed)) {
        entry->stage = FOR_SLOW_PATH;
        return false;
    }

    batch->protocol->plan_first(&entry->request, key, batch->worker->context.unix_ms, &op);
    if (!(batch->routed ? front_round_send(batch->routed, (uint32_t)(entry - batch->entries),
                                           batch->count, &op, key.data != entry->request.key.data)
                        : front_send(batch->worker, owner, &op)))
        return false;
    entry->stage = SENT;
    entry->owner = (uint16_t)owner;
    round->owner = round->count++ == 0 || round->owner == owner ? owner : SEVERAL_OWNERS;
    round->writes |= writes;
    round->may_write |= front_has(&entry->request, FRONT_MAY_WRITE);
    round->keys_read[bit / 64] |= (uint64_t)!writes << bit % 64;
    return true;
}

enum front_round front_batch_send(struct front_batch *batch)
{
    const struct front_entry *first = &batch->entries[batch->answered];
    uint32_t end = LIKELY(batch->delay == FRONT_NO_DELAY) ? batch->count : batch->answered + 1;
    struct round round = {0};

    ASSERT_CHECKED(!front_batch_is_empty(batch) && batch->collected == batch->sent);
    for (batch->sent = batch->collected = batch->answered; batch->sent < end; batch->sent++) {
        struct front_entry *entry = &batch->entries[batch->sent];

        if (entry->stage == FOR_SLOW_PATH ||
            (entry->stage == UNSENT && !send_entry(batch, entry, &round)))
            break;
    }
    if (round.count > 0)
        return FRONT_ROUND_SENT;
    if (first->stage != DECIDED)
        return first->stage == FOR_SLOW_PATH ? FRONT_ROUND_SLOW : FRONT_ROUND_RING_FULL;
    front_batch_collect(batch);
    return FRONT_ROUND_ANSWERED;
}
