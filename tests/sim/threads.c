/* The nodes' threads take turns in a random order, and sleep when they really would. */
#include "tests/sim/sim.h"

enum { MOST_STEPS = 10000000 };

/* A worker that has polled in vain this often takes longer between turns. Packets hurry it. */
enum { EAGER_TURNS = 2 };

struct thread {
    struct sim_node *node;
    void (*run)(struct sim_node *node, uint32_t index);
    uint32_t index;
    uint64_t due_ns;
};

/* Each node's next thread is looked for again only once the node has been stirred. */
static struct thread next_threads[SIM_NODES];
static uint32_t stirred;

void threads_stir(uint32_t party)
{
    stirred |= 1U << party;
}

void threads_start(struct sim_node *node)
{
    for (int i = 0; i < SIM_WORKERS; i++) {
        node->turn_ns[i] = node->write_ns[i] = sim.now_ns;
        node->stale_ns[i] = 0;
        node->idle_turns[i] = 0;
    }
}

void threads_wake_writer(struct sim_node *node, uint32_t worker)
{
    uint64_t due_ns = sim.now_ns + sim_below(node->disk_slowness_ns);

    node->write_ns[worker] = MIN(node->write_ns[worker], due_ns);
}

void threads_poke_worker(struct sim_node *node, uint32_t worker, bool wakes)
{
    uint64_t soon_ns = sim.now_ns + sim_below(10 * NS_PER_US);

    if (wakes || worker_is_polling(node->server->workers[worker]))
        node->turn_ns[worker] = MIN(node->turn_ns[worker], soon_ns);
}

static void run_worker(struct sim_node *node, uint32_t index)
{
    struct worker *worker = node->server->workers[index];
    uint64_t *next_ns = &node->turn_ns[index];
    bool stale = node->stale_ns[index] != 0;
    uint64_t now_ns = stale ? node->stale_ns[index] : clock_local_ns(&node->clock);
    uint64_t unix_ms = stale ? node->stale_unix_ms : clock_wall_ms(&node->clock);

    node->stale_ns[index] = 0;
    sim.tallies.stale_clocks += stale;
    worker->loop.woken = false;
    bool worked = worker_turn(worker, now_ns, unix_ms) || stale;
    uint32_t idle_turns = node->idle_turns[index] = worked ? 0 : node->idle_turns[index] + 1;
    if (worked)
        *next_ns = sim.now_ns + 1 + sim_below(10 * NS_PER_US);
    else if (worker_is_polling(worker))
        *next_ns =
            sim.now_ns + 1 + sim_below(idle_turns > EAGER_TURNS ? 4 * NS_PER_MS : NS_PER_MS / 2);
    else
        *next_ns =
            MAX(clock_true_ns(&node->clock, worker_next_duty_ns(worker)), sim.now_ns + NS_PER_US);
}

static void run_writer(struct sim_node *node, uint32_t index)
{
    bool worked;
    struct error err;

    node->write_ns[index] = NEVER;
    if (storage_write_step(node->storage, index, clock_local_ns(&node->clock), &worked, &err)) {
        if (!node->disk->failing)
            sim_fail("a writer died on a sound disk: %s", err.text);
        node_stop(node, false);
    } else if (worked) {
        threads_wake_writer(node, index);
    } else {
        uint64_t due_ns = clock_true_ns(&node->clock, storage_next_write_ns(node->storage, index));

        node->write_ns[index] = MIN(node->write_ns[index], MAX(due_ns, sim.now_ns + 1));
    }
}

static void consider(struct thread *soonest, struct thread thread, uint64_t held_until_ns)
{
    thread.due_ns = MAX(thread.due_ns, MAX(held_until_ns, thread.node->paused_until_ns));
    if (thread.due_ns < soonest->due_ns)
        *soonest = thread;
}

static bool take_news(struct caller *caller)
{
    bool news = caller->news;

    caller->news = false;
    return news;
}

static void consider_host(struct thread *soonest, struct sim_node *node)
{
    struct sim_host *host = &node->host;

    if (take_news(&host->callers[SIM_WORKERS]) || host->loop.inbox || host->loop.woken) {
        uint64_t soon_ns = sim.now_ns + sim_below(30 * NS_PER_US);

        host->loop.woken = false;
        host->step_ns = MIN(host->step_ns, soon_ns);
    }
    consider(soonest, (struct thread){node, host_run_agent, 0, host->step_ns}, 0);
    consider(soonest, (struct thread){node, host_store_note, 0, host->note_ns},
             node->disk_hung_until_ns);
}

static void consider_node(struct thread *soonest, struct sim_node *node)
{
    sim.running = node;
    loop_run_jobs(&node->server->control);
    loop_run_timers(&node->server->control, clock_local_ns(&node->clock));
    for (uint32_t i = 0; i < node->server->config.workers; i++) {
        const struct loop *loop = &node->server->workers[i]->loop;

        if (take_news(&node->host.callers[i]) || loop->inbox || loop->woken)
            threads_poke_worker(node, i, true);
        consider(soonest, (struct thread){node, run_worker, i, node->turn_ns[i]},
                 node->workers_paused_until_ns);
        if (node->storage)
            consider(soonest, (struct thread){node, run_writer, i, node->write_ns[i]},
                     node->disk_hung_until_ns);
    }
    for (uint32_t i = 0; i < COUNT_OF(node->tier.io_ns) && sim.tier; i++)
        consider(soonest, (struct thread){node, sim_tier_run_io, i, node->tier.io_ns[i]},
                 node->tier.hung_until_ns);
    if (sim.managed)
        consider_host(soonest, node);
}

static struct thread find_soonest(void)
{
    const struct thread *soonest = next_threads;

    for (uint32_t i = 0; i < sim.members.count; i++) {
        struct sim_node *node = &sim.nodes[i];

        if (stirred >> i & 1) {
            stirred &= ~(1U << i);
            next_threads[i].due_ns = NEVER;
            if (node->server)
                consider_node(&next_threads[i], node);
            /* The control thread has no turns, so its timers are checked at each step. */
            if (node->server &&
                (node->server->control.inbox || !list_is_empty(&node->server->control.timers)))
                threads_stir(i);
        }
        if (next_threads[i].due_ns < soonest->due_ns)
            soonest = &next_threads[i];
    }
    return *soonest;
}

void sim_run(uint64_t until_ns, const bool *interrupt)
{
    stirred = UINT32_MAX;
    for (uint64_t steps = 0; !interrupt || !*interrupt; steps++) {
        struct thread soonest = find_soonest();

        if (steps > MOST_STEPS)
            sim_fail("the nodes never come to rest");
        uint64_t packet_ns = network_next_ns();
        uint64_t etcd_ns = etcd_next_ns();
        uint64_t next_ns = MIN(MIN(until_ns, etcd_ns), MIN(soonest.due_ns, packet_ns));
        sim.now_ns = MAX(sim.now_ns, next_ns);
        if (next_ns == until_ns)
            return;
        if (etcd_ns == next_ns) {
            etcd_run_next();
        } else if (packet_ns <= soonest.due_ns) {
            network_deliver_next();
        } else {
            sim.running = soonest.node;
            soonest.run(soonest.node, soonest.index);
            threads_stir(node_index(soonest.node));
        }
    }
}
