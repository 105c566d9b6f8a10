#include "daemon/base/supervisor.h"

#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <systemd/sd-daemon.h>

#include "proto/base/clock.h"
#include "proto/base/text.h"

/* Long enough for the last sync of a large store on a slow disk. */
#define EXTEND_TIMEOUT "EXTEND_TIMEOUT_USEC=120000000"

enum { STATUS_SIZE = 200 };

static struct {
    pthread_mutex_t lock;
    enum run_phase phase;
    char progress[STATUS_SIZE]; /* the latest in this phase, or "" */
    char held[STATUS_SIZE];     /* why the node is not ready although it serves, or "" */
    char status[STATUS_SIZE];   /* for when it is ready */
    bool was_ready;
} run = {.lock = PTHREAD_MUTEX_INITIALIZER};

static void set_text(char field[STATUS_SIZE], const char *text)
{
    pthread_mutex_lock(&run.lock);
    snprintf(field, STATUS_SIZE, "%s", text);
    pthread_mutex_unlock(&run.lock);
}

static void enter_phase(enum run_phase phase)
{
    pthread_mutex_lock(&run.lock);
    run.phase = phase;
    run.progress[0] = '\0';
    pthread_mutex_unlock(&run.lock);
}

enum run_phase supervisor_phase(void)
{
    pthread_mutex_lock(&run.lock);
    enum run_phase phase = run.phase;
    pthread_mutex_unlock(&run.lock);
    return phase;
}

/* Under the lock, so that systemd gets the messages of two threads in their order. */
static void tell_readiness(bool always)
{
    pthread_mutex_lock(&run.lock);
    const char *status = run.held[0] ? run.held : run.status;

    if (run.phase == RUN_SERVING && (always || !run.was_ready)) {
        run.was_ready |= run.held[0] == '\0';
        sd_notifyf(0, "%s\nSTATUS=%s", run.was_ready ? "READY=1" : EXTEND_TIMEOUT, ESCAPED(status));
    }
    pthread_mutex_unlock(&run.lock);
}

void supervisor_hold_readiness(const char *reason)
{
    set_text(run.held, reason ? reason : "");
    tell_readiness(true);
}

void supervisor_check_readiness(void)
{
    tell_readiness(false);
}

bool supervisor_is_ready(char why[SUPERVISOR_TEXT_SIZE])
{
    pthread_mutex_lock(&run.lock);
    if (run.phase == RUN_SERVING)
        snprintf(why, SUPERVISOR_TEXT_SIZE, "%s", run.held);
    else
        snprintf(why, SUPERVISOR_TEXT_SIZE, "%s%s%s",
                 run.phase == RUN_STARTING ? "starting" : "stopping", run.progress[0] ? ": " : "",
                 run.progress);
    pthread_mutex_unlock(&run.lock);
    return why[0] == '\0';
}

void supervisor_progress(const char *format, ...)
{
    char text[STATUS_SIZE];
    va_list args;

    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    set_text(run.progress, text);
    sd_notifyf(0, EXTEND_TIMEOUT "\nWATCHDOG=1\nSTATUS=%s", ESCAPED(text));
}

/* Every thread blocks these signals, so one stays pending until the main thread takes it. */
bool supervisor_wants_stop(void)
{
    sigset_t pending;

    return sigpending(&pending) == 0 &&
           (sigismember(&pending, SIGTERM) == 1 || sigismember(&pending, SIGINT) == 1);
}

void supervisor_ready(const char *status)
{
    set_text(run.status, status);
    enter_phase(RUN_SERVING);
    tell_readiness(true);
}

void supervisor_reloading(void)
{
    pthread_mutex_lock(&run.lock);
    if (run.was_ready)
        sd_notify(0, "RELOADING=1");
    pthread_mutex_unlock(&run.lock);
}

void supervisor_stopping(void)
{
    enter_phase(RUN_STOPPING);
    sd_notify(0, "STOPPING=1\n" EXTEND_TIMEOUT "\nSTATUS=stopping");
}

uint64_t supervisor_watchdog_ns(void)
{
    uint64_t us;

    return sd_watchdog_enabled(0, &us) > 0 ? us * NS_PER_US : 0;
}

void supervisor_alive(void)
{
    sd_notify(0, "WATCHDOG=1");
}
