/*
 * The RDMA devices that this process has open. Each is opened once, for all links of all handles,
 * and stays open while any link or registration has a reference.
 *
 * Threads: any.
 */
#pragma once

#include "client/lib/link/link.h"
#include "proto/base/shared_list.h"
#include "proto/link/verbs/port.h"

enum { DEVICES_MOST_GPUS = 64 };

struct host_device {
    struct ibv_context *context;
    struct ibv_pd *buffers_pd; /* of the shared buffers, and of the rails that reach them */
    atomic_bool failed;        /* for good: whoever opens its name next gets a new one */
    atomic_uint port_changes;  /* grows when a port goes up or down, or gets another address */

    atomic_size_t locked_bytes; /* by its registrations of host memory */

    struct shared_list_entry entry;
    _Atomic uint32_t gpu_distances[DEVICES_MOST_GPUS]; /* or 0 until it is first needed */
};

enum status host_device_open(const char *name, struct host_device **device, struct error *err);
void host_device_retain(struct host_device *device);
void host_device_release(struct host_device *device); /* takes NULL too */

/* Whether it is a parent's, in a child of fork(). Any verbs call would act on the parent's. */
bool host_device_is_inherited(const struct host_device *device);

/* Of all devices but a parent's, since the kernel counts a child's pinned memory from zero. */
size_t host_devices_locked_bytes(void);

/* When its async_fd is ready, with these epoll events. Any link may do this for all of them. */
void host_device_take_events(struct host_device *device, uint32_t ready);

/* As pcie_distance() gives it. */
uint32_t host_device_distance(struct host_device *device, struct gpu *gpu);

/* registrations.c */

enum registration_need {
    REGISTRATION_WANTED, /* it may only take from the first part of the memlock limit */
    REGISTRATION_NEEDED, /* the same, unless no device has the memory yet */
    REGISTRATION_VITAL   /* for a last resort that no working rail reaches: whatever is left */
};

/*
 * The key by which a server reaches the memory through this device. The first call registers it.
 * Fails with STATUS_LIMIT or STATUS_UNSUPPORTED, and then does not try again for a while.
 */
enum status registration_get(struct exposed *memory, struct host_device *device,
                             enum registration_need need, uint32_t *key, struct error *err);
