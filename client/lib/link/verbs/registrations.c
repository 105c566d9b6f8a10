/* A buffer's registrations: one on each device, whatever the number of handles and nodes. */
#include <stdlib.h>

#include "client/lib/link/verbs/devices_private.h"
#include "client/lib/link/verbs/verbs.h"
#include "proto/base/clock.h"
#include "proto/link/verbs/pinned.h"

#define TRY_AGAIN_NS (30 * NS_PER_S)

/* The list only grows until the memory is given up, so moves read it without the lock. */
struct registration {
    struct registration *next;
    struct host_device *device;
    _Atomic(struct ibv_mr *) mr; /* or NULL */
    _Atomic uint64_t retry_ns;
};

static struct registration *find(const struct exposed *memory, const struct host_device *device)
{
    struct registration *at = atomic_load_explicit(&memory->registrations, memory_order_acquire);

    while (at && at->device != device)
        at = at->next;
    return at;
}

static bool is_registered_anywhere(const struct exposed *memory)
{
    const struct registration *at = memory->registrations;

    while (at && (!at->mr || at->device->failed))
        at = at->next;
    return at != NULL;
}

static size_t locked_by(const struct exposed *memory)
{
    return memory->region.gpu ? 0 : memory->region.size;
}

static struct registration *add(struct exposed *memory, struct host_device *device)
{
    struct registration *added = malloc(sizeof *added);

    if (added) {
        *added = (struct registration){.next = memory->registrations, .device = device};
        host_device_retain(device);
        memory->registrations = added;
    }
    return added;
}

/*
 * Each registration counts against the memlock limit again. The rest of the limit is left to the
 * rings, the queues and each session's first registration of its staging buffer.
 */
static bool is_affordable(const struct exposed *memory)
{
    size_t share = device_memlock_limit() / (memory->is_last_resort ? 8 : 2);

    return locked_by(memory) == 0 || host_devices_locked_bytes() + locked_by(memory) <= share;
}

/* With the lock held. */
static enum status try_to_register(struct exposed *memory, struct registration *registration,
                                   enum registration_need need, struct error *err)
{
    bool is_only_hope = need == REGISTRATION_VITAL ||
                        (need == REGISTRATION_NEEDED && !is_registered_anywhere(memory));
    struct ibv_mr *mr;
    const char *route;

    if (clock_now_ns() < registration->retry_ns && !(is_only_hope && memory->is_last_resort))
        return FAIL(err, STATUS_UNSUPPORTED, "the device has refused this memory");
    if (!is_only_hope && !is_affordable(memory)) {
        if (need == REGISTRATION_NEEDED)
            registration->retry_ns = clock_now_ns() + TRY_AGAIN_NS;
        return FAIL(err, STATUS_LIMIT, "too much of the memlock limit is taken");
    }
    if (pinned_register(registration->device->buffers_pd, &memory->region,
                        IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE, &mr, &route,
                        err) != STATUS_OK) {
        registration->retry_ns = clock_now_ns() + TRY_AGAIN_NS;
        return err->status;
    }
    registration->device->locked_bytes += locked_by(memory);
    registration->mr = mr;
    return STATUS_OK;
}

enum status registration_get(struct exposed *memory, struct host_device *device,
                             enum registration_need need, uint32_t *key, struct error *err)
{
    struct registration *registration = find(memory, device);
    enum status status = STATUS_OK;

    if (UNLIKELY(!registration || !registration->mr)) {
        pthread_mutex_lock(&memory->lock);
        registration = find(memory, device);
        if (!registration && !(registration = add(memory, device)))
            status = FAIL(err, STATUS_LIMIT, "out of memory to register a buffer");
        else if (!registration->mr)
            status = try_to_register(memory, registration, need, err);
        pthread_mutex_unlock(&memory->lock);
    }
    if (status == STATUS_OK)
        *key = registration->mr->rkey;
    return status;
}

void verbs_deregister(struct exposed *memory)
{
    for (struct registration *at = memory->registrations, *next; at; at = next) {
        next = at->next;
        if (at->mr)
            at->device->locked_bytes -= locked_by(memory);
        if (at->mr && !host_device_is_inherited(at->device))
            ibv_dereg_mr(at->mr);
        host_device_release(at->device);
        free(at);
    }
    memory->registrations = NULL;
}
