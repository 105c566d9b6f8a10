#include "client/kvbench/runner_pool.h"

#include <errno.h>
#include <inttypes.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "client/kvbench/dialect.h"
#include "client/kvbench/key.h"
#include "client/kvbench/progress.h"
#include "client/kvbench/workload.h"
#include "proto/memory/gpu.h"

enum { WATCH_NS = 250000000 };

/* Makes a runner's read of its trace fail with EINTR, since more input may never come. */
enum { END_READ_SIGNAL = SIGURG };

static atomic_bool interrupted;

static void on_interrupt(int signal_number)
{
    (void)signal_number;
    atomic_store(&interrupted, true);
}

static void do_nothing(int signal_number)
{
    (void)signal_number;
}

void catch_interrupts(void)
{
    struct sigaction action = {.sa_handler = on_interrupt,
                               .sa_flags = (int)(SA_RESETHAND | SA_RESTART)};

    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
    sigaction(END_READ_SIGNAL, &(struct sigaction){.sa_handler = do_nothing}, NULL);
}

bool was_interrupted(void)
{
    return atomic_load(&interrupted);
}

static void *open_thread(void *runner)
{
    runner_open(runner);
    return NULL;
}

static void *run_thread(void *runner)
{
    runner_run(runner);
    return NULL;
}

/* The threads take the listed CPUs in turn. */
static size_t cpu_for(const cpu_set_t *cpus, uint64_t thread)
{
    uint64_t skip = thread % (uint64_t)CPU_COUNT(cpus);
    size_t cpu = 0;

    while (!CPU_ISSET(cpu, cpus) || skip-- > 0)
        cpu++;
    return cpu;
}

static enum status spawn(struct runner *runner, void *(*body)(void *))
{
    const cpu_set_t *cpus = &runner->plan->options.cpus;
    bool pinned = CPU_COUNT(cpus) > 0;
    size_t cpu = pinned ? cpu_for(cpus, runner->index) : 0;
    pthread_attr_t attributes;
    cpu_set_t one;

    pthread_attr_init(&attributes);
    if (pinned) {
        CPU_ZERO(&one);
        CPU_SET(cpu, &one);
        pthread_attr_setaffinity_np(&attributes, sizeof one, &one);
    }
    int code = pthread_create(&runner->thread, &attributes, body, runner);
    pthread_attr_destroy(&attributes);
    if (code == EINVAL && pinned)
        return FAIL(&runner->failure, STATUS_INVALID,
                    "--cpus: CPU %zu is not one that kvbench may use; lscpu lists them", cpu);
    errno = code;
    if (code != 0)
        return FAIL(&runner->failure, STATUS_SYSTEM, "cannot start a thread: %m; lower --threads");
    return STATUS_OK;
}

static bool join_soon(pthread_t thread)
{
    uint64_t until_ns = clock_read_ns(CLOCK_REALTIME) + WATCH_NS;
    struct timespec until = {(time_t)(until_ns / NS_PER_S), (long)(until_ns % NS_PER_S)};

    return pthread_timedjoin_np(thread, NULL, &until) != ETIMEDOUT;
}

static uint64_t count_progress(const struct runner_pool *pool)
{
    uint64_t sum = 0;

    for (uint64_t i = 0; i < pool->plan.options.threads; i++)
        sum += atomic_load_explicit(&pool->runners[i].progress, memory_order_relaxed);
    return sum;
}

/* Runs body on a thread for each runner, and waits for them all. progress may be NULL. */
static enum status on_all_threads(struct runner_pool *pool, void *(*body)(void *),
                                  struct progress *progress, struct error *err)
{
    const uint64_t threads = pool->plan.options.threads;
    uint64_t spawned = 0;

    while (spawned < threads && spawn(&pool->runners[spawned], body) == STATUS_OK)
        spawned++;
    for (uint64_t joined = 0; joined < spawned;) {
        if (spawned < threads || (was_interrupted() && pool->plan.phase != PHASE_DELETE))
            atomic_store(&pool->plan.stop, true);
        if (pool->plan.options.trace && atomic_load(&pool->plan.stop))
            pthread_kill(pool->runners[joined].thread, END_READ_SIGNAL);
        if (join_soon(pool->runners[joined].thread))
            joined++;
        else if (progress)
            progress_show(progress, count_progress(pool));
    }
    for (uint64_t i = 0; i < threads; i++) {
        if (pool->runners[i].failure.status != STATUS_OK) {
            *err = pool->runners[i].failure;
            return err->status;
        }
    }
    return STATUS_OK;
}

/* Each idle session reads another key, so that they spread over the workers. */
static enum status open_idle_session(struct runner_pool *pool, struct error *err)
{
    const struct driver *driver = pool->plan.driver;
    const struct options *o = &pool->plan.options;
    uint8_t key[OPTIONS_MAX_PREFIX + 1 + KEY_DIGITS];
    uint8_t value[1];
    kvd_op get = {
        .type = KVD_GET, .key = key, .key_size = o->prefix.size + 1 + KEY_DIGITS, .value = value};
    kvd_op *op = &get;
    void *handle;

