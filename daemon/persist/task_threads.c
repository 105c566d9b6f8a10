#include "daemon/persist/task_threads.h"

#include <errno.h>
#include <semaphore.h>
#include <stdlib.h>

#include "daemon/base/log.h"
#include "daemon/base/supervisor.h"
#include "proto/base/clock.h"
#include "proto/base/units.h"

#define WATCH_NS (100 * NS_PER_MS)
#define REPORT_NS NS_PER_S
#define LOG_NS (5 * NS_PER_S)

struct task_threads {
    struct task *task;
    atomic_uint busy;
    atomic_bool ending;
    sem_t ended;
};

struct task_thread {
    struct task_threads *threads;
    uint32_t number;
    int cpu;
    pthread_t thread;
    enum status status;
    struct error err;
};

/* On the worker's own CPU, so that the pages it touches first are near that worker. */
static void move_to(int cpu)
{
    cpu_set_t cpus;

    CPU_ZERO(&cpus);
    CPU_SET((size_t)cpu, &cpus);
    pthread_setaffinity_np(pthread_self(), sizeof cpus, &cpus);
}

static void *work(void *argument)
{
    static const struct timespec rest = {.tv_nsec = NS_PER_MS};
    struct task_thread *part = argument;
    struct task_threads *threads = part->threads;
    bool counted = false;

    pthread_setname_np(pthread_self(), threads->task->name);
    if (part->cpu >= 0)
        move_to(part->cpu);
    while (!atomic_load(&threads->ending)) {
        bool done = false;

        part->status = threads->task->step(threads->task, part->number, &done, &part->err);
        if (part->status == STATUS_OK && !done)
            continue;
        if (part->status != STATUS_OK || (!counted && atomic_fetch_sub(&threads->busy, 1) == 1)) {
            atomic_store(&threads->ending, true);
            sem_post(&threads->ended);
            break;
        }
        counted = true;
        nanosleep(&rest, NULL);
    }
    return NULL;
}

static void report(const struct task *task, uint64_t done, bool to_log)
{
    uint64_t total = MAX(task->total_bytes, done);
    unsigned percent = (unsigned)(100.0 * (double)done / (double)total);
    char size[UNITS_TEXT_SIZE];

    units_format_bytes(size, task->file_bytes);
    supervisor_progress("%s data: %u%% of %s", task->name, percent, size);
    if (to_log)
        log_info("%s data: %u%% of %s", task->name, percent, size);
}

/* Returns when the threads have ended, or with may_stop, at a signal. */
static void watch(struct task_threads *threads, bool may_stop)
{
    uint64_t report_ns = clock_now_ns() + WATCH_NS;
    uint64_t log_ns = 0;
    uint64_t reported = 0;

    while (!atomic_load(&threads->ending) && !(may_stop && supervisor_wants_stop())) {
        uint64_t now_ns = clock_now_ns();
        uint64_t done = atomic_load_explicit(&threads->task->done_bytes, memory_order_relaxed);
        struct timespec until = {.tv_sec = (time_t)((now_ns + WATCH_NS) / NS_PER_S),
                                 .tv_nsec = (long)((now_ns + WATCH_NS) % NS_PER_S)};

        if (now_ns >= report_ns && done > reported) {
            report(threads->task, done, now_ns >= log_ns);
            log_ns = now_ns >= log_ns ? now_ns + LOG_NS : log_ns;
            report_ns = now_ns + REPORT_NS;
            reported = done;
        }
        sem_clockwait(&threads->ended, CLOCK_MONOTONIC, &until);
    }
}

static enum status first_failure(const struct task_thread *parts, uint32_t count, struct error *err)
{
    for (uint32_t i = 0; i < count; i++) {
        if (parts[i].status != STATUS_OK) {
            *err = parts[i].err;
            return parts[i].status;
        }
    }
    return STATUS_OK;
}

enum status task_threads_run(const struct server *server, struct task *task, bool may_stop,
                             struct error *err)
{
    struct task_threads threads = {.task = task, .busy = task->parts};
    struct task_thread *parts = calloc(task->parts, sizeof *parts);
    uint32_t started = 0;
    int failure = parts ? 0 : ENOMEM;

    sem_init(&threads.ended, 0, 0);
    while (failure == 0 && started < task->parts) {
        struct task_thread *part = &parts[started];

        *part = (struct task_thread){
            .threads = &threads, .number = started, .cpu = server->workers[started]->cpu};
        failure = pthread_create(&part->thread, NULL, work, part);
        started += failure == 0;
    }
    if (failure == 0)
        watch(&threads, may_stop);
    atomic_store(&threads.ending, true);
    for (uint32_t i = 0; i < started; i++)
        pthread_join(parts[i].thread, NULL);

    enum status status = first_failure(parts, started, err);
    errno = failure;
    if (status == STATUS_OK && failure != 0) {
        log_warning("%s on one thread, since no more can start: %m", task->name);
        status = FAIL(err, STATUS_LIMIT, "no threads for %s", task->name);
    } else if (status == STATUS_OK && atomic_load(&threads.busy) > 0) {
        status = FAIL(err, STATUS_CANCELLED, "stopped while %s", task->name);
    }
    sem_destroy(&threads.ended);
    free(parts);
    return status;
}
