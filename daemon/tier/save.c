/* A clean stop: the large values that are still in memory go to the files, and the keys follow. */
#include <inttypes.h>
#include <stdlib.h>

#include "daemon/base/log.h"
#include "daemon/tier/index.h"
#include "daemon/tier/private.h"
#include "proto/base/clock.h"

enum { SCAN_BUCKETS = 1024, VALUE_PASSES = 2 };

#define VALUES_PATIENCE_NS (20 * NS_PER_S)

struct saving {
    struct disk_tier *tier;
    uint8_t *buffer;
    uint64_t until_ns;
    uint64_t until_place;

    uint64_t keys;
    uint64_t index_size;
    struct disk_file *file;
    uint64_t seed;
    uint64_t offset;
    struct encoder chunk;
    int result;
};

static void visit_all(struct saving *saving, store_visitor *visit)
{
    struct disk_tier *tier = saving->tier;

    for (uint32_t i = 0; i < tier->config.partition_count; i++)
        for (uint64_t cursor = 0;
             store_scan(tier->workers[i].store, &cursor, SCAN_BUCKETS, visit, saving);)
            tier_note_saving(tier);
}

/* The workers have stopped, so stubs below the floor need no eviction. The index omits them. */
static void remove_below_floor(struct disk_tier *tier)
{
    for (uint32_t i = 0; i < tier->config.partition_count; i++)
        tier->workers[i].cleared = tier->floor;
    while (files_remove_oldest(tier))
        tier_note_saving(tier);
}

static bool is_on_disk(const struct disk_tier *tier, const struct item *item)
{
    return store_place_of(item).at >= tier->floor;
}

static bool write_value(void *context, struct bytes key, const struct item *item)
{
    struct saving *saving = context;
    struct disk_tier *tier = saving->tier;
    struct tier_job job = {.direction = TO_DISK, .extent = item->extent, .size = item->size};

    (void)key;
    if (!item->extent || !tier_takes(tier, item->size) || is_on_disk(tier, item) ||
        tier->head >= saving->until_place || tier->config.now_ns() >= saving->until_ns)
        return true;
    for (int tries = 0; tries < 2 && job.at == 0; tries++) {
        job.at = space_take(tier, item->size);
        remove_below_floor(tier);
    }
    if (job.at == 0)
        return true;
    io_run(tier, &job, saving->buffer);
    if (job.result == 0)
        store_set_place(item->extent, (struct disk_place){job.at, job.checksum});
    else
        saving->until_ns = 0;
    tier_note_saving(tier);
    return true;
}

static bool measure_key(void *context, struct bytes key, const struct item *item)
{
    struct saving *saving = context;

    if (is_on_disk(saving->tier, item))
        saving->index_size += TIER_ENTRY_OVERHEAD + key.size;
    return true;
}

/* The index counts in disk.size, so the oldest files may have to make room for it. */
static bool make_room_for_index(struct saving *saving)
{
    struct disk_tier *tier = saving->tier;
    uint64_t end = ROUND_UP(tier->head, tier->file_size);

    visit_all(saving, measure_key);

    uint64_t chunks = 2 + saving->index_size / (TIER_CHUNK_MOST_SIZE / 2);
    uint64_t size = TIER_HEADER_SIZE + chunks * TIER_CHUNK_HEAD_SIZE + saving->index_size;
    uint64_t top = end + ROUND_UP(size, tier->file_size);
    uint64_t floor = top - MIN(top, tier_capacity(tier));
    if (floor <= tier->head)
        space_raise_floor(tier, floor);
    remove_below_floor(tier);
    return floor <= tier->first_file * tier->file_size;
}

static void append(struct saving *saving, size_t size)
{
    if (saving->result == 0)
        saving->result =
            saving->tier->config.disk->write(saving->file, saving->offset, saving->buffer, size);
    saving->offset += size;
    tier_note_saving(saving->tier);
}

static void end_chunk(struct saving *saving)
{
    tier_chunk_seal(saving->buffer, saving->chunk.size, saving->seed + saving->offset);
    append(saving, TIER_CHUNK_HEAD_SIZE + saving->chunk.size);
    saving->chunk.size = 0;
}

