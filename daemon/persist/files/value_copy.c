#include "daemon/persist/files/value_copy.h"

#include "proto/memory/region.h"

enum direction { OUT_OF_EXTENT, INTO_EXTENT };

static enum status copy(struct gpu *gpu, enum direction direction, const struct extent *extent,
                        uint32_t offset, uint64_t buffer, uint32_t size, struct error *err)
{
    for (uint32_t done = 0; done < size;) {
        struct run run = extent_run(extent, offset + done);
        uint32_t part = MIN(run.size, size - done);
        uint64_t to = direction == INTO_EXTENT ? run.address : buffer + done;
        uint64_t from = direction == INTO_EXTENT ? buffer + done : run.address;

        if (!run.on_device)
            memcpy(pointer_to(to), pointer_to(from), part);
        else if (gpu_copy(gpu, to, from, part, err) != STATUS_OK)
            return err->status;
        done += part;
    }
    return STATUS_OK;
}

enum status value_copy_out(struct gpu *gpu, const struct extent *extent, uint32_t offset,
                           uint8_t *to, uint32_t size, struct error *err)
{
    return copy(gpu, OUT_OF_EXTENT, extent, offset, address_of(to), size, err);
}

enum status value_copy_in(struct gpu *gpu, const struct extent *extent, uint32_t offset,
                          const uint8_t *from, uint32_t size, struct error *err)
{
    return copy(gpu, INTO_EXTENT, extent, offset, address_of(from), size, err);
}
