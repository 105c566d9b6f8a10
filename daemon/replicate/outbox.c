/* Keeps a worker's entries for other members, in order, until all have acknowledged them. */
#include <stdlib.h>

#include "daemon/partition/unsettled.h"
#include "daemon/replicate/private.h"

enum {
    RING_SIZE = 2 << 20,
    LARGEST_ENTRY = sizeof(struct entry) + SLOT_MOST_COPIES * sizeof(struct send) + WIRE_MAX_KEY +
                    STORE_MAX_SMALL,
    MOST_LARGE_BYTES = 64 << 20
};

bool outbox_open(struct outbox *outbox)
{
    outbox->ring = malloc(RING_SIZE);
    return outbox->ring != NULL;
}

static struct entry *entry_at(const struct outbox *outbox, uint64_t position)
{
    return (struct entry *)(void *)(outbox->ring + position % RING_SIZE);
}

/* An entry does not wrap, so none starts this close to the ring's end. */
static uint64_t past_gap(uint64_t position)
{
    uint64_t left = RING_SIZE - position % RING_SIZE;

    return left < LARGEST_ENTRY ? position + left : position;
}

struct entry *outbox_next(const struct outbox *outbox, uint64_t *position)
{
    if (*position == outbox->head)
        return NULL;

    struct entry *entry = entry_at(outbox, *position);
    *position = past_gap(*position + entry->size);
    return entry;
}

bool outbox_has_room(const struct outbox *outbox, enum outbox_use use, uint64_t value_size)
{
    uint64_t eighths = use == OUTBOX_FOR_CLIENT ? 5 : use == OUTBOX_FOR_NODE ? 6 : 7;

    _Static_assert(RING_SIZE / 8 * 7 / sizeof(struct entry) < UNSETTLED_CHANGES,
                   "the table of unsettled keys never forgets a change that is in the outbox");
    return outbox->head - outbox->tail < RING_SIZE / 8 * eighths &&
           (value_size <= STORE_MAX_SMALL || outbox->large_bytes == 0 ||
            outbox->large_bytes + value_size <= MOST_LARGE_BYTES);
}

bool outbox_is_roomy(const struct outbox *outbox)
{
    return outbox->head - outbox->tail < RING_SIZE / 8 * 3 &&
           outbox->large_bytes < MOST_LARGE_BYTES / 8;
}

static uint64_t weight_of(const struct entry *entry)
{
    return entry->size + (entry->item.extent ? entry->item.size : 0);
}

static bool is_lesson(const struct entry *entry)
{
    return entry->code == OP_COPY_PUT && !entry->holds_replies;
}

uint64_t outbox_add(struct replicator *replicator, const struct entry *what, const uint8_t *to,
                    uint8_t count)
{
    struct outbox *outbox = &replicator->outbox;
    struct entry *entry = entry_at(outbox, outbox->head);
    uint8_t *at = (uint8_t *)(entry->sends + count);

    ASSERT_CHECKED(outbox->head + 2 * (uint64_t)LARGEST_ENTRY - outbox->tail <= RING_SIZE);
    *entry = *what;
    entry->serial = ++outbox->serial;
    entry->disk_mark = partition_disk_mark(replicator->partition);
    entry->made_ns = replicator->worker->now_ns;
    entry->epoch = replicator->lead.epoch;
    entry->send_count = entry->waiting = count;
    entry->answers = outbox->is_answering;
    entry->key.data = at;
    copy_small(at, what->key.data, what->key.size);
    at += what->key.size;
    if (what->code != OP_COPY_PUT || count == 0) {
        entry->item.extent = NULL;
        entry->item.size = 0;
    }
    if (entry->item.extent) {
        partition_pin(replicator->partition, entry->item.extent);
        outbox->large_bytes += entry->item.size;
    } else {
        copy_small(at, what->item.value, entry->item.size);
        entry->item.value = at;
        at += entry->item.size;
    }
    entry->size = (uint32_t)ROUND_UP((size_t)(at - (uint8_t *)entry), _Alignof(struct entry));
    outbox->lesson_bytes += is_lesson(entry) ? weight_of(entry) : 0;
    outbox->head = past_gap(outbox->head + entry->size);

    for (struct send *send = entry->sends; send < entry->sends + count; send++) {
        send->entry = entry;
        send->member = *to++;
        stream_add(replicator->streams[send->member], send);
    }
    return entry->serial;
}

