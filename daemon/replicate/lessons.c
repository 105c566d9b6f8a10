/*
 * Copies slots to their learners. One pass over the index serves all that are waiting. Its entries
 * share the outbox with the live changes, which puts each key's in order.
 */
#include "daemon/replicate/private.h"

enum { STEP_BUCKETS = 32, MOST_IN_FLIGHT = 256 << 10, BUSY_OPS_A_PERIOD = 8 };

/* While clients keep the worker busy, the pass rests for most of each period. */
#define PERIOD_NS (4 * NS_PER_MS)
#define REST_NS (PERIOD_NS / 5 * 4)

void lessons_set(struct replicator *replicator, uint32_t slot, enum lesson lesson)
{
    struct holding *holding = &replicator->holdings[slot];

    holding->lesson = (uint8_t)lesson;
    holding->followers = lesson == LESSON_COPYING || lesson == LESSON_LEARNT ? holding->other_count
                                                                             : holding->backups;
    if (lesson == LESSON_SPOILT)
        member_add(&replicator->report.spoilt, holding->learner);
    slot_set_put(&replicator->report.learnt, slot, lesson == LESSON_LEARNT);
    replicator->report_changed = true;
}

/* A learner that is being proposed as in sync is a backup, and only the map can drop that. */
void lessons_give_up(struct replicator *replicator, uint32_t member)
{
    for (uint32_t slot = 0; slot <= replicator->lead.slot_mask; slot++) {
        const struct holding *holding = &replicator->holdings[slot];

        if (holding->lesson != LESSON_NONE && holding->learner == member &&
            !holding_has_backup(holding, member))
            lessons_set(replicator, slot, LESSON_SPOILT);
    }
    outbox_review(replicator);
}

static void begin(struct replicator *replicator)
{
    replicator->pass.may_begin = false;
    replicator->pass.cursor = 0;
    for (uint32_t slot = 0; slot <= replicator->lead.slot_mask; slot++) {
        const struct holding *holding = &replicator->holdings[slot];

        if (holding->lesson == LESSON_WAITING && !holding->must_empty &&
            replicator->orders.members[holding->learner].emptied_epoch >= holding->learner_since) {
            lessons_set(replicator, slot, LESSON_COPYING);
            replicator->pass.stage = PASS_SCANNING;
        }
    }
}

static bool has_room(const struct replicator *replicator, uint64_t value_size)
{
    return replicator->outbox.lesson_bytes < MOST_IN_FLIGHT &&
           outbox_has_room(&replicator->outbox, OUTBOX_FOR_CLIENT, value_size);
}

static bool copy_key(void *context, struct bytes key, const struct item *item)
{
    struct replicator *replicator = context;
    uint32_t slot = lead_slot_of(&replicator->lead, key);
    const struct holding *holding = &replicator->holdings[slot];
    struct entry what = {.code = OP_COPY_PUT, .slot = (uint16_t)slot, .key = key, .item = *item};

    if (holding->lesson != LESSON_COPYING)
        return true;
    replicator->pass.is_blocked =
        !partition_fetch(replicator->partition, key, item) || !has_room(replicator, item->size);
    if (replicator->pass.is_blocked)
        return false;
    outbox_add(replicator, &what, &holding->learner, 1);
    replicator->pass.keys++;
    counter_add(&replicator->worker->counters.replication_copied_bytes, key.size + item->size);
    return true;
}

static void move_on(struct replicator *replicator, enum pass_stage stage)
{
    replicator->pass.stage = stage;
    replicator->pass.position = replicator->outbox.head;
}

/* Whether the pass leaves this moment to the clients. */
static bool rests(struct replicator *replicator)
{
    const struct worker *worker = replicator->worker;

    if (worker->now_ns >= replicator->pass.period_end_ns) {
        uint64_t ops = counter_read(&worker->counters.ops);

        replicator->pass.clients_are_busy = ops - replicator->pass.ops >= BUSY_OPS_A_PERIOD;
        replicator->pass.ops = ops;
        replicator->pass.period_end_ns = worker->now_ns + PERIOD_NS;
    }
    return replicator->pass.clients_are_busy &&
           worker->now_ns + REST_NS >= replicator->pass.period_end_ns;
}

