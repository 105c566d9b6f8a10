/*
 * The two threads that move one port's large values, both on its NUMA node. The bulk thread posts
 * work requests and takes their completions. It polls while it is busy, and nothing that can block
 * runs on it. That goes to the staging thread: copies, waits for the GPU, and ending queue pairs.
 */
#pragma once

#include "daemon/serve/worker.h"

struct bulk_thread {
    struct loop loop;
    struct loop staging;
    struct list pollers; /* the bulk thread's. One may remove itself in its calls, and no other */
};

/* numa_node may be -1. It undoes itself on failure. */
enum status bulk_thread_start(struct bulk_thread *thread, int numa_node, struct error *err);
void bulk_thread_stop(struct bulk_thread *thread);
