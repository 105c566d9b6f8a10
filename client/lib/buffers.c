#include "client/lib/buffers.h"

#include <stdlib.h>

#include "client/lib/progress.h"
#include "client/lib/route.h"

/* The place of the first buffer that ends after an address. */
static uint32_t place_of(const struct buffers *buffers, uint64_t address)
{
    uint32_t low = 0;

    for (uint32_t high = buffers->count; low < high;) {
        uint32_t middle = (low + high) / 2;
        const struct region *region = &buffers->sorted[middle]->region;
        if (region->address + region->size <= address)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

struct buffer *buffers_find(const struct buffers *buffers, const void *data, size_t size)
{
    uint32_t place = place_of(buffers, address_of(data));

    return place < buffers->count &&
                   region_holds(&buffers->sorted[place]->region, address_of(data), size)
               ? buffers->sorted[place]
               : NULL;
}

static enum status open_gpu(struct buffers *buffers, int ordinal, struct gpu **gpu,
                            struct error *err)
{
    if (ordinal < 0 || ordinal >= BUFFERS_MOST_GPUS)
        return FAIL(err, STATUS_INVALID, "%d is not a GPU's ordinal; use 0 to %d", ordinal,
                    BUFFERS_MOST_GPUS - 1);
    enum status status =
        buffers->gpus[ordinal] ? STATUS_OK : gpu_open(ordinal, &buffers->gpus[ordinal], err);
    *gpu = buffers->gpus[ordinal];
    return status;
}

enum status buffers_locate(struct buffers *buffers, const void *data, bool ask_driver,
                           struct gpu **gpu)
{
    const struct buffer *buffer = buffers_find(buffers, data, 1);
    int ordinal = !buffer && ask_driver ? gpu_locate(data) : -1;

    *gpu = buffer ? buffer->region.gpu : NULL;
    return ordinal < 0 ? STATUS_OK : open_gpu(buffers, ordinal, gpu, &buffers->error);
}

static struct buffer *new_buffer(const kvd_client *client, const struct region *region, bool owned)
{
    struct buffer *buffer = calloc(1, sizeof *buffer + client->node_count * sizeof *buffer->shares);

    if (buffer) {
        buffer->region = *region;
        buffer->owned = owned;
    }
    return buffer;
}

static void free_region(struct region *region)
{
    if (region->gpu)
        gpu_free(region->gpu, region->address);
    else
        region_unmap(region);
}

static void free_buffer(struct buffer *buffer)
{
    if (buffer->pinned_for)
        gpu_unpin_host(buffer->pinned_for, pointer_to(buffer->region.address));
    if (buffer->owned)
        free_region(&buffer->region);
    free(buffer);
}

enum status buffers_open_staging(struct node *node)
{
    struct error *err = &node->client->buffers.error;
    struct region region;

    if (node->staging)
        return STATUS_OK;
    if (region_create_shared(&region, "kvd-staging",
                             (size_t)NODE_STAGING_SLOTS * NODE_STAGING_SLOT_SIZE, err) != STATUS_OK)
        return STATUS_UNSUPPORTED;
    node->staging = new_buffer(node->client, &region, true);
    if (node->staging)
        return STATUS_OK;
    region_unmap(&region);
    error_set(err, STATUS_NO_MEMORY, "out of memory for a staging buffer");
    return STATUS_UNSUPPORTED;
}

void buffers_pin_staging(const struct node *node, const void *served)
{
    struct buffer *staging = node->staging;

    if (!staging->pinned_for &&
        buffers_locate(&node->client->buffers, served, true, &staging->pinned_for) == STATUS_OK &&
        staging->pinned_for)
        gpu_pin_host(staging->pinned_for, pointer_to(staging->region.address),
                     staging->region.size);
}

enum status buffers_reach(struct node *node, struct buffer *buffer, kvd_piece part,
                          struct piece *piece, struct error *err)
{
    struct node_share *entry = &buffer->shares[node->index];

    if (entry->state == SHARE_REFUSED)
        return STATUS_UNSUPPORTED;
    if (entry->state != SHARE_READY) {
        enum status status =
            node->link->ops->share(node->link, &buffer->region, &entry->share, err);
        if (status == STATUS_OK && entry->state == SHARE_PENDING)
            node->progress_ns = environment_now_ns(node->client->environment);
        entry->state = status == STATUS_OK      ? SHARE_READY
                       : status == STATUS_AGAIN ? SHARE_PENDING
                                                : SHARE_NONE;
        node->expects_control |= status == STATUS_AGAIN;
        if (status == STATUS_UNSUPPORTED || status == STATUS_LIMIT) {
            /* Staging has nothing to fall back on, so each operation tries it afresh. */
            *entry = (struct node_share){buffer == node->staging ? SHARE_NONE : SHARE_REFUSED, {0}};
            node->client->buffers.error = *err;
            return STATUS_UNSUPPORTED;
        }
        if (status != STATUS_OK)
            return status;
    }
    *piece = (struct piece){entry->share.address + (address_of(part.data) - buffer->region.address),
                            (uint32_t)part.size, entry->share.key};
    return STATUS_OK;
}

static enum status unshare_from(struct node *node, struct buffer *buffer)
{
    struct node_share *entry = &buffer->shares[node->index];

    if ((entry->state == SHARE_PENDING || entry->state == SHARE_READY) &&
        node->link->ops->unshare(node->link, &entry->share) == STATUS_AGAIN)
        return STATUS_AGAIN;
    *entry = (struct node_share){SHARE_NONE, {0}};
    return STATUS_OK;
}

void buffers_flush_devices(const struct buffers *buffers)
{
    for (size_t i = 0; buffers->on_devices > 0 && i < COUNT_OF(buffers->gpus); i++) {
        if (buffers->gpus[i])
            gpu_flush_nic_writes(buffers->gpus[i]);
    }
}

void buffers_lend(struct buffers *buffers, kvd_piece part)
{
    buffers_find(buffers, part.data, part.size)->lent = true;
    buffers->newly_lent = true;
}

void buffers_end_session(struct node *node, bool lent, bool forked)
{
    struct buffers *buffers = &node->client->buffers;

    for (uint32_t i = 0; i < buffers->count; i++) {
        if (!forked)
            unshare_from(node, buffers->sorted[i]);
        buffers->sorted[i]->shares[node->index] = (struct node_share){SHARE_NONE, {0}};
    }
    if (node->staging && !forked)
        unshare_from(node, node->staging);

    struct borrower *borrower = lent && buffers->newly_lent ? malloc(sizeof *borrower) : NULL;
    if (borrower) {
        *borrower = (struct borrower){node->link, buffers->borrowers};
        buffers->borrowers = borrower;
    } else {
        node->link->ops->close(node->link, forked);
    }
    buffers->newly_lent = false;

    /* A late copy lands in the server's own mapping of the old staging buffer. */
    if (node->staging)
        free_buffer(node->staging);
    node->staging = NULL;
    node->staging_used = 0;
}

/* Returns whether any buffer is still lent. */
static bool call_in_loans(struct buffers *buffers)
{
    if (!buffers->borrowers)
        return false;
    for (struct borrower **at = &buffers->borrowers, *borrower; (borrower = *at);) {
        if (!borrower->link->ops->revoke(borrower->link)) {
            at = &borrower->next;
            continue;
        }
        *at = borrower->next;
        borrower->link->ops->close(borrower->link, false);
        free(borrower);
    }
    for (uint32_t i = 0; i < buffers->count && !buffers->borrowers; i++)
        buffers->sorted[i]->lent = false;
    return buffers->borrowers != NULL;
}

static bool wait_for_loans(kvd_client *client, uint64_t wait_ns)
{
    struct environment *environment = client->environment;
    uint64_t start_ns = environment_now_ns(environment);

    while (call_in_loans(&client->buffers)) {
        if (environment_now_ns(environment) - start_ns >= wait_ns)
            return false;
        if (environment)
            environment->wait(environment, NEVER);
        else
            nanosleep(&(struct timespec){.tv_nsec = NS_PER_MS}, NULL);
    }
    return true;
}

kvd_status kvd_buffer_wait(kvd_client *client, const void *address, int wait_ms)
{
    const struct buffer *buffer = client ? buffers_find(&client->buffers, address, 1) : NULL;

    if (!buffer)
        return REFUSE(STATUS_INVALID, "that address is in none of this handle's buffers");
    if (buffer->lent)
        wait_for_loans(client, wait_ms < 0 ? NEVER : (uint64_t)wait_ms * NS_PER_MS);
    if (buffer->lent)
        return REFUSE(STATUS_BUFFER_LENT,
                      "a stalled kvd may still copy to or from the buffer; resume or end that kvd");
    return KVD_OK;
}

/* On failure, frees a region that the library owns. */
static kvd_status add_buffer(kvd_client *client, struct region *region, bool owned)
{
    struct buffers *buffers = &client->buffers;
    uint32_t place = place_of(buffers, region->address);
    struct buffer *buffer = NULL;
    kvd_status status = KVD_OK;

    if (!buffers->sorted)
        buffers->sorted = calloc(BUFFERS_MOST, sizeof(void *));
    if (buffers->count == BUFFERS_MOST)
        status = REFUSE(STATUS_LIMIT, "a handle has at most %d buffers; use parts of larger ones",
                        BUFFERS_MOST);
    else if (place < buffers->count &&
             buffers->sorted[place]->region.address < region->address + region->size)
        status = REFUSE(STATUS_INVALID,
                        "that memory overlaps one of the handle's buffers; release that first");
    else if (!buffers->sorted || !(buffer = new_buffer(client, region, owned)))
        status = REFUSE(STATUS_NO_MEMORY, "out of memory for a buffer");
    if (!buffer) {
        if (owned)
            free_region(region);
        return status;
    }

    memmove(buffers->sorted + place + 1, buffers->sorted + place,
            (buffers->count++ - place) * sizeof(void *));
    buffers->sorted[place] = buffer;
    buffers->on_devices += region->gpu != NULL;
    return KVD_OK;
}

static kvd_status check_arguments(const kvd_client *client, const void *buffer, size_t size)
{
    if (!client || !buffer || size == 0 || size > (size_t)INT64_MAX)
        return REFUSE(STATUS_INVALID, "a buffer needs a handle, an address and a size above 0");
    if (handle_is_inherited(client))
        return REFUSE(STATUS_INVALID, HANDLE_INHERITED);
    return KVD_OK;
}

static kvd_status allocate(kvd_client *client, const int *device, size_t size, void **buffer)
{
    struct error *err = handle_last_error();
    struct region region = {.size = size, .fd = -1};
    kvd_status status = check_arguments(client, buffer, size);

    if (status == KVD_OK && !device)
        status = (kvd_status)region_create_shared(&region, "kvd-buffer", size, err);
    if (status == KVD_OK && device)
        status = (kvd_status)open_gpu(&client->buffers, *device, &region.gpu, err);
    if (status == KVD_OK && device)
        status = (kvd_status)gpu_alloc(region.gpu, size, &region.address, err);
    if (status == KVD_OK)
        status = add_buffer(client, &region, true);
    if (buffer)
        *buffer = status == KVD_OK ? pointer_to(region.address) : NULL;
    return status;
}

kvd_status kvd_buffer_alloc(kvd_client *client, size_t size, void **buffer)
{
    return allocate(client, NULL, size, buffer);
}

kvd_status kvd_buffer_alloc_gpu(kvd_client *client, int device, size_t size, void **buffer)
{
    return allocate(client, &device, size, buffer);
}

kvd_status kvd_buffer_register(kvd_client *client, void *buffer, size_t size)
{
    struct region region = {.address = address_of(buffer), .size = size, .fd = -1};
    kvd_status status = check_arguments(client, buffer, size);
    int ordinal = status == KVD_OK ? gpu_locate(buffer) : -1;

    if (ordinal >= 0)
        status = (kvd_status)open_gpu(&client->buffers, ordinal, &region.gpu, handle_last_error());
    return status == KVD_OK ? add_buffer(client, &region, false) : status;
}

/* Waits for each server that must let go first. One that does not in time loses its session. */
static void withdraw(kvd_client *client, struct buffer *buffer)
{
    uint64_t deadline_ns = environment_now_ns(client->environment) + client->timeout_ns;

    for (uint32_t i = 0; i < client->node_count; i++) {
        struct node *node = &client->nodes[i];
        while (node->link && unshare_from(node, buffer) == STATUS_AGAIN) {
            uint64_t now_ns = environment_now_ns(client->environment);
            if (now_ns >= deadline_ns)
                node_fail(node,
                          &(struct error){STATUS_TIMEOUT, "it did not let go of a buffer in time"});
            else
                progress_sleep(client, MIN(deadline_ns, now_ns + NS_PER_MS));
        }
    }
}

kvd_status kvd_buffer_release(kvd_client *client, void *address)
{
    kvd_status status = check_arguments(client, address, 1);
    if (status != KVD_OK)
        return status;

    struct buffers *buffers = &client->buffers;
    struct buffer *buffer = buffers_find(buffers, address, 1);
    if (!buffer || buffer->region.address != address_of(address))
        return REFUSE(STATUS_INVALID,
                      "that address is not the start of one of this handle's buffers");
    status = kvd_buffer_wait(client, address, 0);
    if (status != KVD_OK)
        return status;
    for (uint32_t i = 0; i < client->node_count && client->pending > 0; i++)
        if (node_uses(&client->nodes[i], &buffer->region))
            return REFUSE(STATUS_INVALID, "an operation is using the buffer; wait for it first");

    withdraw(client, buffer);
    uint32_t place = place_of(buffers, buffer->region.address);
    memmove(buffers->sorted + place, buffers->sorted + place + 1,
            (--buffers->count - place) * sizeof(void *));
    buffers->on_devices -= buffer->region.gpu != NULL;
    free_buffer(buffer);
    return KVD_OK;
}

void buffers_withdraw_devices(kvd_client *client)
{
    /* Freeing device memory that another process has open is undefined. */
    for (uint32_t i = 0; i < client->buffers.count && client->pending == 0; i++)
        if (client->buffers.sorted[i]->region.gpu)
            withdraw(client, client->buffers.sorted[i]);
}

void buffers_close(kvd_client *client, bool forked)
{
    struct buffers *buffers = &client->buffers;

    if (!forked && buffers->on_devices > 0)
        wait_for_loans(client, client->timeout_ns);
    for (struct borrower *borrower; (borrower = buffers->borrowers);) {
        buffers->borrowers = borrower->next;
        borrower->link->ops->close(borrower->link, forked);
        free(borrower);
    }
    for (uint32_t i = 0; i < buffers->count; i++)
        free_buffer(buffers->sorted[i]);
    free(buffers->sorted);
    for (int i = 0; i < BUFFERS_MOST_GPUS; i++)
        gpu_close(buffers->gpus[i]);
}
