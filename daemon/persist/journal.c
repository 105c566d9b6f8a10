#include "daemon/persist/journal_state.h"

#include "proto/base/clock.h"

/* With "second": how old a change gets before its sync starts, and before writers must wait. */
#define SYNC_AFTER_NS (250 * NS_PER_MS)
#define MAX_LAG_NS NS_PER_S

/* Kept back from writes, so that a write that was let in can evict to make its room. */
enum { EVICTION_ROOM = 16 << 10 };

enum { WAKES_PER_RING = 8 };

static uint64_t lag_ns(const struct journal *journal)
{
    if (journal->asked && CHANNEL_GET(journal->channel, durable) < journal->asked_head)
        return journal->now_ns - journal->asked_since_ns;
    return journal->waiting ? journal->now_ns - journal->waiting_since_ns : 0;
}

static void wake_writer(struct journal *journal)
{
    struct journal_queue *queue = &journal->channel->changes;

    queue_show(queue);
    journal->woken_bytes = queue_bytes(queue);
    journal->woken_pins = queue->pins_made;
    channel_wake_writer(journal->channel);
}

/* Whether the disk has room set aside for `size` more bytes. If not, asks for it. */
static enum status check_credit(struct journal *journal, uint64_t size)
{
    struct journal_channel *channel = journal->channel;
    uint64_t end = queue_bytes(&channel->changes) + size;

    if (end >= CHANNEL_GET(channel, refused_credit))
        return STATUS_STORAGE;
    if (end <= CHANNEL_GET(channel, credit))
        return STATUS_OK;

    /* The least that anyone waits for goes first: a larger wish must not starve it. */
    uint64_t wanted = CHANNEL_GET(channel, wanted_credit);
    if (wanted == 0 || end < wanted) {
        CHANNEL_SET(channel, wanted_credit, end);
        wake_writer(journal);
    }
    return STATUS_AGAIN;
}

static enum status reserve_slowly(struct journal *journal, size_t record_size, size_t value_size)
{
    struct journal_channel *channel = journal->channel;
    struct journal_queue *queue = &channel->changes;
    uint64_t size = record_size + record_data_bytes(value_size);
    uint64_t ring_end = queue_end(queue) - EVICTION_ROOM;
    uint64_t limit = compaction_limit(&journal->compaction);
    enum status status = check_credit(journal, size + EVICTION_ROOM);

    journal->reserved = 0;
    if (status != STATUS_OK)
        return status;
    if (queue->head + record_size > ring_end || queue_bytes(queue) >= limit ||
        lag_ns(journal) > MAX_LAG_NS ||
        (value_size > STORE_MAX_SMALL && !queue_may_pin(queue, value_size)))
        return STATUS_AGAIN;

    limit = MIN(limit, CHANNEL_GET(channel, credit) - EVICTION_ROOM);
    journal->open_until = MIN(ring_end, limit - queue->data_bytes);
    journal->reserved = size;
    return STATUS_OK;
}

enum status journal_reserve(struct journal *journal, size_t key_size, size_t value_size)
{
    size_t size = RECORD_MAX_OVERHEAD + key_size;

    if (UNLIKELY(value_size > STORE_MAX_SMALL))
        return reserve_slowly(journal, size, value_size);
    size += value_size;
    if (UNLIKELY(journal->channel->changes.head + size > journal->open_until))
        return reserve_slowly(journal, size, value_size);
    journal->reserved = size;
    return STATUS_OK;
}

void journal_put(struct journal *journal, struct bytes key, const struct item *item)
{
    queue_add_value(&journal->channel->changes, key, item);
    journal->reserved = 0;
    if (UNLIKELY(item->extent))
        journal->open_until = 0;
}

void journal_touch(struct journal *journal, struct bytes key, const struct item *item)
{
    queue_add(&journal->channel->changes, RECORD_TOUCH, key, item);
    journal->reserved = 0;
}

