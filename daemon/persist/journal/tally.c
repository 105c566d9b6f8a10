#include "daemon/persist/journal/tally.h"

#include "daemon/persist/journal/credit.h"
#include "proto/base/clock.h"

/* Nothing reads the queue, so it need only hold a turn's changes, and stays in the cache. */
enum { MOST_BUFFER = 512 << 10 };

static struct tally *tally_of(const struct change_reader *reader)
{
    return CONTAINER_OF(reader, struct tally, reader);
}

static enum status admit(struct change_reader *reader, enum change_kind kind, uint64_t size,
                         uint64_t *limit)
{
    struct journal_shared *shared = tally_of(reader)->shared;
    enum status status = kind == CHANGE_DELETE
                             ? STATUS_OK
                             : credit_check(shared, &shared->puts, size + READER_EVICTION_ROOM);

    *limit = shared_puts_limit(shared);
    return status;
}

static bool admit_eviction(struct change_reader *reader, uint64_t size)
{
    (void)reader, (void)size;
    return true;
}

static bool step(struct change_reader *reader, uint64_t now_ns)
{
    struct tally *tally = tally_of(reader);
    struct change_queue *queue = tally->shared->changes;
    uint64_t fresh = change_queue_bytes(queue) - tally->shown_bytes;
    /* A write may be waiting for the queue's room, or for its pins. */
    bool more = queue->pins_dropped != queue->pins_made ||
                queue->head - cursor_position(reader->cursor) > queue->capacity / 8;

    change_queue_skip(queue, reader->cursor);
    if (fresh >= queue->capacity || now_ns >= tally->show_ns) {
        tally->shown_bytes += fresh;
        tally->show_ns = now_ns + NS_PER_S;
        credit_show_size(tally->shared);
        if (fresh > 0)
            shared_wake_writer(tally->shared);
    }
    return more;
}

/* Keys also expire while nothing is written. */
static uint64_t next_step_ns(const struct change_reader *reader)
{
    const struct tally *tally = tally_of(reader);

    return SHARED_GET(tally->shared, keys) > 0 ||
                   tally->shown_bytes != change_queue_bytes(tally->shared->changes)
               ? tally->show_ns
               : NEVER;
}

enum status tally_open(struct tally *tally, struct partition *partition,
                       struct journal_shared *shared, size_t buffer_size, struct error *err)
{
    static const struct change_reader_ops ops = {admit, admit_eviction, step, next_step_ns, NULL};

    *tally = (struct tally){.reader = {.ops = &ops, .cursor = &shared->changes_feed.cursor},
                            .partition = partition,
                            .shared = shared};
    if (partition_add_reader(partition, &tally->reader, MIN(buffer_size, (size_t)MOST_BUFFER),
                             err) != STATUS_OK) {
        tally->reader.ops = NULL;
        return err->status;
    }
    shared->changes = partition_changes(partition);
    credit_show_size(shared);
    return STATUS_OK;
}

void tally_close(struct tally *tally)
{
    if (tally->reader.ops)
        partition_remove_reader(tally->partition, &tally->reader);
    tally->reader.ops = NULL;
}
