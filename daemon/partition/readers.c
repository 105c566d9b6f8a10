/* A partition's readers: their say before a change, its way into their queue, and their turns. */
#include <stdlib.h>

#include "daemon/partition/private.h"
#include "proto/base/clock.h"

#define EACH_READER(reader, partition)                                                             \
    for (struct change_reader * (reader) = (partition)->readers; (reader);                         \
         (reader) = (reader)->next)

static enum status open_unsettled(struct partition *partition, struct error *err)
{
    if (!partition->unsettled && !(partition->unsettled = calloc(1, sizeof *partition->unsettled)))
        return FAIL(err, STATUS_NO_MEMORY, "no memory for a worker's table of changes; free some");
    return STATUS_OK;
}

static void note_readers(struct partition *partition)
{
    partition->hot.has_readers = partition->readers != NULL;
    partition->hot.replies_wait = partition->hot.lead != NULL;
    EACH_READER (reader, partition)
        partition->hot.replies_wait |= reader->safe != NULL;
    if (!partition->hot.replies_wait) {
        free(partition->unsettled);
        partition->unsettled = NULL;
    }
    partition_ask_readers_again(partition);
}

enum status readers_note_change(struct partition *partition, struct error *err)
{
    note_readers(partition);
    return partition->hot.replies_wait ? open_unsettled(partition, err) : STATUS_OK;
}

enum status partition_add_reader(struct partition *partition, struct change_reader *reader,
                                 size_t capacity, struct error *err)
{
    if (reader->safe && open_unsettled(partition, err) != STATUS_OK)
        return err->status;
    if (!partition->readers &&
        change_queue_open(&partition->changes, partition->hot.store, capacity, err) != STATUS_OK) {
        note_readers(partition);
        return err->status;
    }
    change_queue_follow(&partition->changes, reader->cursor);
    reader->next = partition->readers;
    partition->readers = reader;
    note_readers(partition);
    return STATUS_OK;
}

void partition_remove_reader(struct partition *partition, struct change_reader *reader)
{
    struct change_reader **at = &partition->readers;

    while (*at != reader) {
        ASSERT(*at != NULL);
        at = &(*at)->next;
    }
    *at = reader->next;
    change_queue_unfollow(&partition->changes, reader->cursor);
    if (!partition->readers)
        change_queue_close(&partition->changes);
    note_readers(partition);
}

struct change_queue *partition_changes(struct partition *partition)
{
    return &partition->changes;
}

void partition_ask_readers_again(struct partition *partition)
{
    partition->open_until = 0;
}

enum status partition_open_scan(struct partition *partition, struct change_queue *queue,
                                size_t capacity, struct error *err)
{
    return change_queue_open(queue, partition->hot.store, capacity, err);
}

static enum status ask_readers(struct partition *partition, enum change_kind kind,
                               size_t queued_size, size_t value_size)
{
    const struct change_queue *queue = &partition->changes;
    uint64_t size = queued_size + change_parts_bytes(value_size);
    uint64_t open_until = change_queue_end(queue) - READER_EVICTION_ROOM;
    bool fits = queue->head + queued_size <= open_until &&
                (value_size <= STORE_MAX_SMALL || change_queue_may_pin(queue, value_size));

    partition->admitted = 0;
    EACH_READER (reader, partition) {
        uint64_t limit;
        enum status status = reader->ops->admit(reader, kind, size, &limit);

        if (status != STATUS_OK)
            return status;
        ASSERT(limit >= change_queue_bytes(queue));
        open_until = MIN(open_until, limit - queue->parts_bytes);
    }
    if (!fits)
        return STATUS_AGAIN;
    partition->open_until = open_until;
    partition->admitted = size;
    return STATUS_OK;
}

static enum status admit_small(struct partition *partition, enum change_kind kind, size_t size)
{
    if (UNLIKELY(partition->changes.head + size > partition->open_until))
        return ask_readers(partition, kind, size, 0);
    partition->admitted = size;
    return STATUS_OK;
}

enum status partition_admit(struct partition *partition, size_t key_size, size_t value_size)
{
    size_t size = CHANGE_MAX_OVERHEAD + key_size;

