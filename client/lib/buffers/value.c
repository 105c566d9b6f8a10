#include "client/lib/buffers/value.h"

#include "proto/memory/copy.h"

size_t value_size(const struct value *value)
{
    size_t size = 0;

    for (uint32_t i = 0; i < value->count; i++)
        if (__builtin_add_overflow(size, value_piece(value, i).size, &size))
            return SIZE_MAX;
    return size;
}

bool value_next(struct value_walk *walk, kvd_piece *part)
{
    while (walk->left > 0 && walk->index < walk->value->count) {
        kvd_piece piece = value_piece(walk->value, walk->index++);
        if (piece.size <= walk->skip) {
            walk->skip -= piece.size;
            continue;
        }
        *part =
            (kvd_piece){(char *)piece.data + walk->skip, MIN(piece.size - walk->skip, walk->left)};
        walk->skip = 0;
        walk->left -= part->size;
        return true;
    }
    return false;
}

/* Waits for the copies that have been started on a GPU, if any. A failure replaces *status. */
static void settle(struct buffers *buffers, struct gpu *gpu, enum status *status)
{
    if (gpu && gpu_copy_wait(gpu, buffers_error(buffers)) != STATUS_OK)
        *status = buffers_error(buffers)->status;
}

/*
 * Whether to write past the CPU's cache. That pays in a registered pool, which is too large to be
 * in the cache already, and which a device reads next.
 */
static bool is_streamed(struct buffers *buffers, kvd_piece part, size_t copy_size)
{
    return copy_size >= STREAMED_SIZE && buffers_find(buffers, part.data, part.size);
}

enum status value_copy(struct buffers *buffers, const struct value *value, size_t offset,
                       uint8_t *ours, size_t size, enum value_direction direction)
{
    struct value_walk walk = value_walk(value, offset, size);
    enum status status = STATUS_OK;
    struct gpu *copying = NULL;

    for (kvd_piece part; status == STATUS_OK && value_next(&walk, &part); ours += part.size) {
        void *to = direction == VALUE_TO_CALLER ? part.data : ours;
        const void *from = direction == VALUE_TO_CALLER ? ours : part.data;
        struct gpu *gpu;

        status = buffers_locate(buffers, part.data, value->ask_driver, &gpu);
        if (status == STATUS_OK && gpu && gpu != copying) {
            settle(buffers, copying, &status);
            copying = gpu;
        }
        if (status == STATUS_OK && gpu)
            status = gpu_copy_start(gpu, address_of(to), address_of(from), part.size,
                                    buffers_error(buffers));
        else if (status == STATUS_OK && direction == VALUE_TO_CALLER &&
                 is_streamed(buffers, part, size))
            copy_past_cache(to, from, part.size);
        else if (status == STATUS_OK)
            memcpy(to, from, part.size);
    }
    settle(buffers, copying, &status);
    return status;
}

bool value_touches(const kvd_op *op, const struct region *region)
{
    struct value value = value_of(op);
    struct value_walk walk = value_walk(&value, 0, SIZE_MAX);

    if ((op->type != KVD_GET && op->type != KVD_PUT) || (op->flags & KVD_ALLOCATE))
        return false;
    for (kvd_piece part; value_next(&walk, &part);) {
        uint64_t start = address_of(part.data);
        if (start < region->address ? region->address - start < part.size
                                    : region_holds(region, start, 1))
            return true;
    }
    return false;
}
