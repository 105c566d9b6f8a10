#include "daemon/front/memcached/batch.h"

#include "daemon/front/memcached/parse.h"

enum command_state { UNSENT, SENT, SETTLED, FOR_ERRAND };

enum { FILTER_SHIFT = 11, ANY_WORKER = WIRE_MAX_WORKERS };

struct round {
    uint32_t count;
    uint32_t worker; /* of all its commands, or ANY_WORKER */
    bool writes;
    bool may_write; /* a read of it may turn into an errand that writes, after the round */
    uint64_t keys_read[(1 << FILTER_SHIFT) / 64]; /* a Bloom filter with one hash */
};

static enum command_state first_state(const struct mc_request *request)
{
    if (request->verb == MC_SAY)
        return SETTLED;
    if (request->verb == MC_FLUSH || request->verb == MC_STATS || mc_updates(request) ||
        request->value.size > WIRE_MAX_INLINE)
        return FOR_ERRAND;
    return UNSENT;
}

/* Takes in the request that lies in the next free command. */
static void add_command(struct mc_batch *batch)
{
    struct mc_command *command = &batch->commands[batch->count++];

    command->state = (uint8_t)first_state(&command->request);
    command->status = STATUS_OK;
}

static void add_keys(struct mc_batch *batch)
{
    while (batch->rest.key.size > 0 && batch->count < MC_BATCH) {
        struct mc_request *request = &batch->commands[batch->count].request;

        memcpy(request, &batch->rest, offsetof(struct mc_request, vivify));
        request->key = mc_next_word(&batch->rest.key);
        if (batch->rest.key.size == 0)
            request->options &= (uint16_t)~MC_MORE_KEYS;
        add_command(batch);
    }
}

static void take_input(struct mc_batch *batch, size_t size)
{
    size_t present = MIN(size, mc_buffer_size(&batch->in));

    mc_buffer_take(&batch->in, present);
    batch->skipped = size - present;
}

static bool lacks(struct mc_batch *batch, enum mc_lack lack)
{
    batch->lack = lack;
    return false;
}

static bool parse_request(struct mc_batch *batch)
{
    struct mc_request *request = &batch->commands[batch->count].request;
    struct bytes input = mc_buffer_contents(&batch->in);

    if (input.size == 0)
        return lacks(batch, MC_LACKS_LINE);

    struct mc_parsed parsed =
        mc_parse(input, batch->searched, batch->home->front->max_value, request);
    batch->searched = parsed.verdict == MC_SHORT_LINE ? input.size : 0;
    switch (parsed.verdict) {
    case MC_SHORT_LINE:
        return lacks(batch, MC_LACKS_LINE);
    case MC_SHORT_VALUE:
        batch->needed = parsed.size;
        return lacks(batch, MC_LACKS_VALUE);
    case MC_LONG_LINE:
        return lacks(batch, MC_ENDS_BY_LONG_LINE);
    case MC_HTTP:
        return lacks(batch, MC_ENDS_BY_HTTP);
    case MC_OVERSIZE:
        batch->home->counts.store_too_large++;
        break;
    default:
        break;
    }
    if (request->verb == MC_QUIT)
        return lacks(batch, MC_ENDS_BY_QUIT);

    take_input(batch, parsed.size);
    if (request->verb == MC_GET && mc_has(request, MC_MORE_KEYS)) {
        batch->rest = *request;
        add_keys(batch);
    } else {
        add_command(batch);
    }
    return true;
}

bool mc_batch_parse(struct mc_batch *batch)
{
    batch->answered = batch->count = 0;
    take_input(batch, batch->skipped);
    add_keys(batch);
    while (batch->count < MC_BATCH && parse_request(batch))
        continue;
    return batch->count > 0;
}

void mc_batch_refuse_value(struct mc_batch *batch)
{
    mc_refuse_value(&batch->commands[0].request, "SERVER_ERROR out of memory storing object");
    batch->home->counts.store_no_memory++;
    take_input(batch, batch->needed);
    add_command(batch);
}

void mc_batch_end_first(struct mc_batch *batch, enum status status)
{
    const struct mc_request *request = mc_batch_first(batch);

    if (UNLIKELY(mc_is_failure(status)) && request->verb == MC_GET && mc_has(request, MC_MORE_KEYS))
        batch->broken = true;
    batch->answered++;
}

void mc_batch_fail_first(struct mc_batch *batch, enum status status)
{
    batch->commands[batch->answered].state = SETTLED;
    batch->commands[batch->answered].status = (uint8_t)status;
}

