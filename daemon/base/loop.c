#include "daemon/base/loop.h"

#include <semaphore.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "proto/base/clock.h"

enum status loop_open(struct loop *loop, struct error *err)
{
    memset(loop, 0, sizeof *loop);
    list_init(&loop->timers);
    loop->epoll_fd = epoll_create1(EPOLL_CLOEXEC);
    loop->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    loop->events = calloc(LOOP_MAX_EVENTS, sizeof *loop->events);

    /* Edge-triggered, so that it need never be read. */
    struct epoll_event event = {.events = EPOLLIN | EPOLLET};
    if (loop->epoll_fd >= 0 && loop->wake_fd >= 0 && loop->events &&
        epoll_ctl(loop->epoll_fd, EPOLL_CTL_ADD, loop->wake_fd, &event) == 0)
        return STATUS_OK;
    error_set(err, STATUS_SYSTEM, "cannot make an event loop: %m; check ulimit -n");
    loop_close(loop);
    return STATUS_SYSTEM;
}

void loop_close(struct loop *loop)
{
    loop_stop(loop);
    while (loop_run_jobs(loop))
        continue;
    if (loop->epoll_fd >= 0)
        close(loop->epoll_fd);
    if (loop->wake_fd >= 0)
        close(loop->wake_fd);
    free(loop->events);
    loop->epoll_fd = loop->wake_fd = -1;
    loop->events = NULL;
}

static void *run(void *argument)
{
    struct loop *loop = argument;

    while (!atomic_load(&loop->stopping)) {
        loop_run_jobs(loop);
        loop_run_timers(loop, clock_now_ns());
        loop_run_watches(loop, NEVER);
    }
    return NULL;
}

enum status loop_start_with(struct loop *loop, const char *name, void *(*body)(void *),
                            struct error *err)
{
    atomic_store(&loop->stopping, false);
    int code = pthread_create(&loop->thread, NULL, body, loop);
    if (code != 0)
        return FAIL(err, STATUS_SYSTEM, "cannot start the thread %s: %s; check ulimit -u", name,
                    strerror(code));
    pthread_setname_np(loop->thread, name);
    loop->has_thread = true;
    return STATUS_OK;
}

enum status loop_start(struct loop *loop, const char *name, struct error *err)
{
    return loop_start_with(loop, name, run, err);
}

void loop_stop(struct loop *loop)
{
    if (!loop->has_thread)
        return;
    atomic_store(&loop->stopping, true);
    loop_wake(loop);
    pthread_join(loop->thread, NULL);
    loop->has_thread = false;
}

/* Pairs with loop_run_watches(): either it sees our news, or we see that it sleeps. */
static void end_sleep(struct loop *loop)
{
    if (atomic_load(&loop->asleep) && atomic_exchange(&loop->asleep, false))
        eventfd_write(loop->wake_fd, 1);
}

void loop_wake(struct loop *loop)
{
    atomic_store(&loop->woken, true);
    end_sleep(loop);
}

bool loop_post(struct loop *loop, struct job *job)
{
    if (atomic_exchange(&job->queued, true))
        return false;
    job->next = atomic_load_explicit(&loop->inbox, memory_order_relaxed);
    while (!atomic_compare_exchange_weak(&loop->inbox, &job->next, job))
        continue;
    end_sleep(loop);
    return true;
}

bool loop_run_jobs(struct loop *loop)
{
    if (LIKELY(!atomic_load_explicit(&loop->inbox, memory_order_relaxed)))
        return false;

    struct job *oldest = NULL;
    for (struct job *job = atomic_exchange(&loop->inbox, NULL), *next; job; job = next) {
        next = job->next;
        job->next = oldest;
        oldest = job;
    }
    for (struct job *job = oldest, *next; job; job = next) {
        next = job->next;
        /* An exchange, so that the job sees what was done by a poster that found it queued. */
        (void)atomic_exchange(&job->queued, false);
        job->run(job);
    }
    return true;
}

struct posted_call {
    struct job job;
    void (*function)(void *context);
    void *context;
    sem_t done;
};

static void run_call(struct job *job)
{
    struct posted_call *call = CONTAINER_OF(job, struct posted_call, job);

    call->function(call->context);
    sem_post(&call->done);
}

void loop_call(struct loop *loop, void (*function)(void *context), void *context)
{
    struct posted_call call = {.job.run = run_call, .function = function, .context = context};

    if (!loop->has_thread) {
        function(context);
        return;
    }
    sem_init(&call.done, 0, 0);
    loop_post(loop, &call.job);
    while (sem_wait(&call.done) != 0)
        continue;
    sem_destroy(&call.done);
}

enum status loop_watch(struct loop *loop, struct watch *watch, uint32_t events, struct error *err)
{
    struct epoll_event event = {.events = events, .data.ptr = watch};

    if (events == 0)
        loop_unwatch(loop, watch);
    if (events == watch->events)
        return STATUS_OK;
    if (epoll_ctl(loop->epoll_fd, watch->events ? EPOLL_CTL_MOD : EPOLL_CTL_ADD, watch->fd, &event))
        return FAIL(err, STATUS_SYSTEM,
                    "cannot watch a descriptor: %m; check fs.epoll.max_user_watches");
    watch->events = events;
    return STATUS_OK;
}

void loop_unwatch(struct loop *loop, struct watch *watch)
{
    if (watch->events == 0)
        return;
    epoll_ctl(loop->epoll_fd, EPOLL_CTL_DEL, watch->fd, NULL);
    watch->events = 0;
    for (int i = 0; i < loop->event_count; i++)
        if (loop->events[i].data.ptr == watch)
            loop->events[i].data.ptr = NULL;
}

void loop_cancel_timer(struct timer *timer)
{
    if (timer->link.next)
        list_remove(&timer->link);
}

void loop_set_timer(struct loop *loop, struct timer *timer, uint64_t due_ns)
{
    loop_cancel_timer(timer);
    timer->due_ns = due_ns;

    /* Most timers go last. */
    struct list *before = loop->timers.prev;
    while (before != &loop->timers && CONTAINER_OF(before, struct timer, link)->due_ns > due_ns)
        before = before->prev;
    list_append(before->next, &timer->link);
}

static uint64_t next_due_ns(const struct loop *loop)
{
    return list_is_empty(&loop->timers) ? NEVER
                                        : LIST_FIRST_OF(&loop->timers, struct timer, link)->due_ns;
}

bool loop_run_timers(struct loop *loop, uint64_t now_ns)
{
    bool ran = false;

    for (; next_due_ns(loop) <= now_ns; ran = true) {
        struct timer *timer = LIST_FIRST_OF(&loop->timers, struct timer, link);
        list_remove(&timer->link);
        timer->fire(timer);
    }
    return ran;
}

bool loop_run_watches(struct loop *loop, uint64_t until_ns)
{
    int wait_ms = 0;

    if (until_ns != 0) {
        atomic_store(&loop->asleep, true);
        if (!atomic_exchange(&loop->woken, false) && !atomic_load(&loop->inbox))
            wait_ms = clock_wait_ms(clock_now_ns(), MIN(until_ns, next_due_ns(loop)));
    }
    loop->event_count = epoll_wait(loop->epoll_fd, loop->events, LOOP_MAX_EVENTS, wait_ms);
    if (until_ns != 0)
        atomic_store(&loop->asleep, false);

    bool ran = false;
    for (int i = 0; i < loop->event_count; i++) {
        struct watch *watch = loop->events[i].data.ptr;
        if (watch) {
            watch->ready(watch, loop->events[i].events);
            ran = true;
        }
    }
    loop->event_count = 0;
    return ran;
}
