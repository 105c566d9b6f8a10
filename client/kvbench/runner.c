/* The loop that keeps a thread's operations in flight. It reads the clock once for each poll. */
#include "client/kvbench/runner.h"

#include <poll.h>

#include "client/kvbench/verify.h"
#include "client/kvbench/workload.h"
#include "proto/base/spin.h"
#include "proto/base/text.h"

enum {
    /* Refilling part of the depth at a time keeps the server busy while we work. */
    REFILL_PARTS = 4,
    REFILL_LEAST = 64,
    SPIN_NS = 100000,       /* of no progress before the thread sleeps */
    WAKE_EARLY_NS = 300000, /* a sleep overshoots, and that would count as latency */
    LONGEST_SLEEP_NS = 50000000,
};

static void count_error(struct runner *runner, struct connection *c, const kvd_op *op)
{
    struct plan *plan = runner->plan;
    struct error *first = &runner->result.first_error;
    char key[100];

    if (plan->phase == PHASE_MEASURE && op->status == KVD_OUTCOME_UNKNOWN) {
        runner->result.unknown++;
        return;
    }
    /* Measuring goes on after an error, unless the daemon may still write to one of our buffers. */
    if (plan->phase != PHASE_MEASURE || op->status == KVD_BUFFER_LENT)
        atomic_store(&plan->stop, true);
    if (runner->result.errors++ > 0)
        return;
    if (op->status == KVD_BUFFER_TOO_SMALL)
        error_set(first, STATUS_BUFFER_TOO_SMALL,
                  "its value has %zu bytes; raise --value-size, or store the keys anew",
                  op->value_size);
    else
        error_set(first, (enum status)op->status, "%s", plan->driver->op_error(c->handle, op));
    error_prefix(first, "%s %s",
                 op->type == KVD_GET   ? "GET"
                 : op->type == KVD_PUT ? "PUT"
                                       : "DELETE",
                 text_escape(key, sizeof key, op->key, op->key_size));
}

static void count_outcomes(struct runner *runner, struct connection *c, kvd_op **ops, size_t count)
{
    struct result *result = &runner->result;
    uint64_t gets = 0;
    uint64_t bytes = 0;

    for (size_t i = 0; i < count; i++) {
        const kvd_op *op = ops[i];
        uint64_t get = op->type == KVD_GET;

        gets += get;
        /*
         * A GET moved value_size bytes, and a PUT moved size. A mask picks between them, since a
         * branch on a random mix would often be mispredicted.
         */
        if (LIKELY(op->status == KVD_OK))
            bytes += op->size ^ ((op->size ^ op->value_size) & -get);
        else if (op->status == KVD_NOT_FOUND)
            result->misses += get;
        else
            count_error(runner, c, op);
    }
    result->requests += count;
    result->gets += gets;
    result->bytes += bytes;
}

/* Operations that started together mostly end together, and enter the histogram as one. */
static void count_latencies(struct runner *runner, kvd_op **ops, size_t count, uint64_t now_ns)
{
    for (size_t first = 0, next = 0; first < count; first = next) {
        uint64_t started_ns = op_started_ns(ops[first]);
        while (++next < count && op_started_ns(ops[next]) == started_ns)
            ;
        latency_add(&runner->result.latency, now_ns - started_ns, next - first);
    }
}

static void submit(struct runner *runner, struct connection *c, kvd_op **ops, size_t count)
{
    const struct plan *plan = runner->plan;

    /* Loaded values always have their pattern, so that a later run can verify them. */
    if (plan->history || plan->phase == PHASE_LOAD)
        for (size_t i = 0; i < count; i++)
            verify_begin(runner, c, slot_of(ops[i]));
    plan->driver->submit(c->handle, ops, count);
    runner->in_flight += count;
}

/*
 * Starts the PUTs that follow GETs, and leaves in ops those that are finished. A trace's
 * operation is its GET; a block or a read-modify-write lasts until its PUT is done.
 */