/* Answers a command, unless an earlier one has not been answered or the output is full. */
static bool answer(struct mc_batch *batch, const struct mc_command *command,
                   const struct mc_outcome *outcome, struct bytes value)
{
    if (&command->request != mc_batch_first(batch) || batch->broken ||
        !mc_buffer_reserve(&batch->out, MC_MAX_ANSWER + value.size))
        return false;

    struct mc_answer written = mc_write_answer(mc_buffer_room(&batch->out), &command->request,
                                               outcome, value, batch->home->now_ms);
    mc_buffer_filled(&batch->out, written.end);
    mc_count(&batch->home->counts, &command->request, outcome);
    mc_batch_end_first(batch, outcome->status);
    return true;
}

static bool answer_settled(struct mc_batch *batch, const struct mc_command *command)
{
    struct mc_outcome outcome = {.status = command->status, .version = command->version};

    return answer(batch, command, &outcome, bytes_of(NULL, 0));
}

static bool needs_errand(const struct mc_home *home, const struct mc_request *request,
                         const struct wire_reply *reply, const struct mc_outcome *outcome)
{
    struct mc_plan plan;

    if (mc_answer_value_size(request, outcome) > reply->payload.size)
        return true;
    if (!mc_may_write(request, outcome))
        return false;
    mc_plan_rest(request, reply, home->now_ms, home->front->max_value, &plan);
    return plan.write.code != 0;
}

static void take_reply(struct mc_batch *batch, struct mc_command *command,
                       const struct wire_reply *reply)
{
    struct mc_outcome outcome = mc_outcome_of(reply);

    if (!mc_reads(&command->request)) {
        command->state = SETTLED;
        command->status = (uint8_t)outcome.status;
        command->version = outcome.version;
        answer_settled(batch, command);
    } else if (needs_errand(batch->home, &command->request, reply, &outcome)) {
        command->state = FOR_ERRAND;
    } else if (!answer(batch, command, &outcome, reply->payload)) {
        command->state = UNSENT;
    }
}

bool mc_batch_collect(struct mc_batch *batch)
{
    for (; batch->collected < batch->sent; batch->collected++) {
        struct mc_command *command = &batch->commands[batch->collected];
        struct wire_reply reply;

        if (command->state == SETTLED)
            answer_settled(batch, command);
        else if (mc_home_receive(batch->home, command->worker, &reply))
            take_reply(batch, command, &reply);
        else
            return false;
    }
    return true;
}

/* Keys mostly differ at their ends. Two that meet here only cost a round. */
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

/* Sends a command, unless it must wait for the next round or run as an errand. */
static bool send_command(struct mc_batch *batch, struct mc_command *command, struct round *round)
{
    const struct mc_front *front = batch->home->front;
    uint8_t scratch[MC_MAX_KEY];
    struct bytes key = mc_key(&command->request, scratch);
    uint32_t worker =
        front->home_count > 1 ? placement_worker(placement_hash(key), front->home_count) : 0;
    uint32_t bit = filter_bit(key);
    bool writes = !mc_reads(&command->request);
    struct wire_op op;

    if (round->count > 0 && round->worker != worker && (writes || round->writes))
        return false;
    if (writes && (round->may_write || (round->keys_read[bit / 64] >> bit % 64 & 1)))
        return false;
    if (writes && atomic_load_explicit(&front->homes[worker].contended, memory_order_relaxed)) {
        command->state = FOR_ERRAND;
        return false;
    }

    mc_plan_first(&command->request, key, batch->home->now_ms, &op);
    if (!local_send(batch->home->local, worker, &op))
        return false;
    command->state = SENT;
    command->worker = (uint16_t)worker;
    round->worker = round->count++ == 0 || round->worker == worker ? worker : ANY_WORKER;
    round->writes |= writes;
    round->may_write |= !writes && mc_asks_to_write(&command->request);
    round->keys_read[bit / 64] |= (uint64_t)!writes << bit % 64;
    return true;
}

enum mc_round mc_batch_send(struct mc_batch *batch)
{
    const struct mc_command *first = &batch->commands[batch->answered];
    struct round round = {0};

    for (batch->sent = batch->collected = batch->answered; batch->sent < batch->count;
         batch->sent++) {
        struct mc_command *command = &batch->commands[batch->sent];

        if (command->state == FOR_ERRAND ||
            (command->state == UNSENT && !send_command(batch, command, &round)))
            break;
    }
    if (round.count > 0)
        return MC_ROUND_SENT;
    if (first->state != SETTLED)
        return first->state == FOR_ERRAND ? MC_ROUND_ERRAND : MC_ROUND_RING_FULL;
    mc_batch_collect(batch);
    return MC_ROUND_ANSWERED;
}
