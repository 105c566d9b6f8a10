#include "client/lib/link/verbs/devices_private.h"

#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

SHARED_LIST(devices);

static struct host_device *find(const char *name)
{
    LIST_EACH (node, &devices.entries) {
        struct host_device *device = CONTAINER_OF(node, struct host_device, entry.listed);

        if (!device->failed && strcmp(device->context->device->name, name) == 0)
            return device;
    }
    return NULL;
}

static enum status open_new(const char *name, struct host_device **out, struct error *err)
{
    struct host_device *device = calloc(1, sizeof *device);
    if (!device)
        return FAIL(err, STATUS_NO_MEMORY, "out of memory for an RDMA device");

    enum status status = port_open_device(name, &device->context, err);
    if (status == STATUS_OK && !(device->buffers_pd = ibv_alloc_pd(device->context))) {
        status = verbs_fail(err, "make a protection domain");
        ibv_close_device(device->context);
    }
    if (status != STATUS_OK) {
        free(device);
        return status;
    }
    shared_list_add(&devices, &device->entry);
    *out = device;
    return STATUS_OK;
}

enum status host_device_open(const char *name, struct host_device **device, struct error *err)
{
    enum status status = STATUS_OK;

    shared_list_lock(&devices);
    *device = find(name);
    /*
     * If only registrations have kept the device open, no link has been reading its events, and it
     * may have failed unnoticed.
     */
    if (*device)
        host_device_take_events(*device, 0);
    if (*device && !(*device)->failed) {
        (*device)->entry.references++;
    } else {
        *device = NULL;
        status = open_new(name, device, err);
    }
    shared_list_unlock(&devices);
    return status;
}

void host_device_retain(struct host_device *device)
{
    shared_list_lock(&devices);
    device->entry.references++;
    shared_list_unlock(&devices);
}

bool host_device_is_inherited(const struct host_device *device)
{
    return shared_list_inherited(&devices, &device->entry);
}

size_t host_devices_locked_bytes(void)
{
    size_t sum = 0;

    shared_list_lock(&devices);
    LIST_EACH (node, &devices.entries)
        sum += CONTAINER_OF(node, struct host_device, entry.listed)->locked_bytes;
    shared_list_unlock(&devices);
    return sum;
}

void host_device_release(struct host_device *device)
{
    if (!device || !shared_list_release(&devices, &device->entry))
        return;
    if (host_device_is_inherited(device)) {
        close(device->context->async_fd);
        close(device->context->cmd_fd);
    } else {
        ibv_dealloc_pd(device->buffers_pd);
        ibv_close_device(device->context);
    }
    free(device);
}

/* A queue pair that fails also fails its work requests, and that is how its own link finds out. */
void host_device_take_events(struct host_device *device, uint32_t ready)
{
    struct ibv_async_event event;

    while (ibv_get_async_event(device->context, &event) == 0) {
        enum ibv_event_type type = event.event_type;

        ibv_ack_async_event(&event);
        if (type == IBV_EVENT_DEVICE_FATAL)
            device->failed = true;
        if (type == IBV_EVENT_PORT_ACTIVE || type == IBV_EVENT_PORT_ERR ||
            type == IBV_EVENT_GID_CHANGE || type == IBV_EVENT_LID_CHANGE)
            device->port_changes++;
    }
    if (ready & (EPOLLERR | EPOLLHUP))
        device->failed = true;
}

uint32_t host_device_distance(struct host_device *device, struct gpu *gpu)
{
    _Atomic uint32_t *known = &device->gpu_distances[gpu_ordinal(gpu) % DEVICES_MOST_GPUS];

    if (*known == 0) {
        struct pcie_place nic = pcie_find_nic(PCIE_SYSFS, device->context->device->name);

        *known = pcie_distance_to_gpu(&nic, gpu);
    }
    return *known;
}