    op_set_prefix(op, o);
    key[o->prefix.size] = '-';
    key_format(key + get.key_size, pool->idle_count);
    if (driver->connect(o, &handle, err) != STATUS_OK)
        return err->status;
    pool->idle_handles[pool->idle_count++] = handle;
    driver->submit(handle, &op, 1);
    while (driver->poll(handle, &op, 1, true) == 0)
        ;
    if (get.status != KVD_OK && get.status != KVD_NOT_FOUND && get.status != KVD_BUFFER_TOO_SMALL)
        return FAIL(err, (enum status)get.status, "%s", driver->op_error(handle, &get));
    return STATUS_OK;
}

static void allow_all_descriptors(void)
{
    struct rlimit limit;

    if (getrlimit(RLIMIT_NOFILE, &limit) == 0) {
        limit.rlim_cur = limit.rlim_max;
        setrlimit(RLIMIT_NOFILE, &limit);
    }
}

static enum status make_plan(struct plan *plan, struct error *err)
{
    const struct options *o = &plan->options;
    const struct dialect *dialect = dialect_of(o->address);

    plan->driver = dialect ? &text_driver : &native_driver;
    if (o->distribution == DIST_ZIPF || o->distribution == DIST_LATEST)
        chooser_init(&plan->chooser, o->keys, o->theta);
    if (o->verify) {
        plan->history = history_open(o->keys);
        if (!plan->history)
            return FAIL(err, STATUS_NO_MEMORY, "no memory for --verify; lower --keys");
    }
    if (o->buffers != BUFFERS_GPU)
        return STATUS_OK;
    if (dialect)
        return FAIL(err, STATUS_INVALID, "%s:// cannot reach a GPU; use --buffers host",
                    dialect->name);
    return gpu_open((int)o->gpu_device, &plan->gpu, err);
}

enum status runner_pool_open(struct runner_pool *pool, const struct options *o, struct error *err)
{
    struct plan *plan = &pool->plan;

    *pool = (struct runner_pool){.plan.options = *o};
    allow_all_descriptors();
    if (make_plan(plan, err) != STATUS_OK)
        return err->status;
    pool->runners = aligned_alloc(CACHE_LINE, o->threads * sizeof(struct runner));
    for (uint64_t i = 0; pool->runners && i < o->threads; i++)
        pool->runners[i] = (struct runner){.plan = plan, .index = i};
    pool->idle_handles = (void **)calloc(o->idle_sessions + 1, sizeof(void *));
    if (!pool->runners || !pool->idle_handles)
        return FAIL(err, STATUS_NO_MEMORY, "out of memory; lower --threads");

    /* Each runner allocates on its own thread, so that its memory lies near its CPU. */
    if (on_all_threads(pool, open_thread, NULL, err) != STATUS_OK)
        return err->status;
    snprintf(pool->transport, sizeof pool->transport, "%s", runner_transport(&pool->runners[0]));
    for (uint64_t i = 0; i < o->idle_sessions && !was_interrupted(); i++) {
        if (open_idle_session(pool, err) != STATUS_OK) {
            error_prefix(err, "idle session %" PRIu64, i + 1);
            return err->status;
        }
    }
    return STATUS_OK;
}

void runner_pool_close(struct runner_pool *pool)
{
    for (size_t i = 0; i < pool->idle_count; i++)
        pool->plan.driver->close(pool->idle_handles[i]);
    for (uint64_t i = 0; pool->runners && i < pool->plan.options.threads; i++)
        runner_close(&pool->runners[i]);
    free((void *)pool->idle_handles);
    free(pool->runners);
    history_close(pool->plan.history);
    gpu_close(pool->plan.gpu);
}

static uint64_t count_keys_used(const struct runner_pool *pool)
{
    uint64_t most = 0;

    for (uint64_t i = 0; i < pool->plan.options.threads; i++)
        most = MAX(most, workload_keys_used(&pool->runners[i]));
    return most;
}

enum status runner_pool_run(struct runner_pool *pool, enum phase phase, struct result *result,
                            struct error *err)
{
    const struct options *o = &pool->plan.options;
    uint64_t began_ns = NEVER;
    uint64_t ended_ns = 0;

    pool->plan.phase = phase;
    pool->plan.keys = phase == PHASE_DELETE ? count_keys_used(pool) : o->keys;
    atomic_store(&pool->plan.stop, false);
    for (uint64_t i = 0; i < o->threads; i++) {
        atomic_store(&pool->runners[i].progress, 0);
        /* An earlier phase's failure was reported, and must not keep the keys from being deleted.
         */
        pool->runners[i].failure.status = STATUS_OK;
    }
    struct progress progress = progress_begin(&pool->plan);
    enum status status = on_all_threads(pool, run_thread, &progress, err);

    memset(result, 0, sizeof *result);
    for (uint64_t i = 0; i < o->threads; i++) {
        const struct runner *runner = &pool->runners[i];
        result_merge(result, &runner->result);
        began_ns = MIN(began_ns, runner->began_ns);
        ended_ns = MAX(ended_ns, runner->began_ns + runner->result.elapsed_ns);
    }
    result->elapsed_ns = ended_ns - began_ns;
    progress_end(&progress, result);
    return status;
}
