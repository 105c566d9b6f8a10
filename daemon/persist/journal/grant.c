/* The writer's side of the disk's room: its worker's claim on the reserve, and its credit. */
#include <errno.h>

#include "daemon/base/log.h"
#include "daemon/persist/journal/writer.h"
#include "proto/base/clock.h"

enum {
    LEAST_AHEAD = 64 << 10,
    REMOVALS_AHEAD = 16 << 10,
    REMOVALS_PER_KEY = 2,          /* bytes. A compaction then frees more for the next deletes */
    FILE_ROOM = 2 * DISK_ALIGNMENT /* for headers, and the ends of blocks */
};

uint64_t grant_end(const struct journal_writer *writer, uint64_t journal_size)
{
    return journal_size + SHARED_GET(&writer->shared->removals, granted) -
           writer->shared->changes_feed.taken_bytes;
}

/* Where puts may go, or where removals have gone if that is further. */
static uint64_t puts_end(const struct journal_shared *shared)
{
    uint64_t shown = change_queue_shown_bytes(shared->changes);

    return MAX(SHARED_GET(&shared->puts, granted), shown);
}

/* Where no room is set aside, the disk knows nothing of credit, or of what is still in a buffer. */
static uint64_t owed_bytes(const struct journal_writer *writer)
{
    const struct appender *journal = &writer->journal;
    const struct appender *snapshot = &writer->snapshot;
    uint64_t written = journal->base + journal->written;

    if (!atomic_load(&writer->reserve->only_a_sum))
        return 0;
    return writer->allocated - MIN(writer->allocated, written) + snapshot->filled -
           snapshot->written;
}

/*
 * No change adds more to a snapshot than its own size, so a bound that held once still holds with
 * the credit since then added. The claim is the lowest of these bounds. It then never rises without
 * a grant, which has found the room for it.
 */
struct claim grant_claim(struct journal_writer *writer)
{
    const struct journal_shared *shared = writer->shared;
    uint64_t base = SHARED_GET(shared, snapshot_base); /* before the bytes that go with it */
    uint64_t end = puts_end(shared);
    uint64_t bound = MIN(base + end, SHARED_GET(shared, stored_base) + end);

    writer->snapshot_bound = MIN(writer->snapshot_bound, bound);

    struct claim claim = {.snapshot = writer->snapshot_bound + FILE_ROOM};
    if (shared->at_stop)
        return claim;

    /* Only the files before the open journal go, so what that holds may be in both. */
    claim.twice =
        FILE_ROOM +
        grant_end(writer, writer->files.closed != 0 ? appender_size(&writer->journal) : 0);
    claim.removals = SHARED_GET(shared, keys) * REMOVALS_PER_KEY;
    claim.owed = owed_bytes(writer);
    if (writer->snapshot.file)
        claim.lent = MAX(writer->snapshot_room, appender_size(&writer->snapshot));
    return claim;
}

static void refuse_puts(struct journal_writer *writer, uint64_t from, const char *why)
{
    struct journal_shared *shared = writer->shared;
    uint64_t refused = SHARED_GET(&shared->puts, refused);

    if (refused == CREDIT_NO_REFUSAL)
        log_warning("writes fail until there is room: %s", why);
    SHARED_SET(&shared->puts, refused, MIN(from, refused));
    counter_set(&shared->counters->storage_full, 1);
    shared_wake_worker(shared);
}

void grant_refuse_all(struct journal_writer *writer, const char *why)
{
    writer->lacking_bytes = 0;
    writer->review_ns = 0;
    SHARED_SET(&writer->shared->removals, refused, 0);
    refuse_puts(writer, 0, why);
}

static void end_refusal(struct journal_writer *writer)
{
    struct journal_shared *shared = writer->shared;

    if (SHARED_GET(&shared->puts, refused) != CREDIT_NO_REFUSAL)
        log_info("%s has room again, and writes go on", writer->directory->disk->path);
    SHARED_SET(&shared->puts, refused, CREDIT_NO_REFUSAL);
    counter_set(&shared->counters->storage_full, 0);
    writer->lacking_bytes = 0;
    shared_wake_worker(shared);
}

