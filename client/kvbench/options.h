/* kvbench's command line. */
#pragma once

#include <sched.h>
#include <stdbool.h>
#include <stdint.h>

#include "proto/base/bytes.h"
#include "proto/base/error.h"

enum distribution { DIST_UNIFORM, DIST_ZIPF, DIST_SEQUENTIAL, DIST_LATEST };
enum buffers { BUFFERS_HOST, BUFFERS_GPU, BUFFERS_HEAP };
enum action { ACTION_RUN, ACTION_HELP, ACTION_VERSION };
enum { OPTIONS_MAX_CONNECTIONS = 1024, OPTIONS_MAX_PREFIX = 128 };

/* The strings point into argv or the environment. */
struct options {
    enum action action;
    const char *address; /* NULL: the library's default */
    const char *secret_file;
    const char *user;
    uint64_t timeout_ms;
    bool meta; /* memcached: read with mg */

    uint64_t keys;     /* 0 until options_fit() */
    uint64_t key_size; /* without the prefix */
    struct bytes prefix;
    uint64_t value_min;
    uint64_t value_max;
    uint64_t ttl_ms;

    double reads; /* percent */
    enum distribution distribution;
    double theta;
    bool read_before_write;
    const char *trace;
    bool of_blocks; /* each line of the trace is a request, and only its leading blocks can hit */
    uint64_t seed;

    uint64_t threads;
    uint64_t connections; /* for each thread */
    uint64_t depth;       /* for each thread; 0 until options_fit() */
    uint64_t idle_sessions;
    cpu_set_t cpus; /* empty: not pinned */

    uint64_t duration_ms; /* NEVER: until the operations run out */
    uint64_t ops;         /* NEVER: until the time runs out */
    uint64_t rate;        /* 0: as fast as replies come */

    enum buffers buffers;
    uint64_t gpu_device;
    bool load;
    bool clean;
    bool verify;
    bool sweep;
    bool json;
    bool quiet;
};

extern const char options_help[];

enum status options_parse(int argc, char **argv, struct options *options, struct error *err);

/* Where the user gave none, picks a number of keys and a depth that suit the value size. */
enum status options_fit(struct options *options, struct error *err);
