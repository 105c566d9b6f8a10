#include "daemon/link/verbs/bulk_thread.h"

#include "daemon/serve/topology.h"
#include "proto/base/spin.h"

/*
 * How long the thread polls in vain before it sleeps. It is several times what a full window takes
 * at 400 Gb/s, since an interrupt for each window would cost more than the wait.
 */
#define POLL_FOR_NS (200 * NS_PER_US)

/*
 * Each look for jobs takes their queue's cache line away from the workers that post them. This
 * pause lets a worker post a few moves for one such loss.
 */
#define LOOK_EVERY_NS (2 * NS_PER_US)

static bool turn(struct bulk_thread *thread)
{
    bool worked = loop_run_jobs(&thread->loop);

    LIST_EACH (node, &thread->pollers) {
        struct poller *poller = CONTAINER_OF(node, struct poller, listed);
        worked |= poller->poll(poller);
    }
    return worked;
}

/* Returns whether work came before it was time to sleep. */
static bool poll_for_a_while(struct bulk_thread *thread, struct spin *spin)
{
    uint64_t start_ns = clock_now_ns();
    uint64_t yielded_ns = start_ns;
    uint64_t looked_ns = start_ns;

    for (uint64_t now_ns = start_ns;
         now_ns - start_ns < POLL_FOR_NS && !spin_is_crowded(spin, now_ns);
         now_ns = clock_now_ns()) {
        if (now_ns - looked_ns < LOOK_EVERY_NS)
            continue;
        looked_ns = now_ns;
        if (turn(thread))
            return true;
        if (now_ns - yielded_ns >= spin_patience_ns(spin)) {
            spin_yield(spin, now_ns);
            yielded_ns = now_ns;
        }
    }
    return false;
}

static bool arm_all(struct bulk_thread *thread)
{
    bool may_sleep = true;

    LIST_EACH (node, &thread->pollers) {
        struct poller *poller = CONTAINER_OF(node, struct poller, listed);
        may_sleep &= poller->arm(poller);
    }
    return may_sleep;
}

static void *run(void *loop)
{
    struct bulk_thread *thread = CONTAINER_OF(loop, struct bulk_thread, loop);
    struct spin spin = {0};

    while (!atomic_load_explicit(&thread->loop.stopping, memory_order_relaxed)) {
        if (!turn(thread) && !poll_for_a_while(thread, &spin) && arm_all(thread))
            loop_run_watches(&thread->loop, NEVER);
    }
    return NULL;
}

/* It fails where kvd may use none of that node's CPUs, and any others will do then. */
static void enter_node(void *numa_node)
{
    topology_enter(-1, (uint32_t)(*(int *)numa_node));
}

enum status bulk_thread_start(struct bulk_thread *thread, int numa_node, struct error *err)
{
    list_init(&thread->pollers);
    if (loop_open(&thread->loop, err) != STATUS_OK)
        return err->status;
    if (loop_open(&thread->staging, err) != STATUS_OK) {
        loop_close(&thread->loop);
        return err->status;
    }
    if (loop_start_with(&thread->loop, "kvd-rdma-bulk", run, err) != STATUS_OK ||
        loop_start(&thread->staging, "kvd-rdma-stage", err) != STATUS_OK) {
        bulk_thread_stop(thread);
        return err->status;
    }
    if (numa_node >= 0) {
        loop_call(&thread->loop, enter_node, &numa_node);
        loop_call(&thread->staging, enter_node, &numa_node);
    }
    return STATUS_OK;
}

void bulk_thread_stop(struct bulk_thread *thread)
{
    loop_close(&thread->staging);
    loop_close(&thread->loop);
}