/* Raises the credit for this use to `target`. */
static int raise_credit(struct journal_writer *writer, enum reserve_use use, uint64_t target,
                        uint64_t *lacking)
{
    struct journal_shared *shared = writer->shared;
    struct reserve_request request = {.use = use,
                                      .worker = shared->worker,
                                      .claim = grant_claim(writer),
                                      .file = writer->journal.file,
                                      .offset = writer->allocated};
    uint64_t credit = SHARED_GET(&shared->removals, granted);
    uint64_t more = MAX(target, credit) - credit;
    uint64_t growth = use == FOR_PUTS ? target - MIN(target, puts_end(shared)) : 0;

    request.claim.snapshot += growth;
    if (!shared->at_stop) {
        uint64_t end = grant_end(writer, appender_size(&writer->journal)) + more + WRITER_NOTE_ROOM;

        request.claim.twice += more;
        request.size = end - MIN(end, writer->allocated);
    }

    int result = reserve_take(writer->reserve, &request);
    *lacking = request.lacking;
    if (result != 0)
        return result;
    writer->snapshot_bound += growth;
    writer->allocated += request.size;
    writer->claimed = request.claim;
    writer->claimed.owed = owed_bytes(writer);
    SHARED_SET(&shared->removals, granted, credit + more);
    if (use == FOR_PUTS)
        SHARED_SET(&shared->puts, granted, target);
    shared_wake_worker(shared);
    return 0;
}

/* The same for `needed` at least, and as much of `ahead` beyond it as the disk has. */
static int raise_with_ahead(struct journal_writer *writer, enum reserve_use use, uint64_t needed,
                            uint64_t ahead, uint64_t *lacking)
{
    for (;; ahead = ahead > DISK_ALIGNMENT ? ahead / 4 : 0) {
        int result = raise_credit(writer, use, needed + ahead, lacking);

        if (result != ENOSPC || ahead == 0)
            return result;
    }
}

static enum status explain(const struct journal_writer *writer, int result, struct error *err)
{
    const struct disk *disk = writer->directory->disk;

    if (result != ENOSPC)
        return disk_check(disk, result, "set room aside in", "", err);
    return FAIL(err, STATUS_STORAGE,
                "the disk of %s is full, but for the room that kvd keeps back to %s; delete keys, "
                "or make room on that disk",
                disk->path, writer->shared->at_stop ? "save its keys" : "compact its files");
}

/* Raises the credit for puts to `needed`, unless that is 0, and to `liked` on a roomy disk. */
static enum status grant_puts(struct journal_writer *writer, uint64_t needed, uint64_t liked,
                              struct error *err)
{
    struct credit *puts = &writer->shared->puts;
    uint64_t shown = change_queue_shown_bytes(writer->shared->changes);
    uint64_t least = MAX(needed, SHARED_GET(puts, granted) + 1);
    uint64_t lacking;

    if (needed == 0 && liked < least)
        return STATUS_OK;

    int result = raise_with_ahead(writer, FOR_PUTS, least, liked - MIN(liked, least), &lacking);
    enum status status = explain(writer, result, err);

    if (status == STATUS_STORAGE && needed != 0) {
        refuse_puts(writer, least, err->text);
        writer->lacking_bytes = lacking;
        writer->refused_at = shown;
    }
    /* A large write stays refused until it fits, or smaller ones show that writes go on. */
    if (status == STATUS_OK &&
        (SHARED_GET(puts, granted) >= SHARED_GET(puts, refused) || shown > writer->refused_at))
        end_refusal(writer);
    return status == STATUS_STORAGE ? STATUS_OK : status;
}

/*
 * Credit that has not been written yet takes its room several times over, so the directory's bound
 * needs a limit on it. No more is given while the changes that wait reach beyond this.
 */
static uint64_t backlog_limit(const struct journal_writer *writer)
{
    const struct journal_shared *shared = writer->shared;

    return shared->at_stop ? UINT64_MAX : shared->changes_feed.taken_bytes + writer->most_ahead;
}

static enum status serve_puts(struct journal_writer *writer, struct error *err)
{
    struct journal_shared *shared = writer->shared;

    if (change_queue_shown_bytes(shared->changes) > backlog_limit(writer))
        return STATUS_OK;

    uint64_t wanted = atomic_exchange(&shared->puts.wanted, 0);
    uint64_t shown = change_queue_shown_bytes(shared->changes);
    uint64_t credit = SHARED_GET(&shared->puts, granted);

    /* The more that has been written, the further ahead: an idle store holds little room. */
    uint64_t ahead =
        MIN(MIN(MAX(shown, (uint64_t)LEAST_AHEAD), writer->most_ahead), shared_spare(shared) / 16);
    uint64_t liked = MIN(shown + ahead, backlog_limit(writer));