static size_t start_sequels(struct runner *runner, struct connection *c, kvd_op **ops, size_t count,
                            uint64_t now_ns)
{
    size_t finished = 0;

    for (size_t i = 0; i < count; i++) {
        kvd_op *op = ops[i];
        bool was_get = op->type == KVD_GET;
        bool follows = workload_follow(runner, op);

        if (runner->replay && !runner->replay->trace.of_blocks ? was_get : !follows)
            count_latencies(runner, &op, 1, now_ns);
        if (follows)
            submit(runner, c, &op, 1);
        else
            ops[finished++] = op;
    }
    return finished;
}

static void finish(struct runner *runner, struct connection *c, size_t count, uint64_t now_ns)
{
    kvd_op **ops = c->idle + c->idle_count;

    runner->in_flight -= count;
    count_outcomes(runner, c, ops, count);
    for (size_t i = 0; runner->plan->history && i < count; i++)
        verify_end(runner, c, slot_of(ops[i]));
    if (workload_has_sequels(runner))
        count = start_sequels(runner, c, ops, count, now_ns);
    else
        count_latencies(runner, ops, count, now_ns);
    c->idle_count += count;
    atomic_store_explicit(&runner->progress, runner->result.latency.count, memory_order_relaxed);
}

/* When this runner's operation with this number is due. begin_phase() staggers the runners. */
static uint64_t due_ns(const struct runner *runner, uint64_t number)
{
    return runner->first_due_ns +
           (uint64_t)(int64_t)((double)(int64_t)number * runner->interval_ns);
}

static size_t count_due(const struct runner *runner, size_t most, uint64_t now_ns)
{
    size_t count = 0;

    while (count < most && due_ns(runner, runner->started + count) <= now_ns)
        count++;
    return count;
}

static size_t start(struct runner *runner, struct connection *c, uint64_t now_ns)
{
    bool paced = runner->interval_ns > 0;
    size_t count = MIN(c->idle_count, runner->remaining);

    if (paced)
        count = count_due(runner, count, now_ns);
    if (count == 0)
        return 0;
    kvd_op **ops = c->idle + c->idle_count - count;
    size_t filled = workload_fill(runner, c, ops, count, now_ns);
    for (size_t i = 0; paced && i < filled; i++)
        op_set_started(ops[i], due_ns(runner, runner->started + i));
    submit(runner, c, ops, filled);

    if (filled < count)
        memmove((void *)ops, (void *)(ops + filled), (count - filled) * sizeof(kvd_op *));
    c->idle_count -= filled;
    runner->started += filled;
    runner->remaining -= MIN(filled, runner->remaining);
    return filled;
}

/* Sleeps until a connection has work or the next operation is nearly due. */
static void rest(struct runner *runner, uint64_t now_ns)
{
    const struct plan *plan = runner->plan;
    struct pollfd fds[OPTIONS_MAX_CONNECTIONS];
    uint64_t until_ns = now_ns + LONGEST_SLEEP_NS;
    nfds_t count = 0;

    if (runner->interval_ns > 0 && runner->remaining > 0 && runner->in_flight < plan->options.depth)
        until_ns = MIN(until_ns, due_ns(runner, runner->started) - WAKE_EARLY_NS);
    if (until_ns <= now_ns)
        return;
    for (uint64_t i = 0; i < plan->options.connections; i++) {
        struct connection *c = &runner->connections[i];
        if (c->idle_count == c->depth)
            continue;
        fds[count] = (struct pollfd){.fd = plan->driver->arm(c->handle), .events = POLLIN};
        if (fds[count++].fd < 0)
            return;
    }
    ppoll(fds, count, &(struct timespec){.tv_nsec = (long)(until_ns - now_ns)}, NULL);
}

