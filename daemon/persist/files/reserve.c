#include "daemon/persist/files/reserve.h"

#include <errno.h>

#include "proto/base/clock.h"

enum {
    MANIFEST_ROOM = 64 << 10, /* always left free: the manifest is written without asking */
    REMOVALS_ROOM = 64 << 10, /* beyond what the claims give */
    LEAST_EXCESS = 64 << 10
};

#define EXCESS_NS NS_PER_S
#define HAS_TURN UINT64_MAX

static uint64_t less(uint64_t from, uint64_t amount)
{
    return from - MIN(from, amount);
}

static struct claim all_claims(const struct reserve *reserve)
{
    struct claim all = {0};

    for (uint32_t i = 0; i < reserve->workers; i++) {
        const struct claim *claim = &reserve->shares[i].claim;

        all.snapshot =
            reserve->for_save ? all.snapshot + claim->snapshot : MAX(all.snapshot, claim->snapshot);
        all.twice += claim->twice;
        all.removals += claim->removals;
        all.lent += claim->lent;
        all.owed += claim->owed;
    }
    return all;
}

/* What a use must leave, beside MANIFEST_ROOM. */
static uint64_t kept_from(const struct reserve *reserve, enum reserve_use use)
{
    struct claim all = all_claims(reserve);
    uint64_t kept = less(all.snapshot, all.lent) + all.twice + all.owed + MANIFEST_ROOM;

    if (use != FOR_PUTS)
        return use == FOR_REMOVALS ? kept : all.owed;
    /* A save that is larger than the files that it replaces must leave room for the next one. */
    if (reserve->for_save)
        kept += less(all.snapshot, reserve->saved_bytes);
    return kept + all.removals + REMOVALS_ROOM;
}

/* What the file should hold. A snapshot that is being written may grow into the rest. */
static uint64_t goal(const struct reserve *reserve)
{
    struct claim all = all_claims(reserve);

    return all.lent > 0 ? less(all.snapshot, all.lent) : kept_from(reserve, FOR_PUTS);
}

/* All that kvd could get: the free room, and the file's. */
static int measure(struct reserve *reserve, uint64_t *room)
{
    uint64_t free_bytes = 0;
    int result = reserve->disk->free_bytes(reserve->disk, &free_bytes);

    *room = less(MIN(free_bytes, UINT64_MAX / 2) + reserve->held, MANIFEST_ROOM);
    return result;
}

static void show_spare(struct reserve *reserve, uint64_t room)
{
    atomic_store_explicit(&reserve->spare, less(room, kept_from(reserve, FOR_PUTS)),
                          memory_order_relaxed);
}

static int release(struct reserve *reserve)
{
    struct disk *disk = reserve->disk;
    struct disk_file *file = reserve->file;
    int result = file ? 0 : disk->open(disk, RESERVE_NAME, DISK_UPDATE, &file);

    /* An earlier run's file is emptied, and not just removed: a backup may have linked it. */
    if (result == 0) {
        result = disk->truncate(file, 0);
        if (!reserve->file)
            disk->close(file);
    }
    if (result != 0 && result != ENOENT)
        return result;
    reserve->held = reserve->asked = 0;
    return 0;
}

/* Grows the file towards its goal, within `room`. */
static int hold(struct reserve *reserve, uint64_t room)
{
    struct disk *disk = reserve->disk;
    uint64_t size = MIN(goal(reserve), room);
    int result = 0;

    size -= size % DISK_ALIGNMENT;
    if (size <= reserve->asked)
        return 0;
    if (!reserve->file && (result = disk->open(disk, RESERVE_NAME, DISK_CREATE, &reserve->file))) {
        reserve->file = NULL;
        return result;
    }
    result = disk->allocate(reserve->file, reserve->asked, size - reserve->asked);
    if (result == 0)
        reserve->asked = size;

    /* One that failed may have taken a part, and one that succeeded may have taken nothing. */
    int measured = disk->footprint(reserve->file, &reserve->held);
    if (result == 0 && measured == 0)
        atomic_store(&reserve->only_a_sum, reserve->held < size);
    return measured != 0 ? measured : result;
}

/* For when the caller has what it came for. The next put will ask for the rest. */
static int hold_what_there_is(struct reserve *reserve, uint64_t room)
{
    int result = hold(reserve, room);

    show_spare(reserve, room);
    return disk_may_retry(result) ? 0 : result;
}

void reserve_close(struct reserve *reserve)
{
    if (reserve->file)
        reserve->disk->close(reserve->file);
    pthread_mutex_destroy(&reserve->lock);
}

