/* Reads the index that the last run saved. Whatever is wrong with it only costs its keys. */
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

#include "daemon/base/log.h"
#include "daemon/tier/index.h"
#include "daemon/tier/private.h"

enum { MOST_STEPS_FOR_ROOM = 1000 };

struct restoring {
    struct disk_tier *tier;
    struct disk_file *file;
    struct tier_header header;
    uint64_t seed;
    uint64_t offset;
    uint8_t *chunk;
};

static enum status read_next(struct restoring *restoring, uint8_t *data, size_t size,
                             struct error *err)
{
    struct disk *disk = restoring->tier->config.disk;

    errno = disk->read(restoring->file, restoring->offset, data, size);
    if (errno != 0)
        return FAIL(err, STATUS_INVALID,
                    "it is cut short or unreadable after offset %" PRIu64 ": %m",
                    restoring->offset);
    restoring->offset += size;
    return STATUS_OK;
}

static enum status read_header(struct restoring *restoring, struct error *err)
{
    struct disk_tier *tier = restoring->tier;
    struct tier_header *header = &restoring->header;
    uint8_t bytes[TIER_HEADER_SIZE];
    uint64_t fingerprint;

    if (read_next(restoring, bytes, sizeof bytes, err) ||
        tier_header_parse(bytes, header, &restoring->seed, err) ||
        fingerprint_of(tier->config.storage, &fingerprint, err))
        return err->status;
    if (tier->config.starts_empty || fingerprint != header->fingerprint)
        return FAIL(err, STATUS_INVALID, "storage.dir is not as it was when the tier was saved");
    if (!space_divide(tier, header->file_size))
        return FAIL(err, STATUS_INVALID, "disk.size has changed too much to keep the same files");
    space_begin(tier, header->floor, header->head);
    for (uint32_t i = 0; i < tier->config.partition_count; i++)
        store_skip_versions(tier->workers[i].store, header->next_version);
    return STATUS_OK;
}

static void restore_key(struct disk_tier *tier, const struct tier_entry *entry)
{
    uint32_t count = tier->config.partition_count;
    struct tier_worker *worker =
        &tier->workers[placement_worker(placement_hash(entry->key), count)];
    struct lookup lookup;

    if (entry->place.at < tier->floor || !tier_takes(tier, entry->item.size) ||
        !partition_owns(worker->partition, entry->key))
        return;
    for (int steps = 0; steps < MOST_STEPS_FOR_ROOM; steps++) {
        store_prefetch_bucket(worker->store, entry->key, &lookup);
        if (store_restore_stub(worker->store, &lookup, entry->item, entry->place) != STATUS_AGAIN)
            break;
        for (uint32_t i = 0; i < count; i++)
            store_step(tier->workers[i].store);
    }
    store_step(worker->store);
}

static enum status read_chunk(struct restoring *restoring, bool *is_last, struct error *err)
{
    uint8_t *chunk = restoring->chunk;
    uint64_t offset = restoring->offset;

    if (read_next(restoring, chunk, TIER_CHUNK_HEAD_SIZE, err))
        return err->status;

    size_t size = tier_chunk_size(chunk);
    bool is_sound = size <= TIER_CHUNK_MOST_SIZE;
    if (is_sound && read_next(restoring, chunk + TIER_CHUNK_HEAD_SIZE, size, err))
        return err->status;
    is_sound = is_sound && tier_chunk_verifies(chunk, restoring->seed + offset);

    struct decoder in = {.rest = bytes_of(chunk + TIER_CHUNK_HEAD_SIZE, size)};
    for (struct tier_entry entry; is_sound && in.rest.size > 0;) {
        is_sound = tier_entry_parse(&in, &restoring->header, &entry);
        if (is_sound)
            restore_key(restoring->tier, &entry);
    }
    if (!is_sound)
        return FAIL(err, STATUS_INVALID, "it is damaged after offset %" PRIu64, offset);
    *is_last = size == 0;
    return STATUS_OK;
}

static void read_index(struct restoring *restoring)
{
    struct disk_tier *tier = restoring->tier;
    const struct tier_config *config = &tier->config;
    enum status status;
    bool is_last = false;
    uint64_t keys = 0;
    struct error err;

    if (read_header(restoring, &err) != STATUS_OK) {
        log_warning("the disk tier starts empty, since %s/" TIER_INDEX_NAME " cannot be used: %s",
                    config->disk->path, err.text);
        return;
    }
    while ((status = read_chunk(restoring, &is_last, &err)) == STATUS_OK && !is_last)
        if (config->progress)
            config->progress(config->context);
    if (status != STATUS_OK)
        log_warning("some keys of %s/" TIER_INDEX_NAME " are lost, since %s; check the disk",
                    config->disk->path, err.text);
    for (uint32_t i = 0; i < config->partition_count; i++) {
        struct store_stats stats;

        store_read_stats(tier->workers[i].store, &stats);
        keys += stats.disk_keys;
    }
    log_info("found %" PRIu64 " values in %s", keys, config->disk->path);
}

static enum status remove_if_there(struct disk *disk, const char *name, struct error *err)
{
    int result = disk->remove(disk, name);

    return disk_check(disk, result == ENOENT ? 0 : result, "remove", name, err);
}

enum status restore_all(struct disk_tier *tier, struct error *err)
{
    struct disk *disk = tier->config.disk;
    struct restoring restoring = {.tier = tier,
                                  .chunk = malloc(TIER_CHUNK_HEAD_SIZE + TIER_CHUNK_MOST_SIZE)};
    int result =
        restoring.chunk ? disk->open(disk, TIER_INDEX_NAME, DISK_READ, &restoring.file) : ENOMEM;

    if (result == 0) {
        read_index(&restoring);
        disk->close(restoring.file);
    } else if (result == ENOENT) {
        log_info("the disk tier starts empty, since no clean stop has saved it in %s", disk->path);
    }
    free(restoring.chunk);
    return disk_check(disk, result == ENOENT ? 0 : result, "open", TIER_INDEX_NAME, err);
}

/* From the first write on the index would be out of date, so no crash may leave it behind. */
enum status restore_remove_index(struct disk_tier *tier, struct error *err)
{
    struct disk *disk = tier->config.disk;

    if (remove_if_there(disk, TIER_INDEX_NAME, err) ||
        remove_if_there(disk, TIER_NEXT_INDEX_NAME, err))
        return err->status;
    return disk_check_sync(disk, disk->sync_names(disk), "", err);
}