    if (wanted > credit)
        return grant_puts(writer, wanted, liked, err);
    if (wanted != 0) /* the worker shows only its least need, and may be waiting for more */
        shared_wake_worker(shared);

    /* Without this much no put fits, and the disk counts as full before anyone has asked. */
    uint64_t least = shown + READER_EVICTION_ROOM + CHANGE_MAX_SIZE;
    if (credit < least && SHARED_GET(&shared->puts, refused) > least)
        return grant_puts(writer, least, liked, err);
    if (credit < least || credit + ahead / 4 >= liked)
        return STATUS_OK;
    return grant_puts(writer, 0, liked, err);
}

/*
 * Removals go on where puts cannot. When their own room is used up, a compaction makes more. If
 * none fits, as on a disk that was full before kvd had a reserve, they take all that there is.
 */
static enum status serve_removals(struct journal_writer *writer, struct error *err)
{
    struct journal_shared *shared = writer->shared;
    uint64_t wanted = atomic_exchange(&shared->removals.wanted, 0);
    uint64_t lacking;

    if (wanted == 0)
        return STATUS_OK;
    if (wanted <= SHARED_GET(&shared->removals, granted)) {
        shared_wake_worker(shared);
        return STATUS_OK;
    }

    int result = raise_with_ahead(writer, FOR_REMOVALS, wanted,
                                  REMOVALS_AHEAD + writer->claimed.removals / 8, &lacking);
    if (disk_may_retry(result) && writer->compacted_for_removals)
        result = raise_with_ahead(writer, FOR_WAY_OUT, wanted, DISK_ALIGNMENT, &lacking);

    if (disk_may_retry(result) && !writer->compacted_for_removals) {
        /* The end of a compaction wakes the worker, which then asks again. */
        if (!atomic_exchange(&shared->must_compact, true))
            shared_wake_worker(shared);
        return STATUS_OK;
    }
    writer->compacted_for_removals = false;
    if (!disk_may_retry(result))
        return explain(writer, result, err);
    SHARED_SET(&shared->removals, refused, wanted);
    writer->review_ns = MIN(writer->review_ns, writer->now_ns() + WRITER_RETRY_NS);
    shared_wake_worker(shared);
    return STATUS_OK;
}

static bool refuses(const struct journal_shared *shared)
{
    return SHARED_GET(&shared->puts, refused) != CREDIT_NO_REFUSAL ||
           SHARED_GET(&shared->removals, refused) != CREDIT_NO_REFUSAL;
}

enum status grant_review(struct journal_writer *writer, uint64_t now_ns, struct error *err)
{
    struct journal_shared *shared = writer->shared;
    bool again;

    writer->claimed = grant_claim(writer);
    reserve_set_claim(writer->reserve, shared->worker, &writer->claimed);

    int result = reserve_review(writer->reserve, now_ns, &again);
    if (result != 0 && !disk_may_retry(result))
        return explain(writer, result, err);

    /* The next removal tries its luck anew. */
    if (atomic_exchange(&shared->removals.refused, CREDIT_NO_REFUSAL) != CREDIT_NO_REFUSAL)
        shared_wake_worker(shared);
    if (refuses(shared) && atomic_load(&writer->reserve->spare) >= writer->lacking_bytes)
        end_refusal(writer);
    again |= refuses(shared) || shared->watches_room;
    writer->review_ns = again ? now_ns + WRITER_RETRY_NS : NEVER;
    return STATUS_OK;
}

enum status grant_step(struct journal_writer *writer, uint64_t now_ns, struct error *err)
{
    enum status status =
        now_ns >= writer->review_ns ? grant_review(writer, now_ns, err) : STATUS_OK;

    if (status == STATUS_OK)
        status = serve_puts(writer, err);
    if (status == STATUS_OK)
        status = serve_removals(writer, err);

    counter_set(&writer->shared->counters->storage_available, shared_spare(writer->shared));

    /* Other workers may be short of the room that this one no longer needs. */
    struct claim claim = grant_claim(writer);
    uint64_t needed = claim.snapshot + claim.twice + claim.owed;
    uint64_t claimed = writer->claimed.snapshot + writer->claimed.twice + writer->claimed.owed;

    if (claimed > needed + shared_spare(writer->shared) + LEAST_AHEAD)
        writer->review_ns = now_ns;
    else if (claimed != needed || refuses(writer->shared))
        writer->review_ns = MIN(writer->review_ns, now_ns + WRITER_RETRY_NS);
    return status;
}
