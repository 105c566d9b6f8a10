/* Runs a task on one thread for each worker, and reports its progress to the log and systemd. */
#pragma once

#include "daemon/persist/storage.h"
#include "daemon/serve/server.h"

/* While the workers do not run. With may_stop, a signal ends it early with STATUS_CANCELLED. */
enum status task_threads_run(const struct server *server, struct task *task, bool may_stop,
                             struct error *err);
