#include "client/lib/buffers/backing.h"

#include <stdlib.h>

#include "client/lib/link/verbs/verbs.h"
#include "proto/base/shared_list.h"

struct backing {
    struct exposed exposed;
    struct shared_list_entry entry;
    bool owned; /* the library allocated it */
};

SHARED_LIST(backings);

static void free_memory(struct backing *backing)
{
    struct region *region = &backing->exposed.region;

    if (backing->owned && !region->gpu)
        region_unmap(region);
    else if (backing->owned && region->address)
        gpu_free(region->gpu, region->address);
}

static void destroy(struct backing *backing)
{
    struct gpu *gpu = backing->exposed.region.gpu;

    verbs_deregister(&backing->exposed);
    free_memory(backing);
    gpu_close(gpu);
    free(backing);
}

/* It has a reference of its own to the GPU, since it may outlive the handle that made it. */
static enum status create(const int *device, size_t size, struct backing **out, struct error *err)
{
    struct backing *backing = malloc(sizeof *backing);

    if (!backing)
        return FAIL(err, STATUS_NO_MEMORY, "out of memory for a buffer");
    *backing = (struct backing){
        .exposed = {.region = {.size = size, .fd = -1}, .lock = PTHREAD_MUTEX_INITIALIZER}};
    enum status status = device ? gpu_open(*device, &backing->exposed.region.gpu, err) : STATUS_OK;
    if (status != STATUS_OK) {
        free(backing);
        return status;
    }
    *out = backing;
    return STATUS_OK;
}

enum status backing_allocate(const int *device, size_t size, struct exposed **out,
                             struct error *err)
{
    struct backing *backing;
    enum status status = create(device, size, &backing, err);
    if (status != STATUS_OK)
        return status;

    struct region *region = &backing->exposed.region;
    status = device ? gpu_alloc(region->gpu, size, &region->address, err)
                    : region_create_shared(region, "kvd-buffer", size, err);
    if (status != STATUS_OK) {
        destroy(backing);
        return status;
    }
    backing->owned = true;
    shared_list_lock(&backings);
    shared_list_add(&backings, &backing->entry);
    shared_list_unlock(&backings);
    *out = &backing->exposed;
    return STATUS_OK;
}

/*
 * The caller's own memory is shared only whole. Once its first handle had let go, the rest of it
 * could be unmapped and used again, and a NIC would still have the old pages.
 */
static struct backing *find(uint64_t address, size_t size)
{
    LIST_EACH (node, &backings.entries) {
        struct backing *backing = CONTAINER_OF(node, struct backing, entry.listed);
        const struct region *region = &backing->exposed.region;

        if (backing->owned ? region_holds(region, address, size)
                           : region->address == address && region->size == size)
            return backing;
    }
    return NULL;
}

enum status backing_adopt(void *address, size_t size, struct exposed **out, struct error *err)
{
    int ordinal = gpu_locate(address);
    enum status status = STATUS_OK;

    shared_list_lock(&backings);
    struct backing *backing = find(address_of(address), size);
    if (backing) {
        backing->entry.references++;
    } else if ((status = create(ordinal < 0 ? NULL : &ordinal, size, &backing, err)) == STATUS_OK) {
        backing->exposed.region.address = address_of(address);
        shared_list_add(&backings, &backing->entry);
    }
    shared_list_unlock(&backings);
    if (status == STATUS_OK)
        *out = &backing->exposed;
    return status;
}

void backing_release(struct exposed *exposed)
{
    struct backing *backing = CONTAINER_OF(exposed, struct backing, exposed);

    if (shared_list_release(&backings, &backing->entry))
        destroy(backing);
}
