/*
 * A layer over libibverbs, for LD_PRELOAD in tests. It gives Soft-RoCE the limits of the strictest
 * real devices, and aborts the process at what they would not forgive. It also aborts at a call
 * that can block on one of kvd's bulk threads.
 *
 * These variables steer it:
 *
 *   STRICT_VERBS_UC           set: the device has UC queue pairs after all
 *   STRICT_VERBS_INLINE       the most inline bytes, in place of 96
 *   STRICT_VERBS_DMABUF       set: it takes dma-bufs of the stand-in CUDA driver
 *   STRICT_VERBS_FABRIC       CLASS,LEVEL: what every queue pair and address handle must have
 *   STRICT_VERBS_TELL_KEYS    set: prints a line for each registration that a peer can use
 *   STRICT_VERBS_TELL         set: prints one for each device that is opened, each other
 *                             registration, and each CQ that has events
 *   STRICT_VERBS_SYSFS        a made-up tree, in which /sys's links to PCI devices are looked up
 *   STRICT_VERBS_GPU_RANGES   a file that both ends see: the client lists its dma-bufs there, and
 *                             the server must prove its WRITEs to each device before the next's
 *   STRICT_VERBS_BAD_KEYS     set: shared buffers get wrong remote keys
 *   STRICT_VERBS_BREAK_WHILE  a path: while it exists, a UD queue pair fails when it sends
 */
#pragma once

#pragma GCC visibility push(default)
#include <infiniband/verbs.h>
#pragma GCC visibility pop

#include <dlfcn.h>
#include <stdbool.h>
#include <stdlib.h>

#include "proto/base/list.h"

enum {
    MAX_INLINE = 96,
    MAX_PIECES = 2,
    MAX_MESSAGE = 96 << 10,
    MAX_READS = 2,
    MAX_QUEUE = 4096,
    COMPLETION_VECTORS = 8,
    GRH_SIZE = 40,
    SCATTERED_TO_CQE = 64
};

#define REAL(name) ((__typeof__(&(name)))dlsym(RTLD_NEXT, #name))

#define REQUIRE(condition, ...) ((condition) ? (void)0 : violation(__VA_ARGS__))
_Noreturn void violation(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* One lock guards all records. */
int lock_records(void);
void unlock_records(const int *unused);
#define LOCKED __attribute__((cleanup(unlock_records), unused)) int held = lock_records()

/* Puts the checks before a context's calls on queues. */
void watch_queues(struct ibv_context *context);

/* Prints a line if STRICT_VERBS_TELL is set. */
void tell(const char *format, ...) __attribute__((format(printf, 1, 2)));

void check_may_block(const char *what);

/*
 * Charges the memlock limit what mlx5 would for a queue, until refund() with the same owner. False
 * sets errno.
 */
bool charge_cq(const void *owner, struct ibv_context *context, int entries);
bool charge_qp(const void *owner, struct ibv_context *context, const struct ibv_qp_init_attr *attr);
void refund(const void *owner);

/* Which of the peer's devices holds an address: 0 for its host memory. */
int device_at(uint64_t address);

uint32_t active_mtu(struct ibv_context *context);
void check_address(const struct ibv_ah_attr *address);

/* With the lock held. */
bool is_device_memory(const struct ibv_context *context, uint32_t lkey);
bool is_in_flight(const struct ibv_ah *ah);
