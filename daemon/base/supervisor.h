/*
 * What the daemon tells systemd and the readers of /readyz, and hears from whoever started it.
 * Any thread may call.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum { SUPERVISOR_TEXT_SIZE = 256 };

enum run_phase { RUN_STARTING, RUN_SERVING, RUN_STOPPING };

/*
 * For long work while starting or stopping: call it about once a second, for as long as the work
 * advances. It shows the text in `systemctl status` and on /readyz, and extends the timeout. It
 * does not log.
 */
void supervisor_progress(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* While starting: whether SIGTERM or SIGINT has come. Costs a system call. */
bool supervisor_wants_stop(void);

void supervisor_ready(const char *status);
void supervisor_reloading(void);
void supervisor_stopping(void);

enum run_phase supervisor_phase(void);

/*
 * Keeps a node that serves from counting as ready, until a call with NULL. The reason is copied,
 * and takes the place of an earlier one, so only one service may use this. systemd waits only for
 * the first time that the node is ready.
 */
void supervisor_hold_readiness(const char *reason);

/* Call it about once a second. While systemd waits, it shows the reason and extends the timeout. */
void supervisor_check_readiness(void);

/* Whether the node serves, and nothing holds its readiness back. If not, `why` says why not. */
bool supervisor_is_ready(char why[SUPERVISOR_TEXT_SIZE]);

/* The time within which supervisor_alive() must be called again, or 0 without a watchdog. */
uint64_t supervisor_watchdog_ns(void);
void supervisor_alive(void);
