#include "client/lib/api/slot_progress.h"

#include <stdlib.h>

#include "proto/wire/listing.h"

/*
 * Moves a clear on to the slot's next backup, in the order of the members. A copy that began after
 * the primary was cleared cannot have the deleted keys, and is passed over.
 */
static void find_backup(struct slot_progress *progress, const struct slot *slot)
{
    uint32_t next = UINT32_MAX;

    for (const struct slot_copy *copy = slot->copies + 1; copy < slot->copies + slot->count; copy++)
        if (copy->member >= progress->member && copy->since <= progress->holes_epoch)
            next = MIN(next, copy->member);
    if (next == UINT32_MAX) {
        slot_progress_finish(progress);
    } else if (next != progress->member) {
        progress->member = (uint16_t)next;
        progress->from = 0;
    }
}

bool slot_progress_follow(struct slot_progress *progress, const struct slot *slot, uint32_t epoch)
{
    struct slot_progress old = *progress;

    if (progress->stage == STAGE_DONE)
        return false;
    /* The new primary may have had keys that the old one lacked, and passed them on to any copy. */
    if (progress->term != slot->term && progress->holes_epoch != 0) {
        progress->stage = STAGE_PRIMARY;
        progress->from = progress->holes_epoch = 0;
    }
    progress->term = slot->term;
    if (progress->stage == STAGE_PRIMARY)
        progress->member = (uint16_t)slot_primary(slot);
    else if (epoch >= progress->holes_epoch)
        find_backup(progress, slot);
    return progress->term == old.term && progress->member == old.member &&
           progress->stage == old.stage;
}

bool slot_progress_is_ready(const struct slot_progress *progress, const struct slot *slot,
                            uint32_t epoch)
{
    if (progress->stage == STAGE_PRIMARY)
        return slot->copies[0].state == COPY_IN_SYNC;
    return progress->stage == STAGE_BACKUPS && epoch >= progress->holes_epoch;
}

bool slot_progress_covers(const struct slot_progress *progress, struct bytes key, uint64_t hash)
{
    uint64_t position = hash >> 32;

    for (uint32_t i = 0; i < progress->cut_count; i++) {
        const struct cut *cut = &progress->cuts[i];
        if (position < cut->end && listing_place(key, cut->seed) < cut->cursor)
            return true;
    }
    return position < progress->from;
}

static struct cut *find_cut(const struct slot_progress *progress, uint64_t end, uint64_t seed)
{
    for (uint32_t i = 0; i < progress->cut_count; i++)
        if (progress->cuts[i].end == end && progress->cuts[i].seed == seed)
            return &progress->cuts[i];
    return NULL;
}

uint64_t slot_progress_cursor(const struct slot_progress *progress, uint64_t end, uint64_t seed)
{
    const struct cut *cut = find_cut(progress, end, seed);

    return cut ? cut->cursor : 0;
}

bool slot_progress_cut(struct slot_progress *progress, const struct cut *cut)
{
    struct cut *same = find_cut(progress, cut->end, cut->seed);
    if (same) {
        same->cursor = MAX(same->cursor, cut->cursor);
        return true;
    }

    struct cut *cuts = realloc(progress->cuts, (progress->cut_count + 1) * sizeof *cuts);
    if (!cuts)
        return false;
    cuts[progress->cut_count++] = *cut;
    progress->cuts = cuts;
    return true;
}

void slot_progress_advance(struct slot_progress *progress, uint64_t end, uint32_t holes_epoch)
{
    uint32_t kept = 0;

    for (uint32_t i = 0; i < progress->cut_count; i++)
        if (progress->cuts[i].end > end)
            progress->cuts[kept++] = progress->cuts[i];
    progress->cut_count = kept;
    progress->from = end;
    progress->holes_epoch = MAX(progress->holes_epoch, holes_epoch);
    if (end < POSITION_END)
        return;
    if (progress->holes_epoch == 0) {
        slot_progress_finish(progress);
        return;
    }
    progress->member = progress->stage == STAGE_PRIMARY ? 0 : progress->member + 1;
    progress->stage = STAGE_BACKUPS;
    progress->from = 0;
}

void slot_progress_finish(struct slot_progress *progress)
{
    free(progress->cuts);
    *progress = (struct slot_progress){.stage = STAGE_DONE};
}
