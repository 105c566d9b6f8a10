#include "client/kvbench/workload.h"

#include "client/kvbench/key.h"
#include "client/kvbench/pattern.h"

static size_t put_size(struct runner *runner)
{
    const struct options *o = &runner->plan->options;

    return o->value_min +
           random_below(random_next(&runner->random), o->value_max - o->value_min + 1);
}

/*
 * Workload d. Each handle adds keys of its own above the stored ones and reads back from its
 * newest, so that threads share nothing and no read overtakes its key's insert.
 */
static uint64_t latest_key(const struct plan *plan, struct connection *c, bool read, uint64_t word)
{
    const struct options *o = &plan->options;
    uint64_t age = read ? band_rank(chooser_band(&plan->chooser, word), word) : 0;

    c->inserted += !read;
    if (age >= c->inserted)
        return o->keys - 1 - (age - c->inserted);
    return o->keys + (c->inserted - 1 - age) * o->threads * o->connections + c->index;
}

static void set_key(kvd_op *op, uint64_t number)
{
    slot_of(op)->key_id = number;
    key_format((uint8_t *)op->key + op->key_size, number);
}

_Static_assert(KVD_PUT - 1 == KVD_GET, "fill_drawn() computes the type");

/* The hot loop, for uniform and zipf keys. */
static void fill_drawn(struct runner *runner, kvd_op **ops, size_t count, uint64_t now_ns)
{
    const struct plan *plan = runner->plan;
    const struct options *o = &plan->options;
    const bool only_last_digits_differ = o->keys <= KEY_HALF && !o->verify;
    struct draws *draws = &runner->draws;
    size_t left = draws->left;

    for (size_t i = 0; i < count; i++) {
        kvd_op *op = ops[i];
        if (UNLIKELY(left == 0)) {
            draws_refill(draws, o->keys, o->distribution == DIST_ZIPF ? &plan->chooser : NULL,
                         draws_read_below(o->reads));
            left = DRAWS;
        }
        left--;
        op->type = (uint16_t)(KVD_PUT - draws->reads[left]);
        op_set_started(op, now_ns);
        if (LIKELY(only_last_digits_differ))
            store_u64((uint8_t *)op->key + op->key_size - 8, draws->digits[left]);
        else
            set_key(op, draws->numbers[left]);
    }
    draws->left = left;
}

/* For keys that depend on those before: in sequence, or the latest. */
static void fill_ordered(struct runner *runner, struct connection *c, kvd_op **ops, size_t count,
                         uint64_t now_ns)
{
    const struct plan *plan = runner->plan;
    const struct options *o = &plan->options;
    const bool measured = plan->phase == PHASE_MEASURE;
    const uint64_t read_below = draws_read_below(o->reads);

    for (size_t i = 0; i < count; i++) {
        bool read = measured && random_next(&runner->random) >> 32 < read_below;

        ops[i]->type = plan->phase == PHASE_DELETE ? KVD_DELETE : read ? KVD_GET : KVD_PUT;
        op_set_started(ops[i], now_ns);
        if (measured && o->distribution == DIST_LATEST) {
            set_key(ops[i], latest_key(plan, c, read, random_next(&runner->random)));
        } else {
            set_key(ops[i], runner->next_key);
            runner->next_key = runner->next_key + 1 < plan->keys ? runner->next_key + 1 : 0;
        }
    }
}

static bool read_trace(struct runner *runner)
{
    struct replay *replay = runner->replay;

    if (replay->waiting.size > 0)
        return true;
    if (trace_next(&replay->trace, &replay->waiting, &runner->failure) != STATUS_OK) {
        runner->remaining = 0;
        return false;
    }
    replay->waiting_id = pattern_key_hash(replay->waiting);
    return true;
}

static void set_text_key(const struct options *o, kvd_op *op, struct bytes text)
{
    memcpy((uint8_t *)op->key + o->prefix.size, text.data, text.size);
    op->key_size = o->prefix.size + text.size;
}

static size_t fill_from_trace(struct runner *runner, kvd_op **ops, size_t count)
{
    struct replay *replay = runner->replay;
    size_t filled = 0;

    while (filled < count && !replay->get_in_flight && read_trace(runner)) {
        bool *busy = &replay->busy[replay->waiting_id % REPLAY_BUSY_FLAGS];
        if (*busy)
            break;
        *busy = true;
        struct slot *slot = slot_of(ops[filled++]);
        set_text_key(&runner->plan->options, &slot->op, replay->waiting);
        replay->behind_miss &= !replay->trace.starts_its_line;
        replay->get_in_flight = replay->trace.of_blocks && !replay->behind_miss;
        runner->result.blocks += replay->trace.of_blocks;
        slot->op.type = replay->behind_miss ? KVD_PUT : KVD_GET;
        slot->key_id = replay->waiting_id;
        replay->waiting.size = 0;
    }

    /* Waiting for input is not the server's latency. */
    uint64_t now_ns = clock_now_ns();
    for (size_t i = 0; i < filled; i++)
        op_set_started(ops[i], now_ns);
    return filled;
}

