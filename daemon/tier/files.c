/* The files of values: their names, and how they come and go. */
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "daemon/base/log.h"
#include "daemon/tier/private.h"

#define NAME_PREFIX "kvd-tier-"

struct tier_file_name files_name(uint64_t number)
{
    struct tier_file_name name;

    snprintf(name.text, sizeof name.text, NAME_PREFIX "%016" PRIx64 ".values", number);
    return name;
}

/* False for any name that the tier would not have made in just this form. */
static bool parse_name(const char *name, uint64_t *number)
{
    if (strncmp(name, NAME_PREFIX, strlen(NAME_PREFIX)) != 0)
        return false;
    *number = strtoull(name + strlen(NAME_PREFIX), NULL, 16);
    return strcmp(name, files_name(*number).text) == 0;
}

static _Atomic(struct disk_file *) *entry_of(struct disk_tier *tier, uint64_t number)
{
    return &tier->files[number % TIER_MOST_FILES];
}

static bool is_in_log(const struct disk_tier *tier, uint64_t number)
{
    return number >= tier->first_file &&
           number < ROUND_UP(tier->head, tier->file_size) / tier->file_size;
}

/* A walk over the directory. After its first failure it does nothing more. */
struct walk {
    struct disk_tier *tier;
    struct error *err;
    enum status status;
};

static void open_if_in_log(void *context, const char *name)
{
    struct walk *walk = context;
    struct disk *disk = walk->tier->config.disk;
    struct disk_file *file;
    uint64_t number;

    if (walk->status != STATUS_OK || !parse_name(name, &number) || !is_in_log(walk->tier, number))
        return;
    walk->status =
        disk_check(disk, disk->open(disk, name, DISK_UPDATE, &file), "open", name, walk->err);
    if (walk->status == STATUS_OK)
        *entry_of(walk->tier, number) = file;
}

static void remove_unless_in_log(void *context, const char *name)
{
    struct walk *walk = context;
    struct disk *disk = walk->tier->config.disk;
    uint64_t number;

    if (walk->status == STATUS_OK && parse_name(name, &number) && !is_in_log(walk->tier, number))
        walk->status = disk_check(disk, disk->remove(disk, name), "remove", name, walk->err);
}

static enum status visit_files(struct disk_tier *tier,
                               void (*visit)(void *context, const char *name), struct error *err)
{
    struct disk *disk = tier->config.disk;
    struct walk walk = {tier, err, STATUS_OK};
    int result = disk->list(disk, visit, &walk);

    return walk.status != STATUS_OK ? walk.status : disk_check(disk, result, "list", "", err);
}

enum status files_open(struct disk_tier *tier, struct error *err)
{
    return visit_files(tier, open_if_in_log, err);
}

enum status files_sweep(struct disk_tier *tier, struct error *err)
{
    return visit_files(tier, remove_unless_in_log, err);
}

/* A file has its full size from the start, since writes that extend one run one at a time. */
static int create(struct disk_tier *tier, uint64_t number)
{
    struct disk *disk = tier->config.disk;
    struct tier_file_name name = files_name(number);
    struct disk_file *file;
    int result = disk->open(disk, name.text, DISK_CREATE, &file);

    if (result != 0)
        return result;
    result = disk->allocate(file, 0, tier->file_size);
    if (result == 0)
        result = disk->truncate(file, tier->file_size);
    if (result == 0) {
        *entry_of(tier, number) = file;
        return 0;
    }
    disk->close(file);
    disk->remove(disk, name.text);
    return result;
}

int files_get(struct disk_tier *tier, uint64_t number, enum disk_direction direction,
              struct disk_file **file)
{
    int result = 0;

    *file = *entry_of(tier, number);
    if (*file || direction == FROM_DISK)
        return *file ? 0 : ENOENT;
    pthread_mutex_lock(&tier->files_lock);
    if (!*entry_of(tier, number))
        result = create(tier, number);
    pthread_mutex_unlock(&tier->files_lock);
    *file = *entry_of(tier, number);
    return result;
}

static bool oldest_is_unused(const struct disk_tier *tier)
{
    uint64_t end = (tier->first_file + 1) * tier->file_size;

    for (uint32_t i = 0; i < tier->config.partition_count; i++)
        if (tier->workers[i].cleared < end)
            return false;
    return true;
}

/* A file that cannot be removed goes on counting, so that the directory keeps to its size. */
static bool remove_oldest(struct disk_tier *tier)
{
    struct disk *disk = tier->config.disk;
    struct tier_file_name name = files_name(tier->first_file);
    struct disk_file *file = atomic_exchange(entry_of(tier, tier->first_file), NULL);
    struct error err;

    if (file)
        disk->close(file);

    int result = disk->remove(disk, name.text);
    if (result != ENOENT && disk_check(disk, result, "remove", name.text, &err) != STATUS_OK) {
        log_warning("%s", err.text);
        return false;
    }
    space_note_removal(tier);
    return true;
}

bool files_remove_oldest(struct disk_tier *tier)
{
    /* Whoever holds the lock is a writer too, and comes here again afterwards. */
    if (!oldest_is_unused(tier) || pthread_mutex_trylock(&tier->files_lock) != 0)
        return false;

    bool removed = oldest_is_unused(tier) && remove_oldest(tier);
    pthread_mutex_unlock(&tier->files_lock);
    return removed;
}

enum status files_sync(struct disk_tier *tier, struct error *err)
{
    struct disk *disk = tier->config.disk;

    for (uint64_t number = tier->first_file; number * tier->file_size < tier->head; number++) {
        struct disk_file *file = *entry_of(tier, number);

        if (file && disk_check_sync(disk, disk->sync(file), files_name(number).text, err))
            return err->status;
        tier_note_saving(tier);
    }
    return STATUS_OK;
}

void files_close(struct disk_tier *tier)
{
    for (size_t i = 0; i < TIER_MOST_FILES; i++)
        if (tier->files[i])
            tier->config.disk->close(tier->files[i]);
}
