/* One thread of load. While a phase runs, other threads read only its `progress`. */
#pragma once

#include <jansson.h>
#include <pthread.h>
#include <stdatomic.h>

#include "client/kvbench/draws.h"
#include "client/kvbench/driver.h"
#include "client/kvbench/history.h"
#include "client/kvbench/result.h"
#include "client/kvbench/trace.h"

enum phase { PHASE_LOAD, PHASE_MEASURE, PHASE_DELETE };

/* What all runners share. Only `stop` and `history` change during a phase. */
struct plan {
    struct options options;
    const struct driver *driver;
    struct chooser chooser;
    struct history *history; /* NULL unless verifying */
    struct gpu *gpu;         /* NULL unless values lie on one */
    enum phase phase;
    uint64_t keys; /* how many keys the phase covers */
    atomic_bool stop;
};

/* A place for one operation in flight. */
struct slot {
    _Alignas(CACHE_LINE) kvd_op op;
    bool then_put;   /* the GET of a read-modify-write */
    uint64_t key_id; /* the key's number, or in a trace its hash */
    uint64_t stamp;
    struct floors floors;
};

struct connection {
    void *handle;
    uint64_t index; /* among those of all threads */
    struct slot *slots;
    size_t depth;
    kvd_op **idle; /* a stack of the slots that are not in flight */
    size_t idle_count;
    uint8_t *keys;
    uint8_t *heap_values; /* NULL where the driver holds them */
    uint64_t stamp;       /* of its latest operation */
    uint64_t inserted;    /* keys that workload d has added through it */
};

enum { REPLAY_BUSY_FLAGS = 1 << 16 };

/* A trace, and which of its keys are in flight. */
struct replay {
    struct trace trace;
    struct bytes waiting; /* read and not yet started, if its size is not 0 */
    uint64_t waiting_id;
    bool busy[REPLAY_BUSY_FLAGS];

    /* For a trace of blocks, in which each GET decides what happens to the next block. */
    bool get_in_flight;
    bool behind_miss;

    /* For --clean: the keys, less their prefix, as the names in an object that serves as a set. */
    json_t *to_delete;
};

struct runner {
    _Alignas(CACHE_LINE) struct plan *plan;
    uint64_t index;
    pthread_t thread;
    struct connection *connections;
    struct replay *replay; /* NULL without a trace */
    uint8_t *scratch;      /* a GPU value's copy in host memory */

    struct draws draws;
    uint64_t random;
    uint64_t next_key;  /* for keys in sequence */
    uint64_t remaining; /* operations still to start */
    uint64_t started;
    size_t in_flight;
    uint64_t began_ns;
    uint64_t first_due_ns;
    uint64_t end_ns;
    double interval_ns; /* between operations, or 0 without a rate */

    _Atomic uint64_t progress; /* operations completed */
    struct error failure;      /* why it cannot go on, unless its status is STATUS_OK */
    struct result result;
};

/* Connects and allocates, given `plan` and `index`. runner_close() undoes any part of it. */
void runner_open(struct runner *runner);
void runner_close(struct runner *runner);

/* The link of an open runner's first connection. */
const char *runner_transport(const struct runner *runner);

/* Runs the plan's phase to its end, and leaves its result. */
void runner_run(struct runner *runner);

static inline struct slot *slot_of(kvd_op *op)
{
    return CONTAINER_OF(op, struct slot, op);
}

static inline void op_set_prefix(kvd_op *op, const struct options *o)
{
    memcpy((uint8_t *)op->key, o->prefix.data, o->prefix.size);
}

/* The start time lies in `context`, on a cache line that the library reads anyway. */
static inline void op_set_started(kvd_op *op, uint64_t ns)
{
    memcpy((void *)&op->context, &ns, sizeof ns);
}

static inline uint64_t op_started_ns(const kvd_op *op)
{
    uint64_t ns;

    memcpy(&ns, (const void *)&op->context, sizeof ns);
    return ns;
}