/* Notes a trace's key for --clean. Returns false if it cannot, and the run then ends. */
static bool remember_key(struct runner *runner, const kvd_op *op)
{
    struct replay *replay = runner->replay;
    size_t prefix_size = runner->plan->options.prefix.size;
    char name[KVD_MAX_KEY_SIZE + 1];

    /* A trace's keys hold no NUL. */
    *(char *)mempcpy(name, (const char *)op->key + prefix_size, op->key_size - prefix_size) = '\0';
    if (!replay->to_delete)
        replay->to_delete = json_object();
    if (json_object_set_new_nocheck(replay->to_delete, name, json_null()) == 0)
        return true;
    error_set(&runner->failure, STATUS_NO_MEMORY,
              "no memory to remember the trace's keys; leave out --clean, and use kvctl clear");
    return false;
}

static void fill_remembered(struct runner *runner, kvd_op **ops, size_t count, uint64_t now_ns)
{
    json_t *keys = runner->replay->to_delete;

    for (size_t i = 0; i < count; i++) {
        const char *name = json_object_iter_key(json_object_iter(keys));

        set_text_key(&runner->plan->options, ops[i], bytes_of(name, strlen(name)));
        ops[i]->type = KVD_DELETE;
        op_set_started(ops[i], now_ns);
        json_object_del(keys, name);
    }
}

uint64_t workload_keys_used(const struct runner *runner)
{
    const struct options *o = &runner->plan->options;
    uint64_t inserted = 0;

    if (runner->replay)
        return json_object_size(runner->replay->to_delete);
    for (uint64_t i = 0; i < o->connections; i++)
        inserted = MAX(inserted, runner->connections[i].inserted);
    return o->keys + inserted * o->threads * o->connections;
}

size_t workload_fill(struct runner *runner, struct connection *c, kvd_op **ops, size_t count,
                     uint64_t now_ns)
{
    const struct plan *plan = runner->plan;
    const struct options *o = &plan->options;
    const bool measured = plan->phase == PHASE_MEASURE;

    if (runner->replay && measured)
        count = fill_from_trace(runner, ops, count);
    else if (runner->replay)
        fill_remembered(runner, ops, count, now_ns);
    else if (measured && (o->distribution == DIST_UNIFORM || o->distribution == DIST_ZIPF))
        fill_drawn(runner, ops, count, now_ns);
    else
        fill_ordered(runner, c, ops, count, now_ns);

    /* Digits are written KEY_DIGITS at a time, which overwrites the prefix of a shorter key. */
    for (size_t i = 0; o->key_size < KEY_DIGITS && o->prefix.size > 0 && i < count; i++)
        op_set_prefix(ops[i], o);
    for (size_t i = 0; measured && o->read_before_write && i < count; i++) {
        slot_of(ops[i])->then_put = ops[i]->type == KVD_PUT;
        ops[i]->type = KVD_GET;
    }
    for (size_t i = 0; o->value_min < o->value_max && i < count; i++)
        ops[i]->size = ops[i]->type == KVD_PUT ? put_size(runner) : o->value_max;
    return count;
}

bool workload_has_sequels(const struct runner *runner)
{
    return runner->plan->phase == PHASE_MEASURE &&
           (runner->replay || runner->plan->options.read_before_write);
}

/* Notes how an operation of a trace of blocks has ended. */
static void follow_block(struct runner *runner, const kvd_op *op)
{
    struct replay *replay = runner->replay;

    if (op->type == KVD_GET) {
        replay->get_in_flight = false;
        replay->behind_miss = op->status != KVD_OK;
        runner->result.leading_hits += op->status == KVD_OK;
    } else if (runner->plan->options.clean) {
        remember_key(runner, op);
    }
}

bool workload_follow(struct runner *runner, kvd_op *op)
{
    const struct options *o = &runner->plan->options;
    bool missed = op->status == KVD_NOT_FOUND;
    bool wanted =
        runner->replay ? missed : slot_of(op)->then_put && (missed || op->status == KVD_OK);

    if (runner->replay && o->of_blocks)
        follow_block(runner, op);
    /* Without a prefix, a key that was already there may be somebody's real one. */
    if (runner->replay && o->clean && op->type == KVD_GET &&
        (missed || (op->status == KVD_OK && o->prefix.size > 0)) && !remember_key(runner, op))
        wanted = false;
    if (op->type == KVD_GET && wanted) {
        op->type = KVD_PUT;
        op->size = put_size(runner);
        return true;
    }
    if (runner->replay)
        runner->replay->busy[slot_of(op)->key_id % REPLAY_BUSY_FLAGS] = false;
    return false;
}