    if (UNLIKELY(value_size > STORE_MAX_SMALL))
        return ask_readers(partition, CHANGE_PUT, size, value_size);
    return admit_small(partition, CHANGE_PUT, size + value_size);
}

enum status readers_admit_removal(struct partition *partition, size_t key_size)
{
    return partition->readers ? admit_small(partition, CHANGE_DELETE, CHANGE_HEAD_SIZE + key_size)
                              : STATUS_OK;
}

static void note_changed(struct partition *partition, const struct lookup *lookup)
{
    if (partition->unsettled && !partition->hot.lead)
        unsettled_add(partition->unsettled, lookup->hash, partition->changes.head);
}

void partition_add_value(struct partition *partition, const struct lookup *lookup,
                         const struct item *item)
{
    ASSERT_CHECKED(partition->admitted > 0);
    change_queue_add_value(&partition->changes, lookup->key, item);
    note_changed(partition, lookup);
    partition->admitted = 0;
    /* A large value uses up the readers' limits without moving the head as far. */
    if (UNLIKELY(item->extent))
        partition_ask_readers_again(partition);
}

void readers_add_change(struct partition *partition, enum change_kind kind,
                        const struct lookup *lookup, const struct item *item)
{
    if (!partition->readers)
        return;
    ASSERT_CHECKED(partition->admitted > 0);
    change_queue_add(&partition->changes, kind, lookup->key, item);
    note_changed(partition, lookup);
    partition->admitted = 0;
}

bool readers_add_eviction(struct partition *partition, struct bytes key)
{
    struct change_queue *queue = &partition->changes;
    size_t size = CHANGE_HEAD_SIZE + key.size;

    if (!partition->readers)
        return true;
    if (queue->head + size + MIN(partition->admitted, CHANGE_MAX_SIZE) > change_queue_end(queue))
        return false;
    EACH_READER (reader, partition)
        if (!reader->ops->admit_eviction(reader, size + partition->admitted))
            return false;
    change_queue_add(queue, CHANGE_DELETE, key, &(struct item){0});
    if (partition->unsettled) {
        struct lookup lookup;

        store_prefetch_bucket(partition->hot.store, key, &lookup);
        note_changed(partition, &lookup);
    }
    return true;
}

bool readers_step(struct partition *partition, uint64_t now_ns)
{
    uint64_t pins_dropped = partition->changes.pins_dropped;

    change_queue_drop_pins(&partition->changes);
    /* A dropped pin may be what a write waits for, so it earns another turn. */
    bool more = partition->changes.pins_dropped != pins_dropped;
    EACH_READER (reader, partition)
        more |= reader->ops->step(reader, now_ns);
    return more;
}

uint64_t readers_next_step_ns(const struct partition *partition)
{
    uint64_t next_ns = NEVER;

    EACH_READER (reader, partition) {
        uint64_t due_ns = reader->ops->next_step_ns(reader);

        next_ns = MIN(next_ns, due_ns);
    }
    return next_ns;
}

uint64_t partition_mark(const struct partition *partition)
{
    if (partition->hot.lead)
        return partition->hot.lead->mark;
    return partition->hot.replies_wait ? partition->changes.head : 0;
}

uint64_t partition_mark_of(const struct partition *partition, const struct lookup *lookup,
                           uint64_t settled)
{
    return settled < partition_mark(partition)
               ? unsettled_find(partition->unsettled, lookup->hash, settled)
               : 0;
}

uint64_t partition_settled(const struct partition *partition)
{
    if (partition->hot.lead)
        return partition->hot.lead->settled;
    return partition->hot.replies_wait ? partition_disk_settled(partition) : 0;
}

uint64_t partition_disk_mark(const struct partition *partition)
{
    return partition->changes.head;
}

bool partition_hurry_disk(struct partition *partition, uint64_t mark)
{
    bool kept = true;

    EACH_READER (reader, partition)
        kept &= !reader->ops->hurry || reader->ops->hurry(reader, mark);
    return kept;
}

uint64_t partition_disk_settled(const struct partition *partition)
{
    uint64_t settled = partition->changes.head;

    EACH_READER (reader, partition) {
        uint64_t safe =
            reader->safe ? atomic_load_explicit(reader->safe, memory_order_acquire) : settled;

        settled = MIN(settled, safe);
    }
    return settled;
}