static bool write_key(void *context, struct bytes key, const struct item *item)
{
    struct saving *saving = context;

    if (!is_on_disk(saving->tier, item))
        return true;
    if (saving->chunk.size + TIER_ENTRY_OVERHEAD + key.size > saving->chunk.capacity)
        end_chunk(saving);
    tier_entry_encode(&saving->chunk, &(struct tier_entry){key, *item, store_place_of(item)});
    saving->keys++;
    return true;
}

static enum status write_index(struct saving *saving, struct error *err)
{
    struct disk_tier *tier = saving->tier;
    struct disk *disk = tier->config.disk;
    struct tier_header header = {
        .file_size = tier->file_size, .floor = tier->floor, .head = tier->head};

    for (uint32_t i = 0; i < tier->config.partition_count; i++)
        header.next_version = MAX(header.next_version, store_next_version(tier->workers[i].store));
    if (fingerprint_of(tier->config.storage, &header.fingerprint, err) ||
        disk_check(disk, disk->open(disk, TIER_NEXT_INDEX_NAME, DISK_CREATE, &saving->file),
                   "create", TIER_NEXT_INDEX_NAME, err))
        return err->status;

    saving->keys = saving->offset = 0;
    saving->result = 0;
    saving->seed = tier_header_encode(saving->buffer, &header);
    append(saving, TIER_HEADER_SIZE);
    saving->chunk = (struct encoder){.data = saving->buffer + TIER_CHUNK_HEAD_SIZE,
                                     .capacity = TIER_CHUNK_MOST_SIZE};
    visit_all(saving, write_key);
    if (saving->chunk.size > 0)
        end_chunk(saving);
    end_chunk(saving);

    enum status status = disk_check(disk, saving->result, "write", TIER_NEXT_INDEX_NAME, err);
    if (status == STATUS_OK)
        status = disk_check_sync(disk, disk->sync(saving->file), TIER_NEXT_INDEX_NAME, err);
    disk->close(saving->file);
    tier_note_saving(tier);
    return status;
}

/* If the disk is full, the oldest files give their room to the index. Without it, all are lost. */
static enum status fit_index(struct saving *saving, struct error *err)
{
    enum status status;

    while ((status = write_index(saving, err)) == STATUS_STORAGE &&
           tier_give_up_oldest_file(saving->tier))
        remove_below_floor(saving->tier);
    return status;
}

static enum status save_keys(struct saving *saving, struct error *err)
{
    struct disk *disk = saving->tier->config.disk;

    if (!make_room_for_index(saving))
        return FAIL(err, STATUS_STORAGE, "%s has no room for the keys; check the disk", disk->path);
    if (files_sync(saving->tier, err) || fit_index(saving, err) ||
        disk_check_sync(disk, disk->sync_names(disk), "", err) ||
        disk_check(disk, disk->rename(disk, TIER_NEXT_INDEX_NAME, TIER_INDEX_NAME), "replace",
                   TIER_INDEX_NAME, err)) {
        disk->remove(disk, TIER_NEXT_INDEX_NAME);
        return err->status;
    }
    return disk_check_sync(disk, disk->sync_names(disk), "", err);
}

enum status tier_save(struct disk_tier *tier, struct error *err)
{
    if (tier->config.starts_empty)
        return STATUS_OK;
    if (tier_commit(tier, err) != STATUS_OK)
        return err->status;

    struct saving saving = {.tier = tier,
                            .buffer = aligned_alloc(DISK_ALIGNMENT, TIER_BUFFER_SIZE),
                            .until_ns = tier->config.now_ns() + VALUES_PATIENCE_NS,
                            .until_place = tier->head + tier_capacity(tier) / 2};
    if (!saving.buffer)
        return FAIL(err, STATUS_NO_MEMORY, "there is no memory for a buffer; free some");
    while (tier_io_step(tier, TO_DISK, saving.buffer))
        tier_note_saving(tier);
    for (uint32_t i = 0; i < tier->config.partition_count; i++)
        tier_worker_take_done(&tier->workers[i]);
    /* The first pass may push out the old copies of values that it has passed over. */
    for (int pass = 0; pass < VALUE_PASSES; pass++)
        visit_all(&saving, write_value);

    enum status status = save_keys(&saving, err);
    if (status == STATUS_OK)
        log_info("saved %" PRIu64 " values in %s", saving.keys, tier->config.disk->path);
    free(saving.buffer);
    return status;
}
