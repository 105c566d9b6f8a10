/* What other members send: a primary's changes, the end of a lesson, and a backup's doubts. */
#include <stdlib.h>

#include "daemon/replicate/private.h"

/* The sender has a newer map, which this worker will have soon; or an older one. */
static enum status wait_or_refuse(const struct replicator *replicator, const struct stamp *stamp)
{
    return stamp->epoch > replicator->lead.epoch ? STATUS_AGAIN : STATUS_WRONG_OWNER;
}

static enum status find_source(struct replicator *replicator, const struct stamp *stamp,
                               struct source **source)
{
    struct source **sources = &replicator->sources[stamp->member];

    if (UNLIKELY(!*sources) && !(*sources = calloc(WIRE_MAX_WORKERS, sizeof **sources)))
        return STATUS_NO_MEMORY;
    *source = &(*sources)[stamp->worker];
    /* The newer session has sent all of this again, and perhaps what came after. */
    if (UNLIKELY(stamp->session < (*source)->session))
        return STATUS_WRONG_OWNER;
    (*source)->session = stamp->session;
    return STATUS_OK;
}

static enum status end_lesson(struct replicator *replicator, const struct stamp *stamp,
                              uint64_t next_version)
{
    struct source *source;

    if (stamp->epoch > replicator->lead.epoch)
        return STATUS_AGAIN;

    enum status status = find_source(replicator, stamp, &source);
    if (status != STATUS_OK)
        return status;
    partition_skip_versions(replicator->partition, next_version);
    if (source->end_serial != stamp->serial) {
        source->end_serial = stamp->serial;
        source->end_mark = partition_disk_mark(replicator->partition);
    }
    return partition_hurry_disk(replicator->partition, source->end_mark) ? STATUS_OK : STATUS_AGAIN;
}

static enum status take_doubt(struct replicator *replicator, const struct stamp *stamp,
                              uint32_t slot, const struct lookup *lookup)
{
    const struct holding *holding = &replicator->holdings[slot];

    if (holding->role != ROLE_PRIMARY || stamp->epoch < holding->term)
        return wait_or_refuse(replicator, stamp);
    if (!outbox_has_room(&replicator->outbox, OUTBOX_FOR_ANSWER, 0) ||
        !partition_fetch_key(replicator->partition, lookup))
        return STATUS_AGAIN;
    doubts_answer(replicator, slot, lookup);
    return STATUS_OK;
}

static enum status apply(struct replicator *replicator, const struct wire_op *op, uint32_t slot,
                         const struct lookup *lookup, struct item *item)
{
    struct partition *partition = replicator->partition;
    enum change_kind kind = op->code == OP_COPY_PUT     ? CHANGE_PUT
                            : op->code == OP_COPY_TOUCH ? CHANGE_TOUCH
                                                        : CHANGE_DELETE;
    bool leaves_hole = (op->options & OP_LEAVES_HOLE) != 0;

    /* Also if the key is gone again: no later primary may give that version out. */
    partition_skip_versions(partition, item->version + 1);

    enum status status = partition_apply(partition, slot, kind, lookup, item);
    if (UNLIKELY(status == STATUS_FULL || status == STATUS_STORAGE) &&
        partition_evicts(partition)) {
        status = partition_apply(partition, slot, CHANGE_DELETE, lookup, item);
        leaves_hole = true;
    }
    replicator->lead.has_holes[slot] |= leaves_hole;
    return status;
}

static enum status take_change(struct replicator *replicator, const struct wire_op *op,
                               const struct stamp *stamp, uint32_t slot,
                               const struct lookup *lookup, struct item *item)
{
    const struct holding *holding = &replicator->holdings[slot];
    struct source *source;

    if (UNLIKELY((holding->role != ROLE_BACKUP && holding->role != ROLE_LEARNER) ||
                 holding->primary != stamp->member || holding->must_empty ||
                 stamp->epoch < MAX(holding->term, holding->since)))
        return wait_or_refuse(replicator, stamp);

    enum status status = find_source(replicator, stamp, &source);
    if (status != STATUS_OK)
        return status;
    if (stamp->doubtful != 0 && !doubts_remember(replicator, source, stamp, slot, lookup->key))
        return STATUS_NO_MEMORY;
    status = apply(replicator, op, slot, lookup, item);
    if (UNLIKELY(op->options & OP_ANSWERS) && status == STATUS_OK)
        doubts_take_answer(replicator, slot, lookup->key);
    return status;
}

enum status backup_take(struct replicator *replicator, const struct wire_op *op,
                        const struct lookup *lookup, struct item *item)
{
    const struct worker *worker = replicator->worker;
    struct stamp stamp = stamp_of(op);

    if (UNLIKELY(!replicator->orders.view || stamp.member >= map_of(replicator)->member_count))
        return wait_or_refuse(replicator, &stamp);
    if (UNLIKELY(op->code == OP_COPY_END))
        return end_lesson(replicator, &stamp, item->version);

    uint64_t hash = placement_hash(lookup->key);
    uint32_t slot = (uint32_t)hash & replicator->lead.slot_mask;
    if (UNLIKELY(partition_check_key(lookup->key) != STATUS_OK ||
                 placement_worker(hash, worker->server->config.workers) != worker->index))
        return STATUS_INVALID;
    return op->code == OP_DOUBT ? take_doubt(replicator, &stamp, slot, lookup)
                                : take_change(replicator, op, &stamp, slot, lookup, item);
}

void backup_close(struct replicator *replicator)
{
    for (uint32_t member = 0; member < MOST_MEMBERS; member++) {
        for (uint32_t i = 0; i < WIRE_MAX_WORKERS && replicator->sources[member]; i++)
            free(replicator->sources[member][i].bytes);
        free(replicator->sources[member]);
    }
}
