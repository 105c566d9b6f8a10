#include <stdlib.h>

#include "daemon/tier/private.h"

enum status tier_open(const struct tier_config *config, struct disk_tier **opened,
                      struct error *err)
{
    struct disk_tier *tier = calloc(1, sizeof *tier);
    struct tier_worker *workers =
        aligned_alloc(CACHE_LINE, config->partition_count * sizeof *workers);

    if (!tier || !workers) {
        free(tier);
        free(workers);
        return FAIL(err, STATUS_NO_MEMORY, "no memory to open disk.dir; free some");
    }
    tier->config = *config;
    tier->config.min_value = MAX(config->min_value, (uint32_t)STORE_MAX_SMALL + 1);
    tier->workers = workers;
    pthread_mutex_init(&tier->lock, NULL);
    pthread_mutex_init(&tier->files_lock, NULL);
    for (size_t i = 0; i < DIRECTIONS; i++)
        list_init(&tier->queues[i]);
    for (uint32_t i = 0; i < config->partition_count; i++)
        tier_worker_open(tier, i);
    tier->config.partitions = NULL;
    counter_set(&config->counters->disk_limit, config->size);
    space_divide(tier, 0);
    space_begin(tier, tier->file_size, tier->file_size);

    if (restore_all(tier, err) != STATUS_OK || files_open(tier, err) != STATUS_OK) {
        tier_close(tier);
        return err->status;
    }
    for (uint32_t i = 0; i < config->partition_count; i++)
        workers[i].cleared = workers[i].floor = tier->floor;
    *opened = tier;
    return STATUS_OK;
}

enum status tier_commit(struct disk_tier *tier, struct error *err)
{
    if (!tier->is_committed && (restore_remove_index(tier, err) || files_sweep(tier, err)))
        return err->status;
    tier->is_committed = true;
    return STATUS_OK;
}

uint64_t tier_progress_ns(const struct disk_tier *tier)
{
    uint64_t read_ns = tier->moved_ns[FROM_DISK];
    uint64_t written_ns = tier->moved_ns[TO_DISK];
    uint64_t saved_ns = tier->saved_ns;
    uint64_t moved_ns = MAX(read_ns, written_ns);

    return MAX(moved_ns, saved_ns);
}

void tier_close(struct disk_tier *tier)
{
    for (uint32_t i = 0; i < tier->config.partition_count; i++)
        tier_worker_close(&tier->workers[i]);
    files_close(tier);
    pthread_mutex_destroy(&tier->lock);
    pthread_mutex_destroy(&tier->files_lock);
    free(tier->workers);
    free(tier);
}
