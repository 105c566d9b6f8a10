#include <errno.h>

#include "daemon/base/log.h"
#include "daemon/persist/journal/writer.h"

enum {
    LEAST_AHEAD = 64 << 10,
    HEADROOM = 256 << 10 /* left free for a manifest and a small snapshot */
};

uint64_t credit_end(const struct journal_writer *writer, uint64_t journal_size)
{
    return journal_size + SHARED_GET(writer->shared, credit) -
           writer->shared->changes_feed.taken_bytes;
}

void credit_refuse(struct journal_writer *writer, uint64_t from, const char *why)
{
    struct journal_shared *shared = writer->shared;
    uint64_t refused = SHARED_GET(shared, refused_credit);

    if (refused == SHARED_NO_REFUSAL)
        log_warning("writes fail until there is room: %s", why);
    SHARED_SET(shared, refused_credit, MIN(from, refused));
    counter_set(&shared->counters->storage_full, 1);
    shared_wake_worker(shared);
}

static void end_refusal(struct journal_writer *writer)
{
    struct journal_shared *shared = writer->shared;

    if (SHARED_GET(shared, refused_credit) != SHARED_NO_REFUSAL)
        log_info("%s has room again, and writes go on", writer->directory->disk->path);
    SHARED_SET(shared, refused_credit, SHARED_NO_REFUSAL);
    counter_set(&shared->counters->storage_full, 0);
    writer->lacking_bytes = 0;
    shared_wake_worker(shared);
}

static enum status look_at_disk(struct journal_writer *writer, uint64_t *usable, struct error *err)
{
    struct disk *disk = writer->directory->disk;
    uint64_t free_bytes = 0;
    enum status status = disk_check(disk, disk->free_bytes(disk, &free_bytes), "measure", "", err);

    SHARED_SET(writer->shared, free_bytes, free_bytes);
    *usable = free_bytes > HEADROOM ? free_bytes - HEADROOM : 0;
    return status;
}

/* Raises the credit to `needed` at least, and up to `ahead` beyond `shown` on a roomy disk. */
static enum status grant(struct journal_writer *writer, uint64_t needed, uint64_t shown,
                         uint64_t ahead, struct error *err)
{
    struct journal_shared *shared = writer->shared;
    struct disk *disk = writer->directory->disk;
    uint64_t credit = SHARED_GET(shared, credit);
    uint64_t usable;
    enum status status = look_at_disk(writer, &usable, err);
    uint64_t target = MAX(needed, shown + MIN(ahead, usable / 8));

    if (status != STATUS_OK || target <= credit)
        return status;

    uint64_t end = credit_end(writer, appender_size(&writer->journal)) + (target - credit);
    uint64_t size = end + WRITER_NOTE_ROOM - MIN(writer->allocated, end);
    int result = size > usable
                     ? ENOSPC
                     : disk->allocate(writer->journal.file, end + WRITER_NOTE_ROOM - size, size);

    status = disk_check(disk, result, "extend", writer->journal.name.text, err);
    if (status == STATUS_STORAGE) {
        credit_refuse(writer, MAX(needed, credit + 1), err->text);
        writer->lacking_bytes = size;
        writer->refused_at = shown;
        return STATUS_OK;
    }
    if (status == STATUS_OK) {
        writer->allocated = end + WRITER_NOTE_ROOM;
        SHARED_SET(shared, credit, target);
        /* A large write stays refused until it fits, or smaller ones show that writes go on. */
        if (target >= SHARED_GET(shared, refused_credit) || shown > writer->refused_at)
            end_refusal(writer);
        shared_wake_worker(shared);
    }
    return status;
}

enum status credit_step(struct journal_writer *writer, uint64_t now_ns, struct error *err)
{
    struct journal_shared *shared = writer->shared;
    uint64_t wanted = atomic_exchange(&shared->wanted_credit, 0);
    uint64_t shown = change_queue_shown_bytes(shared->changes);
    uint64_t credit = SHARED_GET(shared, credit);

    if (SHARED_GET(shared, refused_credit) != SHARED_NO_REFUSAL && now_ns >= writer->recheck_ns) {
        uint64_t usable;
        enum status status = look_at_disk(writer, &usable, err);

        if (status != STATUS_OK)
            return status;
        if (usable >= writer->lacking_bytes)
            end_refusal(writer);
        writer->recheck_ns = now_ns + WRITER_RETRY_NS;
    }

    /* The more that has been written, the further ahead: an idle store holds little room. */
    uint64_t ahead = MIN(MAX(shown, 4 * (uint64_t)LEAST_AHEAD), shared->changes->capacity);
    if (wanted > credit)
        return grant(writer, wanted, shown, ahead, err);
    if (wanted != 0) /* it may have kept a larger wish to itself */
        shared_wake_worker(shared);
    if (credit >= shown + ahead / 4 * 3 || SHARED_GET(shared, refused_credit) == credit + 1)
        return STATUS_OK;
    return grant(writer, credit < shown + LEAST_AHEAD ? credit + 1 : 0, shown, ahead, err);
}
