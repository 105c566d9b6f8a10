#include "daemon/persist/recovery/replay.h"

#include <stdlib.h>

#include "daemon/persist/files/value_copy.h"

enum { MAX_CHANGES = READER_BUFFER_SIZE / (CHANGE_HEAD_SIZE + 1), GROUP = 32 };

struct replayed_change {
    struct journal_record record;
    uint64_t end; /* in the file, where a large value's data starts */
};

static enum status open_reader(struct reader *reader, const struct survey *survey,
                               struct error *err)
{
    reader_close(reader);

    enum status status = reader_open(reader, survey->reader.disk, survey->source->id, err);
    reader->salt = survey->reader.salt;
    return status;
}

enum status replay_open_file(struct replay *replay, const struct survey *survey, struct error *err)
{
    const struct source *source = survey->source;

    replay->shared = source->workers != replay->workers;
    replay->has_past = source->id.kind == FILE_JOURNAL || source->workers == 0;
    if (!replay->changes)
        replay->changes = malloc(MAX_CHANGES * sizeof *replay->changes);
    if (!replay->changes)
        return FAIL(err, STATUS_NO_MEMORY, "no memory to load storage.dir; free some");

    enum status status = open_reader(&replay->heads, survey, err);
    return status != STATUS_OK ? status : open_reader(&replay->values, survey, err);
}

void replay_close(struct replay *replay)
{
    reader_close(&replay->heads);
    reader_close(&replay->values);
    superseded_free(&replay->superseded);
    free(replay->changes);
    replay->changes = NULL;
}

static enum status fail_changed(const struct reader *reader, struct error *err)
{
    return FAIL(
        err, STATUS_SYSTEM,
        "%s/%s changed while it was read; check the disk, and that nothing else writes there",
        reader->disk->path, reader->name.text);
}

static bool is_ours(const struct replay *replay, struct bytes key)
{
    return !replay->shared ||
           placement_worker(placement_hash(key), replay->workers) == replay->worker;
}

enum status replay_read(struct replay *replay, struct file_stretch stretch, struct error *err)
{
    struct reader *reader = &replay->heads;
    struct bytes bytes;
    enum status status = reader_fetch(reader, stretch.start, stretch.size, 0, &bytes, err);

    if (status != STATUS_OK)
        return status;
    for (uint64_t at = 0; at < stretch.size;) {
        struct replayed_change *change = &replay->changes[replay->change_count];
        struct journal_record *record = &change->record;

        if (at >= bytes.size ||
            record_parse(bytes_of(bytes.data + at, bytes.size - at), reader->salt,
                         stretch.start + at, record) != RECORD_GOOD)
            return fail_changed(reader, err);
        at += record->size;
        change->end = stretch.start + at;
        if (record->kind == CHANGE_LARGE)
            at += change_parts_bytes(record->item.size);
        if (record->key.size > 0 && is_ours(replay, record->key)) {
            replay->next_version = MAX(replay->next_version, record->item.version + 1);
            replay->change_count++;
        }
    }
    return STATUS_OK;
}

static enum status read_value(struct replay *replay, uint64_t at, const struct item *item,
                              struct error *err)
{
    uint64_t until = at + change_parts_bytes(item->size);

    for (uint32_t offset = 0; offset < item->size;) {
        struct journal_record data;
        enum record_verdict verdict;
        enum status status = reader_record(&replay->values, at, until, &data, &verdict, err);

        if (status != STATUS_OK)
            return status;
        if (verdict != RECORD_GOOD || data.item.size > item->size - offset)
            return fail_changed(&replay->values, err);
        if (value_copy_in(replay->gpu, item->extent, offset, data.item.value, data.item.size,
                          err) != STATUS_OK) {
            error_prefix(err, "cannot load a value into the GPU");
            return STATUS_SYSTEM;
        }
        at += data.size;
        offset += data.item.size;
    }
    return STATUS_OK;
}

static const struct store_rules restore = {.bits = STORE_IF_ABSENT | STORE_RESTORE};

static enum status store_large(struct replay *replay, const struct replayed_change *change,
                               const struct lookup *lookup, struct item item, struct error *err)
{
    struct item newer;
    struct extent *extent;

    if (store_peek(replay->store, lookup, &newer))
        return STATUS_EXISTS;

    enum status status = store_reserve(replay->store, item.size, &extent);
    if (status != STATUS_OK)
        return status;
    item.extent = extent;
    status = read_value(replay, change->end, &item, err);
    if (status == STATUS_OK)
        status = store_put(replay->store, lookup, restore, &item);
    store_unpin(replay->store, extent);
    return status;
}

static enum status supersede(struct replay *replay, const struct lookup *lookup,
                             const struct item *touch, struct error *err)
{
    struct item newer;

    if (!replay->has_past || store_peek(replay->store, lookup, &newer))
        return STATUS_OK;
    return superseded_add(&replay->superseded, lookup, touch, err);
}

static enum status apply(struct replay *replay, const struct replayed_change *change,
                         const struct lookup *lookup, struct error *err)
{
    enum change_kind kind = change->record.kind;
    struct item item = change->record.item;
    enum status status;

    if (!change_has_version(kind))
        return supersede(replay, lookup, kind == CHANGE_TOUCH ? &item : NULL, err);
    if (superseded_find(&replay->superseded, lookup, &item) == SUPERSEDED_BY_REMOVAL)
        return STATUS_OK;
    if (item.expires_at_ms != 0 && item.expires_at_ms <= replay->now_ms)
        return supersede(replay, lookup, NULL, err);

    if (kind == CHANGE_LARGE)
        status = store_large(replay, change, lookup, item, err);
    else
        status = store_put(replay->store, lookup, restore, &item);
    if (status == STATUS_TOO_LARGE)
        status = STATUS_FULL;
    if (status == STATUS_FULL && replay->may_drop) {
        replay->dropped++;
        return supersede(replay, lookup, NULL, err);
    }
    return status == STATUS_EXISTS ? STATUS_OK : status;
}

enum status replay_apply(struct replay *replay, struct error *err)
{
    while (replay->change_count > 0) {
        const struct replayed_change *newest = &replay->changes[replay->change_count - 1];
        size_t count = MIN(replay->change_count, (size_t)GROUP);
        struct lookup lookups[GROUP];

        for (size_t i = 0; i < count; i++) {
            store_prefetch_bucket(replay->store, (newest - i)->record.key, &lookups[i]);
            superseded_prefetch(&replay->superseded, &lookups[i]);
        }
        for (size_t i = 0; i < count; i++)
            store_prefetch_record(replay->store, &lookups[i]);

        enum status status = STATUS_OK;
        for (size_t i = 0; i < count && status == STATUS_OK; i++) {
            status = apply(replay, newest - i, &lookups[i], err);
            replay->change_count -= status == STATUS_OK;
        }
        store_step(replay->store);
        if (status != STATUS_OK)
            return status == STATUS_AGAIN ? STATUS_OK : status;
    }
    return STATUS_OK;
}
