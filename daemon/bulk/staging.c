#include "daemon/bulk/staging.h"

#include "daemon/base/assert.h"
#include "proto/memory/region.h"

enum status staging_open(struct staging *staging, const struct staging_config *config,
                         struct error *err)
{
    *staging = (struct staging){0};
    if (config->gpu && copier_open(&staging->copier, config->gpu, err) != STATUS_OK)
        return err->status;
    staging->config = *config;
    staging->pinned = config->gpu && gpu_pin_host(staging->copier.gpu, config->memory,
                                                  (size_t)config->slots * config->slot_size);
    return STATUS_OK;
}

void staging_close(struct staging *staging)
{
    staging_wait(staging);
    if (staging->pinned)
        gpu_unpin_host(staging->copier.gpu, staging->config.memory);
    copier_close(&staging->copier);
    *staging = (struct staging){0};
}

static void copy(struct staging *staging, uint32_t slot, const struct run *run, bool into_slot)
{
    uint64_t staged = address_of(staging_slot(staging, slot));
    uint64_t to = into_slot ? staged : run->address;
    uint64_t from = into_slot ? run->address : staged;

    ASSERT(slot < staging->config.slots && run->size <= staging->config.slot_size);
    counter_add_shared(&staging->config.counters->bulk_bytes_staged, run->size);
    if (run->on_device)
        copier_start(&staging->copier, to, from, run->size);
    else
        memcpy(pointer_to(to), pointer_to(from), run->size);
}

void staging_fetch(struct staging *staging, uint32_t slot, const struct run *from)
{
    copy(staging, slot, from, true);
}

void staging_store(struct staging *staging, uint32_t slot, const struct run *to)
{
    copy(staging, slot, to, false);
}

enum status staging_wait(struct staging *staging)
{
    return copier_wait(&staging->copier);
}