uint64_t lessons_next_step_ns(const struct replicator *replicator)
{
    return replicator->pass.stage == PASS_SCANNING && replicator->pass.clients_are_busy
               ? replicator->pass.period_end_ns
               : NEVER;
}

static bool scan(struct replicator *replicator)
{
    if (rests(replicator) || !has_room(replicator, 0))
        return false;
    replicator->pass.is_blocked = false;
    if (!partition_scan_all(replicator->partition, &replicator->pass.cursor, STEP_BUCKETS, copy_key,
                            replicator))
        move_on(replicator, PASS_SCANNED);
    return !replicator->pass.is_blocked;
}

static member_set learners_in_pass(const struct replicator *replicator)
{
    member_set learners = NO_MEMBERS;

    for (uint32_t slot = 0; slot <= replicator->lead.slot_mask; slot++)
        if (replicator->holdings[slot].lesson == LESSON_COPYING)
            member_add(&learners, replicator->holdings[slot].learner);
    return learners;
}

/* Has each of a learner's workers that shares keys with this one put them on its disk. */
static bool send_ends(struct replicator *replicator)
{
    const struct worker *worker = replicator->worker;
    uint32_t ours = worker->server->config.workers;

    replicator->pass.learners =
        member_common(replicator->pass.learners, learners_in_pass(replicator));
    EACH_MEMBER (learner, replicator->pass.learners) {
        uint32_t theirs = map_of(replicator)->members[learner].workers;
        uint32_t *next = &replicator->pass.next_worker;

        if (learner != replicator->pass.learner)
            *next = 0;
        replicator->pass.learner = learner;
        for (*next = MAX(*next, worker->index * theirs / ours);
             *next <= ((worker->index + 1) * theirs - 1) / ours; ++*next) {
            struct entry what = {.code = OP_COPY_END,
                                 .worker = (uint16_t)*next,
                                 .item.version =
                                     store_next_version(partition_store(replicator->partition))};

            if (!outbox_has_room(&replicator->outbox, OUTBOX_FOR_NODE, 0))
                return false;
            outbox_add(replicator, &what, &(uint8_t){(uint8_t)learner}, 1);
        }
        member_put(&replicator->pass.learners, learner, false);
        *next = 0;
    }
    move_on(replicator, PASS_ENDED);
    return true;
}

bool lessons_step(struct replicator *replicator)
{
    enum pass_stage stage = replicator->pass.stage;

    if (LIKELY(stage == PASS_NONE)) {
        if (replicator->pass.may_begin)
            begin(replicator);
        return replicator->pass.stage != PASS_NONE;
    }
    if (stage == PASS_SCANNING)
        return scan(replicator);
    if (stage == PASS_ENDING)
        return send_ends(replicator);
    if (replicator->outbox.tail < replicator->pass.position)
        return false;

    if (stage == PASS_SCANNED) {
        replicator->pass.learners = ALL_MEMBERS;
        move_on(replicator, PASS_ENDING);
        return true;
    }
    for (uint32_t slot = 0; slot <= replicator->lead.slot_mask; slot++)
        if (replicator->holdings[slot].lesson == LESSON_COPYING)
            lessons_set(replicator, slot, LESSON_LEARNT);
    replicator->pass.may_begin = true;
    replicator->pass.keys = 0;
    move_on(replicator, PASS_NONE);
    return true;
}

void lessons_show_progress(struct replicator *replicator)
{
    const struct slot_map *map = map_of(replicator);
    uint64_t keys = 0;

    if (LIKELY(!replicator->owes_copies))
        return;
    replicator->owes_copies = false;
    for (uint32_t number = 0; number < map->slot_count; number++) {
        const struct slot *slot = &map->slots[number];
        const struct holding *holding = &replicator->holdings[number];

        for (uint32_t i = 0; i < slot->target_count && holding->role == ROLE_PRIMARY; i++) {
            if (slot_is_in_sync(slot, slot->targets[i]))
                continue;
            replicator->owes_copies = true;
            if (holding->lesson != LESSON_LEARNT || holding->learner != slot->targets[i])
                keys += replicator->lead.keys[number];
        }
    }
    counter_set(&replicator->worker->counters.replication_keys_to_copy,
                keys - MIN(keys, replicator->pass.keys));
}