static void add_delete(struct journal *journal, struct bytes key)
{
    queue_add(&journal->channel->changes, RECORD_DELETE, key, &(struct item){0});
}

void journal_delete(struct journal *journal, struct bytes key)
{
    add_delete(journal, key);
    journal->reserved = 0;
}

bool journal_evict(struct journal *journal, struct bytes key)
{
    struct journal_queue *queue = &journal->channel->changes;
    size_t size = RECORD_HEAD_SIZE + key.size;

    if (queue->head + size + MIN(journal->reserved, RECORD_MAX_CHANGE) > queue_end(queue) ||
        check_credit(journal, size + journal->reserved) != STATUS_OK)
        return false;
    add_delete(journal, key);
    return true;
}

uint64_t journal_mark(const struct journal *journal)
{
    return journal->channel->always ? journal->channel->changes.head : 0;
}

uint64_t journal_durable(const struct journal *journal)
{
    return journal->channel->always ? CHANNEL_GET(journal->channel, durable) : 0;
}

static void show_changes(struct journal *journal)
{
    struct journal_channel *channel = journal->channel;
    struct journal_queue *queue = &channel->changes;

    journal->shown_head = queue->head;
    if (!journal->waiting) {
        journal->waiting = true;
        journal->waiting_since_ns = journal->now_ns;
    }
    if (channel->always || queue->pins_made != journal->woken_pins ||
        queue_bytes(queue) - journal->woken_bytes >= queue->capacity / WAKES_PER_RING)
        wake_writer(journal);
}

static void follow_syncs(struct journal *journal)
{
    struct journal_channel *channel = journal->channel;
    uint64_t durable = CHANNEL_GET(channel, durable);

    if (durable >= journal->asked_head)
        journal->asked = false;
    if (durable == channel->changes.head)
        journal->waiting = false;
    if (journal->waiting && !journal->asked &&
        (channel->always || journal->now_ns - journal->waiting_since_ns >= SYNC_AFTER_NS)) {
        journal->asked = true;
        journal->asked_since_ns = journal->waiting_since_ns;
        journal->asked_head = channel->changes.head;
        journal->waiting = false;
        CHANNEL_SET(channel, sync_to, journal->asked_head);
        wake_writer(journal);
    }

    uint64_t lag = lag_ns(journal);
    if (lag > MAX_LAG_NS || CHANNEL_GET(channel, refused_credit) != CHANNEL_NO_REFUSAL)
        journal->open_until = 0;
    counter_set(&channel->counters->journal_lag_ms, lag / NS_PER_MS);
    counter_set(&channel->counters->journal_lag_bytes,
                queue_bytes(&channel->changes) - CHANNEL_GET(channel, durable_bytes));
}

bool journal_step(struct journal *journal, uint64_t now_ns)
{
    struct journal_queue *queue = &journal->channel->changes;
    uint64_t pins_dropped = queue->pins_dropped;

    journal->now_ns = now_ns;
    if (queue->head != journal->shown_head)
        show_changes(journal);
    if (journal->waiting || journal->asked)
        follow_syncs(journal);
    queue_drop_pins(queue);

    if (UNLIKELY(journal->compaction.running)) {
        /* A snapshot that ends now must find every change that it has seen in the queue. */
        queue_show(queue);
        journal->open_until = 0;
    }
    /* A dropped pin may be what a write waits for, so it earns another turn. */
    return compaction_step(&journal->compaction, now_ns) || queue->pins_dropped != pins_dropped;
}

uint64_t journal_next_step_ns(const struct journal *journal)
{
    uint64_t next_ns = compaction_next_step_ns(&journal->compaction);

    if (journal->channel->changes.head != journal->shown_head)
        return journal->now_ns;
    if (journal->asked) /* only to keep the lag figure true while the disk hangs */
        return MIN(next_ns, journal->now_ns + MAX_LAG_NS);
    if (journal->waiting)
        return MIN(next_ns, journal->waiting_since_ns + SYNC_AFTER_NS);
    return next_ns;
}
