/* The simulated daemon: its workers and writers take turns in a random order, and really sleep. */
#include <errno.h>
#include <stdio.h>

#include "tests/sim/sim.h"
#include "tests/support/virtual_disk.h"

#define UNIX_START_MS UINT64_C(1800000000000)

static struct virtual_disk *disk;
static struct storage *storage;
static struct storage_worker parts[SIM_WORKERS];
static uint64_t turn_ns[SIM_WORKERS];
static uint64_t write_ns[SIM_WORKERS];
static uint64_t disk_slowness_ns;
static uint32_t last_workers;

static uint64_t read_clock(void)
{
    return sim.now_ns;
}

static uint64_t read_unix_ms(void)
{
    return UNIX_START_MS + sim.now_ns / NS_PER_MS;
}

static void wake_worker(void *context, uint32_t worker)
{
    (void)context;
    loop_wake(&sim.server->workers[worker]->loop);
}

static void wake_writer(void *context, uint32_t worker)
{
    uint64_t due_ns = sim.now_ns + sim_below(disk_slowness_ns);

    (void)context;
    write_ns[worker] = MIN(write_ns[worker], due_ns);
}

void node_sim_begin(void)
{
    disk = sim.persistent ? virtual_disk_create(sim_below(UINT64_MAX)) : NULL;
    disk_slowness_ns = NS_PER_US << sim_below(12);
}

void node_sim_end(void)
{
    if (disk)
        virtual_disk_destroy(disk);
}

static enum status open_storage(struct server *server, struct error *err)
{
    for (uint32_t i = 0; i < server->config.workers; i++)
        parts[i] =
            (struct storage_worker){server->workers[i]->partition, &server->workers[i]->counters};
    struct storage_config config = {.disk = &disk->disk,
                                    .mode = sim.mode,
                                    .pool = server->pool,
                                    .workers = parts,
                                    .worker_count = server->config.workers,
                                    .memory = sim.memory,
                                    .evict = sim.evict,
                                    .members = &server->config.members,
                                    .random = sim_below(UINT64_MAX),
                                    .unix_ms = read_unix_ms(),
                                    .now_ns = read_clock,
                                    .buffer_size = 32 << 10,
                                    .slack = (64 << 10) << sim_below(4),
                                    .wake_worker = wake_worker,
                                    .wake_writer = wake_writer};
    return storage_open(&config, &storage, err);
}

static void start_with(uint32_t workers)
{
    struct server_config config = {.memory = sim.memory,
                                   .evict = sim.evict,
                                   .workers = workers,
                                   .max_sessions = 64,
                                   .sessions_memory = 16 << 20,
                                   .cluster = "simulated",
                                   .random = sim_fill,
                                   .now_ns = read_clock,
                                   .unix_ms = read_unix_ms};
    uint64_t failed_before = sim.tallies.failed_allocations;
    struct error err;

    sim.now_ns += NS_PER_MS;
    members_add(&config.members, "node", &err);
    enum status status = server_open(&config, &sim.server, &err);
    if (status == STATUS_OK && disk && (status = open_storage(sim.server, &err)) != STATUS_OK) {
        server_close(sim.server);
        sim.server = NULL;
        storage = NULL;
    }
    /* Each worker has a fixed cost, so a full store may need its old number of them. */
    if (status == STATUS_FULL && workers != last_workers) {
        start_with(last_workers);
        return;
    }
    last_workers = status == STATUS_OK ? workers : last_workers;
    bool troubled = sim.tallies.failed_allocations > failed_before ||
                    (disk && (disk->failing || disk->capacity != UINT64_MAX));
    if (status != STATUS_OK && !troubled)
        sim_fail("the server does not start: %s", err.text);
    for (int i = 0; i < SIM_WORKERS; i++)
        turn_ns[i] = write_ns[i] = sim.now_ns;
    if (status != STATUS_OK)
        node_sim_mend_disk();
}

void node_sim_start(void)
{
    start_with(1 + (uint32_t)sim_below(SIM_WORKERS));
}

void node_sim_trouble_disk(void)
{
    if (!disk)
        return;
    if (sim.mode == STORAGE_ALWAYS && sim_below(2)) {
        sim.tallies.failed_calls++;
        disk->fail_after = 1 + sim_below(30);
        disk->fail_errno = EIO;
        disk->keeps_failing = true;
    } else if (sim.mode != STORAGE_SHUTDOWN) {
        disk->capacity = virtual_disk_used(disk) + sim_below(64 << 10);
    }
}

void node_sim_mend_disk(void)
{
    if (!disk)
        return;
    disk->capacity = UINT64_MAX;
    disk->fail_after = 0;
    /* One that has failed stays so until the daemon has died of it. */
    disk->failing &= sim.server != NULL;
}

void node_sim_settle(void)
{
    if (sim.server && disk && disk->failing)
        node_sim_stop(false);
    node_sim_mend_disk();
    if (!sim.server)
        node_sim_start();
}

