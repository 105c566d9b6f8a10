/* Gives out places in the log, and moves its floor up ahead of need. */
#include "daemon/tier/private.h"

enum {
    USUAL_FILES = 64,
    LEAST_FILES = 16,
    OVERHEAD_SHARE = 256 /* of disk.size is left for the directory and the file system's tables */
};

bool space_divide(struct disk_tier *tier, uint64_t wanted)
{
    uint64_t room = tier->config.size - tier->config.size / OVERHEAD_SHARE;
    bool suits = wanted > 0 && wanted % DISK_ALIGNMENT == 0 && room / wanted >= LEAST_FILES &&
                 room / wanted <= TIER_MOST_FILES;

    tier->file_size = suits ? wanted : room / USUAL_FILES / DISK_ALIGNMENT * DISK_ALIGNMENT;
    tier->most_files = MIN(room / tier->file_size, (uint64_t)TIER_MOST_FILES);
    return suits;
}

static void show_use(struct disk_tier *tier)
{
    counter_set(&tier->config.counters->disk_used, tier->head - tier->first_file * tier->file_size);
}

/* The lowest floor that leaves room for the log up to `end`. */
static uint64_t floor_for(const struct disk_tier *tier, uint64_t end)
{
    return ROUND_UP(end - MIN(end, tier_capacity(tier)), tier->file_size);
}

void space_begin(struct disk_tier *tier, uint64_t floor, uint64_t head)
{
    tier->head = head;
    tier->floor = MAX(floor, floor_for(tier, head));
    tier->first_file = tier->floor / tier->file_size;
    show_use(tier);
}

void space_raise_floor(struct disk_tier *tier, uint64_t floor)
{
    if (floor <= tier->floor)
        return;
    pthread_mutex_lock(&tier->lock);
    if (floor > tier->floor)
        tier->floor = floor;
    pthread_mutex_unlock(&tier->lock);
    for (uint32_t i = 0; i < tier->config.partition_count; i++)
        tier->config.wake_worker(tier->config.context, i);
}

bool tier_give_up_oldest_file(struct disk_tier *tier)
{
    uint64_t floor = (tier->first_file + 1) * tier->file_size;

    if (floor <= tier->floor || floor >= tier->head)
        return false;
    space_raise_floor(tier, floor);
    return true;
}

uint64_t space_take(struct disk_tier *tier, uint32_t size)
{
    pthread_mutex_lock(&tier->lock);
    uint64_t at = tier->head;
    uint64_t end = at + padded_size(size);
    bool fits = floor_for(tier, end) <= tier->first_file * tier->file_size;
    if (fits) {
        tier->head = end;
        show_use(tier);
    }
    pthread_mutex_unlock(&tier->lock);

    /* A file's worth stays free, which covers the time that the workers take to give one up. */
    space_raise_floor(tier, floor_for(tier, end + tier->file_size));
    return fits ? at : 0;
}

void space_note_removal(struct disk_tier *tier)
{
    pthread_mutex_lock(&tier->lock);
    tier->first_file++;
    show_use(tier);
    pthread_mutex_unlock(&tier->lock);
}
