#include "daemon/persist/journal/journal.h"

#include <stdlib.h>

#include "daemon/persist/journal/compaction.h"
#include "daemon/persist/journal/credit.h"
#include "proto/base/clock.h"

/* With "second": how old a change gets before its sync starts, and before writers must wait. */
#define SYNC_AFTER_NS (250 * NS_PER_MS)
#define MAX_LAG_NS NS_PER_S

enum { WAKES_PER_RING = 8, SNAPSHOT_BUFFER = 2 << 20 };

struct journal {
    _Alignas(CACHE_LINE) struct change_reader reader;
    struct partition *partition;
    struct journal_shared *shared;
    uint64_t shown_head;
    uint64_t woken_bytes;
    uint64_t woken_pins;
    uint64_t now_ns;

    /*
     * A change first waits until a sync is asked for, and then for that sync. The next sync is not
     * asked for before that one has ended.
     */
    bool waiting;
    bool asked;
    uint64_t hurried_to; /* someone waits for the sync of this head */
    uint64_t waiting_since_ns;
    uint64_t asked_since_ns; /* when the oldest of those asked for was made */
    uint64_t asked_head;

    struct compaction compaction;
};

static struct journal *journal_of(const struct change_reader *reader)
{
    return CONTAINER_OF(reader, struct journal, reader);
}

static uint64_t lag_ns(const struct journal *journal)
{
    if (journal->asked && SHARED_GET(journal->shared, durable) < journal->asked_head)
        return journal->now_ns - journal->asked_since_ns;
    return journal->waiting ? journal->now_ns - journal->waiting_since_ns : 0;
}

static void wake_writer(struct journal *journal)
{
    struct change_queue *queue = journal->shared->changes;

    change_queue_show(queue);
    journal->woken_bytes = change_queue_bytes(queue);
    journal->woken_pins = queue->pins_made;
    shared_wake_writer(journal->shared);
}

static enum status admit(struct change_reader *reader, enum change_kind kind, uint64_t size,
                         uint64_t *limit)
{
    struct journal *journal = journal_of(reader);
    struct journal_shared *shared = journal->shared;
    uint64_t bytes = change_queue_bytes(shared->changes);
    enum status status = kind == CHANGE_DELETE
                             ? credit_check(shared, &shared->removals, size)
                             : credit_check(shared, &shared->puts, size + READER_EVICTION_ROOM);

    if (status != STATUS_OK)
        return status;
    *limit = MAX(bytes, compaction_limit(&journal->compaction));
    /* A removal only helps a compaction that is behind. */
    if ((bytes == *limit && kind != CHANGE_DELETE) || lag_ns(journal) > MAX_LAG_NS)
        return STATUS_AGAIN;
    *limit = MIN(*limit, shared_puts_limit(shared));
    return STATUS_OK;
}

static bool admit_eviction(struct change_reader *reader, uint64_t size)
{
    struct journal_shared *shared = journal_of(reader)->shared;

    return credit_check(shared, &shared->removals, size) == STATUS_OK;
}

static void show_changes(struct journal *journal)
{
    struct journal_shared *shared = journal->shared;
    struct change_queue *queue = shared->changes;

    journal->shown_head = queue->head;
    if (!journal->waiting) {
        journal->waiting = true;
        journal->waiting_since_ns = journal->now_ns;
    }
    if (shared->always || queue->pins_made != journal->woken_pins ||
        change_queue_bytes(queue) - journal->woken_bytes >= queue->capacity / WAKES_PER_RING)
        wake_writer(journal);
}

