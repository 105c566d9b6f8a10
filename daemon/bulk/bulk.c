#include <stdlib.h>

#include "daemon/bulk/gpu_batch.h"
#include "daemon/bulk/private.h"

struct bulk *bulk_open(const struct bulk_config *config)
{
    struct bulk *bulk = aligned_alloc(CACHE_LINE, ROUND_UP(sizeof *bulk, CACHE_LINE));

    if (bulk) {
        bulk->config = *config;
        list_init(&bulk->holders);
        list_init(&bulk->copies);
        list_init(&bulk->gpu_batches);
    }
    return bulk;
}

void bulk_close(struct bulk *bulk)
{
    if (bulk)
        gpu_batch_close_all(&bulk->gpu_batches);
    free(bulk);
}