static bool must_stop(const struct runner *runner, uint64_t now_ns)
{
    return now_ns >= runner->end_ns || runner->failure.status != STATUS_OK ||
           atomic_load_explicit(&runner->plan->stop, memory_order_relaxed);
}

/* Takes what has completed on a connection and starts what it can. Returns how many of both. */
static size_t turn(struct runner *runner, struct connection *c, uint64_t *now_ns)
{
    const struct plan *plan = runner->plan;
    bool alone = plan->options.connections == 1;
    size_t busy = c->depth - c->idle_count;
    size_t done = 0;

    if (busy > 0) {
        bool wait = alone && (runner->interval_ns == 0 || c->idle_count == 0);
        size_t part = MAX(c->depth / REFILL_PARTS, REFILL_LEAST);
        done = plan->driver->poll(c->handle, c->idle + c->idle_count, MIN(busy, part), wait);
    }
    *now_ns = clock_now_ns();
    if (done > 0)
        finish(runner, c, done, *now_ns);
    if (must_stop(runner, *now_ns))
        runner->remaining = 0;
    size_t moved = done + start(runner, c, *now_ns);
    if (moved > 0 && !alone)
        plan->driver->flush(c->handle);
    return moved;
}

static uint64_t share_start(uint64_t total, uint64_t index, uint64_t shares)
{
    return (uint64_t)((__uint128_t)total * index / shares);
}

static void begin_phase(struct runner *runner, uint64_t now_ns)
{
    const struct options *o = &runner->plan->options;
    bool measured = runner->plan->phase == PHASE_MEASURE;
    uint64_t total = measured ? o->ops : runner->plan->keys;
    double spacing_ns = measured && o->rate ? (double)NS_PER_S / (double)o->rate : 0;

    runner->next_key = share_start(runner->plan->keys, runner->index, o->threads);
    runner->remaining = share_start(total, runner->index + 1, o->threads) -
                        share_start(total, runner->index, o->threads);
    runner->started = 0;
    runner->draws.left = 0;
    runner->first_due_ns = now_ns + (uint64_t)(spacing_ns * (double)runner->index);
    runner->interval_ns = spacing_ns * (double)o->threads;
    runner->end_ns =
        measured && o->duration_ms != NEVER ? now_ns + o->duration_ms * NS_PER_MS : NEVER;
}

static void add_counter(void *result, const char *name, kvd_counter_kind kind, uint64_t value)
{
    if (kind == KVD_COUNTER_TOTAL)
        result_add_counter(result, name, value);
}

static void subtract_counter(void *result, const char *name, kvd_counter_kind kind, uint64_t value)
{
    add_counter(result, name, kind, -value);
}

static void visit_counters(struct runner *runner, kvd_counter_fn *visit)
{
    for (uint64_t i = 0; i < runner->plan->options.connections; i++)
        runner->plan->driver->stats(runner->connections[i].handle, visit, &runner->result);
}

void runner_run(struct runner *runner)
{
    const uint64_t connections = runner->plan->options.connections;

    memset(&runner->result, 0, sizeof runner->result);
    visit_counters(runner, subtract_counter);
    uint64_t now_ns = clock_now_ns();
    uint64_t active_ns = now_ns;
    runner->began_ns = now_ns;
    begin_phase(runner, now_ns);

    while (runner->remaining > 0 || runner->in_flight > 0) {
        size_t moved = 0;
        for (uint64_t i = 0; i < connections; i++)
            moved += turn(runner, &runner->connections[i], &now_ns);
        if (moved > 0)
            active_ns = now_ns;
        else if (now_ns - active_ns > SPIN_NS && (runner->remaining > 0 || runner->in_flight > 0))
            rest(runner, now_ns);
        else if (now_ns - active_ns > SPIN_ALONE_NS)
            sched_yield(); /* a server may share this CPU */
    }
    runner->result.elapsed_ns = now_ns - runner->began_ns;
    visit_counters(runner, add_counter);
}
