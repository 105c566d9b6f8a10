/* The way of an operation through a worker: collect, prefetch twice, execute, reply. */
#pragma once

#include "daemon/serve/worker_private.h"

/* Goes to free(). */
struct pipeline *pipeline_open(void);

/* Runs what has arrived on the worker's polled lanes. Returns whether any operation ran. */
bool pipeline_run(struct worker_private *worker);
