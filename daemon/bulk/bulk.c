#include <stdlib.h>

#include "daemon/bulk/gpu_batch.h"
#include "daemon/bulk/private.h"
#include "proto/base/clock.h"

struct bulk *bulk_open(const struct bulk_config *config)
{
    struct bulk *bulk = aligned_alloc(CACHE_LINE, ROUND_UP(sizeof *bulk, CACHE_LINE));

    if (bulk) {
        *bulk = (struct bulk){.config = *config};
        list_init(&bulk->holders);
        list_init(&bulk->copies);
        list_init(&bulk->gpu_batches);
    }
    return bulk;
}

static bool is_first_in_line(const struct bulk *bulk)
{
    return atomic_load_explicit(&bulk->first_in_line, memory_order_relaxed) != NULL;
}

bool bulk_step(struct bulk *bulk)
{
    bool worked = UNLIKELY(is_first_in_line(bulk)) && line_step(bulk);

    return copy_step(bulk) || worked;
}

uint64_t bulk_next_duty_ns(const struct bulk *bulk)
{
    /* No worker wakes us when it frees memory, so the first put in line has to keep looking. */
    return is_first_in_line(bulk) ? *bulk->config.now_ns + NS_PER_MS : holds_next_duty_ns(bulk);
}

void bulk_close(struct bulk *bulk)
{
    if (bulk)
        gpu_batch_close_all(&bulk->gpu_batches);
    free(bulk);
}
