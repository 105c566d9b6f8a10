#include "client/lib/buffers/buffers.h"

#include <stdlib.h>

#include "client/lib/buffers/backing.h"

struct buffer {
    struct region region; /* with this set's own reference to its GPU */
    struct exposed *backing;
    uint32_t id;
    bool lent;
};

/* The link of a session that ended while its server was copying. */
struct borrower {
    struct link *link;
    struct borrower *next;
};

struct buffers {
    uint32_t on_devices;
    uint32_t count;
    struct buffer **sorted; /* by address; made for the first buffer */
    struct borrower *borrowers;
    bool newly_lent; /* by the session that is ending now */
    struct gpu *gpus[BUFFERS_MOST_GPUS];
    struct error error;
    bool id_is_taken[BUFFERS_MOST];
};

struct buffers *buffers_open(void)
{
    return calloc(1, sizeof(struct buffers));
}

const struct region *buffer_region(const struct buffer *buffer)
{
    return &buffer->region;
}

struct exposed *buffer_backing(const struct buffer *buffer)
{
    return buffer->backing;
}

uint32_t buffer_id(const struct buffer *buffer)
{
    return buffer->id;
}

bool buffer_is_lent(const struct buffer *buffer)
{
    return buffer->lent;
}

const uint32_t *buffers_on_devices(const struct buffers *buffers)
{
    return &buffers->on_devices;
}

struct error *buffers_error(struct buffers *buffers)
{
    return &buffers->error;
}

struct buffer *buffers_at(const struct buffers *buffers, uint32_t place)
{
    return place < buffers->count ? buffers->sorted[place] : NULL;
}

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

void buffers_flush_devices(const struct buffers *buffers)
{
    for (size_t i = 0; buffers->on_devices > 0 && i < COUNT_OF(buffers->gpus); i++) {
        if (buffers->gpus[i])
            gpu_flush_nic_writes(buffers->gpus[i]);
    }
}

static void free_buffer(struct buffer *buffer)
{
    backing_release(buffer->backing);
    free(buffer);
}

static enum status add(struct buffers *buffers, const struct region *region,
                       struct exposed *backing, struct error *err)
{
    uint32_t place = place_of(buffers, region->address);

    if (buffers->count == BUFFERS_MOST)
        return FAIL(err, STATUS_LIMIT, "a handle has at most %d buffers; use parts of larger ones",
                    BUFFERS_MOST);
    if (place < buffers->count &&
        buffers->sorted[place]->region.address < region->address + region->size)
        return FAIL(err, STATUS_INVALID,
                    "that memory overlaps one of the handle's buffers; release that first");
    if (!buffers->sorted)
        buffers->sorted = calloc(BUFFERS_MOST, sizeof(void *));
    struct buffer *buffer = buffers->sorted ? malloc(sizeof *buffer) : NULL;
    if (!buffer)
        return FAIL(err, STATUS_NO_MEMORY, "out of memory for a buffer");

    *buffer = (struct buffer){.region = *region, .backing = backing};
    while (buffers->id_is_taken[buffer->id])
        buffer->id++;
    buffers->id_is_taken[buffer->id] = true;
    memmove(buffers->sorted + place + 1, buffers->sorted + place,
            (buffers->count++ - place) * sizeof(void *));
    buffers->sorted[place] = buffer;
    buffers->on_devices += region->gpu != NULL;
    return STATUS_OK;
}

enum status buffers_allocate(struct buffers *buffers, const int *device, size_t size,
                             void **address, struct error *err)
{
    struct region region = {.size = size, .fd = -1};
    struct exposed *backing;

    if ((device && open_gpu(buffers, *device, &region.gpu, err) != STATUS_OK) ||
        backing_allocate(device, size, &backing, err) != STATUS_OK)
        return err->status;
    region.address = backing->region.address;
    enum status status = add(buffers, &region, backing, err);
    if (status == STATUS_OK)
        *address = pointer_to(region.address);
    else
        backing_release(backing);
    return status;
}

enum status buffers_register(struct buffers *buffers, void *address, size_t size, struct error *err)
{
    struct region region = {.address = address_of(address), .size = size, .fd = -1};
    struct exposed *backing;
    enum status status = backing_adopt(address, size, &backing, err);
    if (status != STATUS_OK)
        return status;

    if (backing->region.gpu)
        status = open_gpu(buffers, gpu_ordinal(backing->region.gpu), &region.gpu, err);
    if (status == STATUS_OK)
        status = add(buffers, &region, backing, err);
    if (status != STATUS_OK)
        backing_release(backing);
    return status;
}

void buffers_remove(struct buffers *buffers, struct buffer *buffer)
{
    uint32_t place = place_of(buffers, buffer->region.address);

    memmove(buffers->sorted + place, buffers->sorted + place + 1,
            (--buffers->count - place) * sizeof(void *));
    buffers->on_devices -= buffer->region.gpu != NULL;
    buffers->id_is_taken[buffer->id] = false;
    free_buffer(buffer);
}

void buffers_lend(struct buffers *buffers, kvd_piece part)
{
    buffers_find(buffers, part.data, part.size)->lent = true;
    buffers->newly_lent = true;
}

bool buffers_keep_borrower(struct buffers *buffers, struct link *link)
{
    struct borrower *borrower = buffers->newly_lent ? malloc(sizeof *borrower) : NULL;

    buffers->newly_lent = false;
    if (!borrower)
        return false;
    *borrower = (struct borrower){link, buffers->borrowers};
    buffers->borrowers = borrower;
    return true;
}

bool buffers_call_in_loans(struct buffers *buffers)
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

void buffers_close(struct buffers *buffers, bool forked)
{
    if (!buffers)
        return;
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
    free(buffers);
}
