/* What the daemon needs of its process. Call these on the main thread, unless they say so. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "proto/base/error.h"

#define PROCESS_DESCRIPTOR_REMEDY "raise ulimit -Hn or the unit's LimitNOFILE"

/*
 * First of all. As a container's PID 1, kvd inherits orphans, and gets no signal for which it has
 * no handler. This makes it behave like any other process.
 */
void process_cope_as_init(void);

/*
 * Before any other thread exists: blocks the signals that process_wait_signal() takes, ignores
 * those that only repeat an errno, opens missing standard descriptors, and raises soft limits.
 */
void process_prepare(void);

/* RLIMIT_NOFILE, which any thread may ask for; those open now; and vm.max_map_count. */
uint64_t process_descriptor_limit(void);
uint64_t process_count_descriptors(void);
uint64_t process_mapping_limit(void);

/*
 * Keeps the highest numbers that a descriptor can have for kvd's own use, and some below those for
 * the buffers of clients that are in. The kernel always gives the lowest free number, so these stay
 * free of connections with no need to count what is closed.
 */
void process_keep_descriptors(uint64_t own, uint64_t for_buffers);

/* Any thread. False if a client's descriptor has a number that is kept, and must be given up. */
bool process_may_keep_connection(int fd);
bool process_may_keep_buffer(int fd);

/* Any thread. Says that clients have all the descriptors they may, and returns STATUS_LIMIT. */
enum status process_out_of_descriptors(struct error *err);

struct process_usage {
    uint64_t cpu_ns;
    uint64_t resident_bytes; /* these two are 0 if /proc cannot be read */
    uint64_t virtual_bytes;
};

/* Any thread. */
struct process_usage process_measure(void);

/* SIGTERM, SIGINT or SIGHUP; or 0 once the deadline, which may be NEVER, has passed. */
int process_wait_signal(uint64_t deadline_ns);