int reserve_release(struct reserve *reserve)
{
    pthread_mutex_lock(&reserve->lock);
    int result = release(reserve);
    pthread_mutex_unlock(&reserve->lock);
    return result;
}

void reserve_set_claim(struct reserve *reserve, uint32_t worker, const struct claim *claim)
{
    pthread_mutex_lock(&reserve->lock);
    reserve->shares[worker].claim = *claim;
    pthread_mutex_unlock(&reserve->lock);
}

int reserve_review(struct reserve *reserve, uint64_t now_ns, bool *again)
{
    uint64_t room;
    int result = 0;

    pthread_mutex_lock(&reserve->lock);
    uint64_t needed = goal(reserve);

    /* The file can only shrink to nothing and grow again, and large puts make the claims swing. */
    *again = reserve->asked > needed + needed / 8 + LEAST_EXCESS;
    if (!*again)
        reserve->needed_ns = now_ns;
    else if (now_ns >= reserve->needed_ns + EXCESS_NS)
        result = release(reserve);
    if (result == 0)
        result = measure(reserve, &room);
    if (result == 0)
        result = hold_what_there_is(reserve, room);
    pthread_mutex_unlock(&reserve->lock);
    return result;
}

int reserve_measure(struct reserve *reserve, enum reserve_use use, uint64_t *size)
{
    pthread_mutex_lock(&reserve->lock);
    int result = measure(reserve, size);

    *size = less(*size, kept_from(reserve, use));
    pthread_mutex_unlock(&reserve->lock);
    return result;
}

static int allocate(struct reserve *reserve, const struct reserve_request *request)
{
    return request->size == 0
               ? 0
               : reserve->disk->allocate(request->file, request->offset, request->size);
}

/* The request's claim is in place, and `left` is the room that will remain. */
static int take(struct reserve *reserve, const struct reserve_request *request, uint64_t left)
{
    int result = 0;

    if (reserve->held > left ||
        (request->claim.lent > 0 && request->use == FOR_WAY_OUT && reserve->asked > goal(reserve)))
        result = release(reserve);
    /* A quota does not show in the free room, so a put needs the reserve to be really there. */
    if (result == 0 && request->use == FOR_PUTS)
        result = hold(reserve, left);
    if (result == 0)
        result = allocate(reserve, request);
    if (disk_may_retry(result) && request->use != FOR_PUTS && (result = release(reserve)) == 0)
        result = allocate(reserve, request);
    return result != 0 ? result : hold_what_there_is(reserve, left);
}

int reserve_take(struct reserve *reserve, struct reserve_request *request)
{
    struct claim *claim = &reserve->shares[request->worker].claim;
    uint64_t room;

    pthread_mutex_lock(&reserve->lock);
    struct claim before = *claim;
    uint64_t kept_before = kept_from(reserve, FOR_PUTS);
    int result = measure(reserve, &room);

    *claim = request->claim;
    uint64_t needed = request->size + kept_from(reserve, request->use);
    if (result == 0)
        result = needed > room ? ENOSPC : take(reserve, request, room - request->size);
    if (result != 0) {
        request->lacking = MAX(less(needed, kept_before), 1U);
        *claim = before;
        show_spare(reserve, room);
    } else if (atomic_load(&reserve->only_a_sum)) {
        claim->owed += request->size;
    }
    pthread_mutex_unlock(&reserve->lock);
    return result;
}

bool reserve_begin_turn(struct reserve *reserve, uint32_t worker)
{
    struct reserve_share *own = &reserve->shares[worker];
    uint64_t running = 0;
    bool is_next = true;

    pthread_mutex_lock(&reserve->lock);
    if (own->ticket == 0)
        own->ticket = ++reserve->tickets;
    for (uint32_t i = 0; i < reserve->workers; i++) {
        const struct reserve_share *other = &reserve->shares[i];

        if (other->ticket == HAS_TURN)
            running += other->claim.snapshot;
        is_next &= other->ticket == 0 || other->ticket >= own->ticket;
    }

    /* Beside others, it must leave as much again for the writes that go on meanwhile. */
    uint64_t spare = atomic_load_explicit(&reserve->spare, memory_order_relaxed);
    bool begins = (is_next && running == 0) || spare / 2 > running + own->claim.snapshot;
    if (begins)
        own->ticket = HAS_TURN;
    pthread_mutex_unlock(&reserve->lock);
    return begins;
}

void reserve_end_turn(struct reserve *reserve, uint32_t worker)
{
    pthread_mutex_lock(&reserve->lock);
    reserve->shares[worker].ticket = 0;
    pthread_mutex_unlock(&reserve->lock);
}