static void check_nothing_is_held(void)
{
    struct counters sum;

    for (uint32_t i = 0; i < sim.server->config.workers; i++)
        partition_publish_stats(sim.server->workers[i]->partition);
    server_read_counters(sim.server, &sum);
    SIM_CHECK(sum.sessions == 0 && sum.lanes == 0 && sum.sessions_memory == 0);
    SIM_CHECK(sum.pins == 0);
    SIM_CHECK(sum.bad_frames == 0);
    SIM_CHECK(sum.memory_used <= sim.memory);
    sim.tallies.evictions += sum.evictions;
    sim.tallies.cleaned_bytes += sum.cleaned_bytes;
    sim.tallies.compactions += sum.compactions;
}

void node_sim_check_idle(void)
{
    struct counters sum;

    server_read_counters(sim.server, &sum);
    SIM_CHECK(sum.sessions == 0 && sum.sessions_memory == 0);
    for (uint32_t i = 0; i < sim.server->config.workers; i++)
        SIM_CHECK(!worker_is_polling(sim.server->workers[i]));
}

void node_sim_stop(bool cleanly)
{
    uint32_t failing_allocations = sim.faults.allocation;
    struct error err;

    /* A stop that finds no memory says so, and is then a crash. */
    sim.faults.allocation = 0;
    wires_cut();
    server_end_sessions(sim.server);
    cleanly &= !disk || !disk->failing;
    if (cleanly)
        node_sim_mend_disk();
    if (storage && cleanly && storage_stop(storage, &err) != STATUS_OK)
        sim_fail("the server does not stop cleanly: %s", err.text);
    if (storage)
        storage_close(storage);
    storage = NULL;
    check_nothing_is_held();
    server_close(sim.server);
    sim.server = NULL;

    *(cleanly ? &sim.tallies.clean_restarts : &sim.tallies.crashes) += 1;
    if (disk && disk->failing)
        node_sim_mend_disk();
    if (disk && sim_below(2)) {
        sim.tallies.power_losses++;
        virtual_disk_lose_power(disk);
    }
    sim.faults.allocation = failing_allocations;
}

void node_sim_poke(uint32_t worker, bool wakes)
{
    uint64_t soon_ns = sim.now_ns + sim_below(10 * NS_PER_US);

    if (wakes || worker_is_polling(sim.server->workers[worker]))
        turn_ns[worker] = MIN(turn_ns[worker], soon_ns);
}

static void turn(struct worker *worker)
{
    uint64_t *next_ns = &turn_ns[worker->index];

    worker->loop.woken = false;
    if (worker_turn(worker, sim.now_ns, read_unix_ms()))
        *next_ns = sim.now_ns + 1 + sim_below(10 * NS_PER_US);
    else if (worker_is_polling(worker))
        *next_ns = sim.now_ns + 1 + sim_below(500 * NS_PER_US);
    else
        *next_ns = MAX(worker_next_duty_ns(worker), sim.now_ns + NS_PER_US);
}

static void write_step(uint32_t worker)
{
    struct error err;

    write_ns[worker] = NEVER;
    bool worked;
    enum status status = storage_write_step(storage, worker, sim.now_ns, &worked, &err);
    if (status == STATUS_OK && worked)
        wake_writer(NULL, worker);
    else if (status == STATUS_OK)
        write_ns[worker] =
            MIN(write_ns[worker], MAX(storage_next_write_ns(storage, worker), sim.now_ns + 1));
    else if (disk->failing)
        node_sim_stop(false);
    else
        sim_fail("a writer died on a sound disk: %s", err.text);
}

/* The soonest of the server's threads: a worker, or SIM_WORKERS more for its writer. */
static uint64_t next_thread(uint32_t *thread)
{
    uint64_t soonest_ns = NEVER;

    for (uint32_t i = 0; sim.server && i < sim.server->config.workers; i++) {
        const struct worker *worker = sim.server->workers[i];
        if (worker->loop.inbox || worker->loop.woken)
            node_sim_poke(i, true);
        bool writes = storage && sim.mode != STORAGE_SHUTDOWN && write_ns[i] < turn_ns[i];
        if ((writes ? write_ns[i] : turn_ns[i]) < soonest_ns) {
            soonest_ns = writes ? write_ns[i] : turn_ns[i];
            *thread = writes ? SIM_WORKERS + i : i;
        }
    }
    return MAX(soonest_ns, sim.stalled_until_ns);
}

void sim_run(uint64_t until_ns, const bool *interrupt)
{
    for (uint64_t steps = 0; !interrupt || !*interrupt; steps++) {
        uint32_t thread = 0;

        if (steps > 10000000)
            sim_fail("the server never comes to rest");
        if (sim.server) {
            loop_run_jobs(&sim.server->control);
            loop_run_timers(&sim.server->control, sim.now_ns);
        }
        uint64_t thread_ns = next_thread(&thread);
        uint64_t packet_ns = network_next_ns();
        uint64_t next_ns = MIN(until_ns, MIN(thread_ns, packet_ns));
        sim.now_ns = MAX(sim.now_ns, next_ns);
        if (next_ns == until_ns)
            return;
        if (packet_ns <= thread_ns)
            network_deliver_next();
        else if (thread < SIM_WORKERS)
            turn(sim.server->workers[thread]);
        else
            write_step(thread - SIM_WORKERS);
    }
}