static void release(struct replicator *replicator, struct entry *entry)
{
    struct outbox *outbox = &replicator->outbox;

    outbox->lesson_bytes -= is_lesson(entry) ? weight_of(entry) : 0;
    if (UNLIKELY(entry->item.extent)) {
        outbox->large_bytes -= entry->item.size;
        partition_unpin(replicator->partition, entry->item.extent);
        free(entry->pieces);
    }
}

void outbox_close(struct replicator *replicator)
{
    struct outbox *outbox = &replicator->outbox;

    for (struct entry *entry; (entry = outbox_next(outbox, &outbox->tail));)
        release(replicator, entry);
    free(outbox->ring);
}

static bool is_still_led(const struct replicator *replicator, const struct entry *entry)
{
    const struct holding *holding = &replicator->holdings[entry->slot];

    return holding->role == ROLE_PRIMARY && entry->epoch >= holding->term;
}

static bool is_wanted(const struct replicator *replicator, const struct send *send)
{
    const struct entry *entry = send->entry;
    const struct holding *holding = &replicator->holdings[entry->slot];

    if (entry->code == OP_DOUBT)
        return holding->role == ROLE_BACKUP && entry->epoch >= holding->term &&
               map_of(replicator)->slots[entry->slot].copies[0].state == COPY_IN_SYNC;
    if (entry->code == OP_COPY_END) {
        for (uint32_t slot = 0; slot <= replicator->lead.slot_mask; slot++)
            if (replicator->holdings[slot].lesson == LESSON_COPYING &&
                replicator->holdings[slot].learner == send->member)
                return true;
        return false;
    }
    return is_still_led(replicator, entry) &&
           memchr(holding->others, send->member, holding->followers) &&
           entry->epoch >=
               slot_copy_of(&map_of(replicator)->slots[entry->slot], send->member)->since;
}

/* The sends that an entry's replies still wait for. */
static uint32_t count_awaited(const struct entry *entry)
{
    const struct send *last = entry->sends + entry->send_count - 1;

    return (uint32_t)entry->waiting - (entry->outruns_learner && last->state != SEND_DONE);
}

void outbox_review(struct replicator *replicator)
{
    uint64_t position = replicator->outbox.tail;
    uint64_t first_lost = 0;

    for (struct entry *entry; (entry = outbox_next(&replicator->outbox, &position));) {
        uint32_t awaited = count_awaited(entry);

        for (struct send *send = entry->sends; send < entry->sends + entry->send_count; send++)
            if (send->state != SEND_DONE && !is_wanted(replicator, send))
                stream_cancel(replicator->streams[send->member], send);
        /*
         * A change whose send was given up must not be acknowledged if the slot's next primary may
         * lack it, or if it is now at fewer than cluster.min_copies.
         */
        if (first_lost == 0 && entry->holds_replies && count_awaited(entry) != awaited &&
            (!is_still_led(replicator, entry) || replicator->holdings[entry->slot].is_short))
            first_lost = entry->serial;
    }
    if (first_lost != 0)
        worker_abandon_replies(replicator->worker, first_lost);
}

bool outbox_step(struct replicator *replicator)
{
    struct outbox *outbox = &replicator->outbox;

    if (LIKELY(outbox->tail == outbox->head))
        return false;

    uint64_t before = outbox->tail + outbox->unsettled;
    uint64_t on_disk = partition_disk_settled(replicator->partition);
    uint64_t position = outbox->unsettled;

    for (const struct entry *entry; (entry = outbox_next(outbox, &position));) {
        if (entry->holds_replies && (count_awaited(entry) > 0 || entry->disk_mark > on_disk))
            break;
        outbox->unsettled = position;
        replicator->lead.settled = MIN(entry->serial, replicator->lead.mark);
    }
    for (position = outbox->tail; position != outbox->unsettled; outbox->tail = position) {
        struct entry *entry = outbox_next(outbox, &position);

        if (entry->waiting > 0)
            break;
        release(replicator, entry);
    }
    /* An outbox that is mostly empty then stays in the same few cache lines. */
    if (outbox->tail == outbox->head && outbox->head % RING_SIZE != 0)
        outbox->head = outbox->unsettled = outbox->tail = ROUND_UP(outbox->head, RING_SIZE);
    return outbox->tail + outbox->unsettled != before;
}