static void follow_syncs(struct journal *journal)
{
    struct journal_shared *shared = journal->shared;
    uint64_t durable = SHARED_GET(shared, durable);

    if (durable >= journal->asked_head)
        journal->asked = false;
    if (durable == shared->changes->head)
        journal->waiting = false;
    if (journal->waiting && !journal->asked &&
        (shared->always || journal->hurried_to > durable ||
         journal->now_ns - journal->waiting_since_ns >= SYNC_AFTER_NS)) {
        journal->asked = true;
        journal->asked_since_ns = journal->waiting_since_ns;
        journal->asked_head = shared->changes->head;
        journal->waiting = false;
        SHARED_SET(shared, sync_to, journal->asked_head);
        wake_writer(journal);
    }

    uint64_t lag = lag_ns(journal);
    if (lag > MAX_LAG_NS || SHARED_GET(&shared->puts, refused) != CREDIT_NO_REFUSAL)
        partition_ask_readers_again(journal->partition);
    counter_set(&shared->counters->journal_lag_ms, lag / NS_PER_MS);
    counter_set(&shared->counters->journal_lag_bytes,
                change_queue_bytes(shared->changes) - SHARED_GET(shared, durable_bytes));
}

static bool step(struct change_reader *reader, uint64_t now_ns)
{
    struct journal *journal = journal_of(reader);
    struct change_queue *queue = journal->shared->changes;

    journal->now_ns = now_ns;
    if (queue->head != journal->shown_head)
        show_changes(journal);
    if (journal->waiting || journal->asked)
        follow_syncs(journal);

    if (UNLIKELY(journal->compaction.running)) {
        /* A snapshot that ends now must find every change that it has seen in the queue. */
        change_queue_show(queue);
        partition_ask_readers_again(journal->partition);
    }
    return compaction_step(&journal->compaction, now_ns);
}

static uint64_t next_step_ns(const struct change_reader *reader)
{
    const struct journal *journal = journal_of(reader);
    uint64_t next_ns = compaction_next_step_ns(&journal->compaction);

    if (journal->shared->changes->head != journal->shown_head)
        return journal->now_ns;
    if (journal->asked) /* only to keep the lag figure true while the disk hangs */
        return MIN(next_ns, journal->now_ns + MAX_LAG_NS);
    if (journal->waiting)
        return MIN(next_ns, journal->waiting_since_ns + SYNC_AFTER_NS);
    return next_ns;
}

static bool hurry(struct change_reader *reader, uint64_t position)
{
    struct journal *journal = journal_of(reader);

    journal->hurried_to = MAX(journal->hurried_to, position);
    return SHARED_GET(journal->shared, durable) >= position;
}

enum status journal_open(struct partition *partition, struct journal_shared *shared,
                         size_t buffer_size, uint64_t slack, struct journal **opened,
                         struct error *err)
{
    static const struct change_reader_ops ops = {admit, admit_eviction, step, next_step_ns, hurry};
    struct journal *journal = aligned_alloc(CACHE_LINE, sizeof *journal);

    if (!journal)
        return FAIL(err, STATUS_NO_MEMORY, "no memory for a journal; free some");
    *journal = (struct journal){.reader = {.ops = &ops,
                                           .cursor = &shared->changes_feed.cursor,
                                           .safe = shared->always ? &shared->durable : NULL},
                                .partition = partition,
                                .shared = shared,
                                .compaction = {.shared = shared, .slack = slack}};
    if (partition_open_scan(partition, &shared->snapshot, MIN(buffer_size, (size_t)SNAPSHOT_BUFFER),
                            err) != STATUS_OK ||
        partition_add_reader(partition, &journal->reader, buffer_size, err) != STATUS_OK) {
        change_queue_close(&shared->snapshot);
        free(journal);
        return err->status;
    }
    change_queue_follow(&shared->snapshot, &shared->snapshot_feed.cursor);
    shared->changes = partition_changes(partition);
    /* The writer's sizes and credit count from the start of the queue. */
    ASSERT(shared->changes->head == 0);
    credit_show_size(shared);
    *opened = journal;
    return STATUS_OK;
}

void journal_close(struct journal *journal)
{
    if (!journal)
        return;
    partition_remove_reader(journal->partition, &journal->reader);
    change_queue_close(&journal->shared->snapshot);
    free(journal);
}
