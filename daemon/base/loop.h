/*
 * An event loop: descriptors, timers, and jobs that other threads post. Each of the daemon's
 * threads runs one, and threads talk only by posting jobs.
 *
 * Threads: the loop's own, except where noted. Until it runs, that is the thread that opened it.
 */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "proto/base/error.h"
#include "proto/base/list.h"

/* Jobs run in the order posted. One is embedded in what it works on, so posting cannot fail. */
struct job {
    void (*run)(struct job *job);
    struct job *next;
    atomic_bool queued;
};

struct watch {
    void (*ready)(struct watch *watch, uint32_t events);
    int fd;
    uint32_t events; /* what it is watched for, or 0 */
};

/* Zero it, and set fire, before its first use. */
struct timer {
    void (*fire)(struct timer *timer);
    uint64_t due_ns;
    struct list link;
};

enum { LOOP_MAX_EVENTS = 64 };

struct epoll_event;

struct loop {
    /* The only words that other threads write. */
    _Alignas(CACHE_LINE) _Atomic(struct job *) inbox;
    atomic_bool asleep;
    atomic_bool woken;
    atomic_bool stopping;

    _Alignas(CACHE_LINE) int epoll_fd;
    int wake_fd;
    struct list timers; /* soonest first */
    struct epoll_event *events;
    int event_count;
    pthread_t thread;
    bool has_thread;
};

enum status loop_open(struct loop *loop, struct error *err);

/* Stops the loop's thread if it has one, runs the jobs that are left, and frees the loop. */
void loop_close(struct loop *loop);

/* Runs the loop on a new thread with this name. */
enum status loop_start(struct loop *loop, const char *name, struct error *err);

/* The same with a body of its own, which gets the loop and returns once `stopping` is set. */
enum status loop_start_with(struct loop *loop, const char *name, void *(*body)(void *),
                            struct error *err);

/* From another thread: ends and joins the loop's thread. The loop is then the caller's. */
void loop_stop(struct loop *loop);

/* Any thread. Returns false, and does nothing, if the job is already waiting to run. */
bool loop_post(struct loop *loop, struct job *job);

/* Any thread. Ends the current sleep, or else the next. */
void loop_wake(struct loop *loop);

/* From another thread: runs function(context) on the loop, or here if it has no thread. */
void loop_call(struct loop *loop, void (*function)(void *context), void *context);

/* Starts, changes or, with no events, ends a level-triggered watch. An ended one never fires. */
enum status loop_watch(struct loop *loop, struct watch *watch, uint32_t events, struct error *err);
void loop_unwatch(struct loop *loop, struct watch *watch);

/* A timer fires once. Setting one that is set moves it. */
void loop_set_timer(struct loop *loop, struct timer *timer, uint64_t due_ns);
void loop_cancel_timer(struct timer *timer);

/* The parts of a turn, for a thread that polls other things too. Each says if it ran anything. */
bool loop_run_jobs(struct loop *loop);
bool loop_run_timers(struct loop *loop, uint64_t now_ns);

/* Runs ready watches. Sleeps for the first until until_ns, a timer or a job; 0 does not sleep. */
bool loop_run_watches(struct loop *loop, uint64_t until_ns);
