/*
 * The limits of the cgroups that this process is in, which is what a container's limits are. A
 * cpuset is not among them, because the kernel already applies that to sched_getaffinity().
 */
#pragma once

#include <stdint.h>

enum { MILLICPUS_PER_CPU = 1000 };

/* Each is the tightest of the process's cgroup and its ancestors, or 0 if there is no limit. */
struct cgroup_limits {
    uint64_t millicpus;
    uint64_t memory;
};

/*
 * Reads cgroup v1, v2 or a mix of them. What cannot be read counts as no limit. `root` goes in
 * front of every path, and is "" but in tests.
 */
struct cgroup_limits cgroup_read_limits(const char *root);
