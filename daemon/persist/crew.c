#include "daemon/persist/crew.h"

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

struct crew {
    struct task *task;
    atomic_uint busy;
    atomic_bool ending;
    sem_t ended;
};

struct hand {
    struct crew *crew;
    uint32_t part;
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
    struct hand *hand = argument;
    struct crew *crew = hand->crew;
    bool done = false;

    pthread_setname_np(pthread_self(), crew->task->name);
    if (hand->cpu >= 0)
        move_to(hand->cpu);
    while (!atomic_load(&crew->ending)) {
        hand->status = crew->task->step(crew->task, hand->part, &hand->err);
        if (hand->status == STATUS_AGAIN)
            continue;
        if (hand->status != STATUS_OK || (!done && atomic_fetch_sub(&crew->busy, 1) == 1)) {
            atomic_store(&crew->ending, true);
            sem_post(&crew->ended);
            break;
        }
        done = true;
        nanosleep(&rest, NULL);
    }
    return NULL;
}

static void report(const struct task *task, uint64_t done, bool to_log)
{
    uint64_t total = MAX(task->total_bytes, done);
    unsigned percent = (unsigned)(100.0 * (double)done / (double)total);
    char size[UNITS_TEXT_SIZE];

    units_format_bytes(size, total);
    supervisor_progress("%s data: %u%% of %s", task->name, percent, size);
    if (to_log)
        log_info("%s data: %u%% of %s", task->name, percent, size);
}

/* Returns when the crew has ended, or with may_stop, at a signal. */
static void watch(struct crew *crew, bool may_stop)
{
    uint64_t report_ns = clock_now_ns() + WATCH_NS;
    uint64_t log_ns = 0;
    uint64_t reported = 0;

    while (!atomic_load(&crew->ending) && !(may_stop && supervisor_wants_stop())) {
        uint64_t now_ns = clock_now_ns();
        uint64_t done = atomic_load_explicit(&crew->task->done_bytes, memory_order_relaxed);
        struct timespec until = {.tv_sec = (time_t)((now_ns + WATCH_NS) / NS_PER_S),
                                 .tv_nsec = (long)((now_ns + WATCH_NS) % NS_PER_S)};

        if (now_ns >= report_ns && done > reported) {
            report(crew->task, done, now_ns >= log_ns);
            log_ns = now_ns >= log_ns ? now_ns + LOG_NS : log_ns;
            report_ns = now_ns + REPORT_NS;
            reported = done;
        }
        sem_clockwait(&crew->ended, CLOCK_MONOTONIC, &until);
    }
}

static enum status outcome(const struct crew *crew, const struct hand *hands, struct error *err)
{
    for (uint32_t i = 0; i < crew->task->parts; i++) {
        if (hands[i].status != STATUS_OK && hands[i].status != STATUS_AGAIN) {
            *err = hands[i].err;
            return hands[i].status;
        }
    }
    if (atomic_load(&crew->busy) > 0)
        return FAIL(err, STATUS_AGAIN, "stopped while %s", crew->task->name);
    return STATUS_OK;
}

enum status crew_run(const struct server *server, struct task *task, bool may_stop,
                     struct error *err)
{
    struct crew crew = {.task = task, .busy = task->parts};
    struct hand *hands = calloc(task->parts, sizeof *hands);
    uint32_t started = 0;
    int failure = hands ? 0 : ENOMEM;

    sem_init(&crew.ended, 0, 0);
    while (failure == 0 && started < task->parts) {
        struct hand *hand = &hands[started];

        *hand = (struct hand){.crew = &crew, .part = started, .cpu = server->workers[started]->cpu};
        failure = pthread_create(&hand->thread, NULL, work, hand);
        started += failure == 0;
    }
    if (failure == 0)
        watch(&crew, may_stop);
    atomic_store(&crew.ending, true);
    for (uint32_t i = 0; i < started; i++)
        pthread_join(hands[i].thread, NULL);

    errno = failure;
    enum status status = failure == 0 ? outcome(&crew, hands, err)
                                      : FAIL(err, STATUS_SYSTEM,
                                             "cannot start a thread for %s: %m; raise the limit "
                                             "on processes, or use fewer workers",
                                             task->name);
    sem_destroy(&crew.ended);
    free(hands);
    return status;
}
