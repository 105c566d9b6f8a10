/* One key of an etcd that may be slow, down or restored, and may lose or delay what it is sent. */
#include <stdlib.h>

#include "tests/sim/sim.h"

struct call {
    struct call *next;
    struct sim_node *caller; /* NULL once it has its answer, or has died */
    struct bytes wanted;
    struct bytes expected;
    uint64_t apply_ns;  /* or NEVER, as once it has been applied */
    uint64_t answer_ns; /* or NEVER, as once the answer has come */
    bool loses_answer;
    enum etcd_outcome outcome;
    struct bytes value;
};

static struct call *calls;
static struct bytes stored;
static uint64_t down_until_ns;
static uint64_t stopped_until_ns;
static uint64_t next_ns = NEVER;

static struct bytes copy_of(struct bytes bytes)
{
    uint8_t *copy = sim_alloc(bytes.size + 1);

    copy_small(copy, bytes.data, bytes.size);
    return bytes_of(copy, bytes.size);
}

static void store(struct bytes value)
{
    struct bytes copy = copy_of(value);

    free((void *)stored.data);
    stored = copy;
}

/* Frees the calls that are over, and finds the next thing to happen. */
static void tidy(void)
{
    next_ns = NEVER;
    for (struct call **at = &calls, *call; (call = *at);) {
        if (call->caller || call->apply_ns != NEVER) {
            next_ns = MIN(next_ns, MIN(call->apply_ns, call->answer_ns));
            at = &call->next;
            continue;
        }
        *at = call->next;
        free((void *)call->wanted.data);
        free((void *)call->expected.data);
        free((void *)call->value.data);
        free(call);
    }
}

static uint64_t latency_ns(void)
{
    uint64_t most_ns = sim_chance(sim.faults.etcd) ? sim.lease_ns << sim_below(3) >> 1 : NS_PER_MS;

    return 50 * NS_PER_US + sim_below(most_ns);
}

void etcd_call(struct sim_node *node, const struct etcd_call *request)
{
    uint64_t open_ns = sim.blocked_until_ns[node_index(node)][PARTY_ETCD];
    struct call *call = sim_alloc(sizeof *call);

    for (const struct call *other = calls; other; other = other->next)
        SIM_CHECK(other->caller != node);
    *call = (struct call){.next = calls,
                          .caller = node,
                          .wanted = copy_of(request->wanted),
                          .expected = copy_of(request->expected),
                          .outcome = ETCD_UNKNOWN};
    calls = call;
    call->apply_ns = MAX(sim.now_ns, open_ns) + latency_ns();
    call->answer_ns = sim.now_ns + 2 * sim.lease_ns;
    call->loses_answer = sim_chance(sim.faults.etcd / 2);
    if (sim_chance(sim.faults.etcd / 2))
        call->answer_ns = sim.now_ns + sim_below(2 * NS_PER_MS); /* its connection breaks */
    if (stopped_until_ns > sim.now_ns ||
        (MAX(down_until_ns, open_ns) > sim.now_ns && sim_below(2))) {
        call->apply_ns = NEVER;
        call->answer_ns = sim.now_ns + latency_ns();
        call->outcome = ETCD_NOT_DONE;
    }
    call->apply_ns = MAX(call->apply_ns, down_until_ns);
    tidy();
}

static void apply(struct call *call)
{
    bool swaps = call->wanted.size > 0 && bytes_equal(call->expected, stored);
    bool is_awaited = call->caller && call->answer_ns != NEVER;

    call->apply_ns = NEVER;
    if (swaps) {
        sim_trace("etcd swaps for node %d", call->caller ? (int)node_index(call->caller) : -1);
        store(call->wanted);
        maps_take(stored);
        sim.tallies.etcd_late_swaps += !is_awaited;
    }
    if (!is_awaited)
        return;

    uint64_t open_ns = sim.blocked_until_ns[PARTY_ETCD][node_index(call->caller)];
    uint64_t answer_ns = MAX(sim.now_ns, open_ns) + latency_ns();
    if (call->loses_answer || answer_ns > call->answer_ns) {
        sim.tallies.etcd_lost_answers += swaps;
        return;
    }
    call->answer_ns = answer_ns;
    call->outcome = swaps ? ETCD_SWAPPED : ETCD_READ;
    call->value = copy_of(swaps ? bytes_of(NULL, 0) : stored);
}

uint64_t etcd_next_ns(void)
{
    return next_ns;
}

void etcd_run_next(void)
{
    for (struct call *call = calls; call; call = call->next) {
        if (call->apply_ns <= sim.now_ns)
            apply(call);
        if (call->answer_ns <= sim.now_ns) {
            call->answer_ns = NEVER;
            loop_wake(&call->caller->host.loop);
            threads_stir(node_index(call->caller));
        }
    }
    tidy();
}

static struct call *call_of(const struct sim_node *node)
{
    struct call *call = calls;

    while (call && call->caller != node)
        call = call->next;
    return call;
}

bool etcd_has_call_of(const struct sim_node *node)
{
    return call_of(node) != NULL;
}

void etcd_give_answer(struct sim_node *node)
{
    static const struct error why = {STATUS_UNAVAILABLE, "the simulated etcd does not answer"};
    struct call *call = call_of(node);

    if (!call || call->answer_ns != NEVER)
        return;
    struct bytes value = call->value;
    enum etcd_outcome outcome = call->outcome;
    call->value = bytes_of(NULL, 0);
    etcd_forget(node);
    agent_take_etcd(node->host.agent, outcome, value, outcome >= ETCD_NOT_DONE ? &why : NULL);
    free((void *)value.data);
}

void etcd_forget(const struct sim_node *node)
{
    struct call *call = call_of(node);

    if (call) {
        call->caller = NULL;
        call->answer_ns = NEVER;
    }
    tidy();
}

void etcd_go_down(uint64_t until_ns)
{
    sim_trace("etcd is down for %lu ms", (until_ns - sim.now_ns) / NS_PER_MS);
    sim.tallies.etcd_outages++;
    down_until_ns = MAX(down_until_ns, until_ns);
}

bool etcd_is_quiet(void)
{
    for (const struct call *call = calls; call; call = call->next)
        if (call->wanted.size > 0 && call->apply_ns != NEVER)
            return false;
    return down_until_ns <= sim.now_ns;
}

void etcd_restore(struct bytes value, uint64_t until_ns)
{
    stopped_until_ns = until_ns;
    sim_trace("etcd is restored%s", value.size > 0 ? "" : ", empty");
    sim.tallies.etcd_restores++;
    store(value);
}

struct bytes etcd_value(void)
{
    return stored;
}

void etcd_end(void)
{
    for (struct call *call = calls; call; call = call->next)
        call->apply_ns = NEVER;
    tidy();
    SIM_CHECK(!calls);
    free((void *)stored.data);
    stored = bytes_of(NULL, 0);
    down_until_ns = stopped_until_ns = 0;
}
