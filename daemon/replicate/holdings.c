/* What each slot is to this worker under the current view, and whether it may be served. */
#include "daemon/replicate/private.h"

static enum role role_in(const struct slot *slot, const struct slot_copy *own)
{
    if (!own)
        return ROLE_NONE;
    if (own->state == COPY_IN_SYNC)
        return own == slot->copies ? ROLE_PRIMARY : ROLE_BACKUP;
    return own->state == COPY_LEARNING ? ROLE_LEARNER : ROLE_STALE;
}

/* A cache must not serve what a crash may have rolled back, so it leads such a slot empty. */
static bool is_to_empty(const struct replicator *replicator, const struct holding *holding,
                        const struct slot_copy *own)
{
    if (!own)
        return true;
    if (own->state == COPY_LEARNING)
        return own->since != holding->since;
    return own->state >= COPY_PARTIAL && partition_evicts(replicator->partition);
}

static void adopt_followers(struct replicator *replicator, uint32_t number)
{
    const struct view *view = replicator->orders.view;
    const struct slot *slot = &view->map->slots[number];
    struct holding *holding = &replicator->holdings[number];
    const struct slot_copy *learner = NULL;

    holding->is_blocked = view->intents[number] == INTENT_HAND_OVER;
    for (const struct slot_copy *copy = slot->copies + 1; copy < slot->copies + slot->count;
         copy++) {
        if (copy->state == COPY_LEARNING) {
            learner = copy;
            continue;
        }
        holding->others[holding->backups++] = (uint8_t)copy->member;
        holding->is_blocked |= copy->state != COPY_IN_SYNC;
    }
    holding->is_short = 1U + holding->backups < view->min_copies;
    holding->other_count = holding->backups;
    if (learner)
        holding->others[holding->other_count++] = (uint8_t)learner->member;
    holding->has_witness = slot->has_witness || view->intents[number] == INTENT_WITNESS;
    holding->witness = slot->has_witness ? slot->witness : view->witnesses[number];

    enum lesson lesson = holding->lesson;
    if (!learner)
        lesson = LESSON_NONE;
    else if (lesson == LESSON_NONE || learner->member != holding->learner ||
             learner->since != holding->learner_since)
        lesson = LESSON_WAITING;
    holding->learner = learner ? (uint8_t)learner->member : 0;
    holding->learner_since = learner ? learner->since : 0;
    lessons_set(replicator, number, lesson);
    if (lesson == LESSON_LEARNT && view->intents[number] == INTENT_PROMOTE)
        holding->backups = holding->other_count;
    if (slot->count == 1)
        replicator->lead.has_holes[number] = false;
}

static void adopt_slot(struct replicator *replicator, uint32_t number)
{
    const struct slot_map *map = map_of(replicator);
    const struct slot *slot = &map->slots[number];
    const struct slot_copy *own = slot_copy_of(slot, replicator->orders.view->self);
    struct holding *holding = &replicator->holdings[number];
    struct lead *lead = &replicator->lead;
    enum role role = own && replicator->orders.view->is_last ? ROLE_STALE : role_in(slot, own);
    bool is_new_term = slot->term != holding->term || slot_primary(slot) != holding->primary;

    if (is_to_empty(replicator, holding, own)) {
        holding->must_empty = lead->keys[number] > 0;
        holding->since_term = slot->term;
        replicator->sweep.wanted |= holding->must_empty;
        /* A slot with no keys is not durably empty while its last eviction is not on disk. */
        if (holding->role != role || holding->since != (own ? own->since : 0))
            replicator->sweep.disk_mark = partition_disk_mark(replicator->partition);
        /* A new copy gets only the primary's keys, and a cache's other backups may have more. */
        lead->has_holes[number] = partition_evicts(replicator->partition) && slot->count > 2;
    }
    if ((role == ROLE_PRIMARY) != lead->leads[number] || (is_new_term && lead->leads[number])) {
        replicator->takeover_mark = partition_disk_mark(replicator->partition);
        holding->is_ready = false;
        holding->closed_ns = replicator->worker->now_ns;
        holding->lesson = LESSON_NONE;
    }
    lead->leads[number] = role == ROLE_PRIMARY;
    holding->role = (uint8_t)role;
    holding->term = slot->term;
    holding->primary = (uint8_t)slot_primary(slot);
    holding->since = own ? own->since : 0;
    holding->other_count = holding->backups = 0;
    if (role != ROLE_PRIMARY) {
        lessons_set(replicator, number, LESSON_NONE);
        return;
    }
    lead->led_keys += lead->keys[number];
    replicator->unready += !holding->is_ready;
    adopt_followers(replicator, number);
}

static bool has_leases(const struct replicator *replicator, const struct holding *holding)
{
    for (uint32_t i = 0; i < holding->backups; i++)
        if (!member_has(&replicator->leases, holding->others[i]))
            return false;
    return !holding->has_witness || member_has(&replicator->leases, holding->witness);
}

static void open_and_close(struct replicator *replicator)
{
    struct lead *lead = &replicator->lead;

    for (uint32_t slot = 0; slot <= lead->slot_mask; slot++) {
        struct holding *holding = &replicator->holdings[slot];
        bool serves = lead->leads[slot] && holding->is_ready && !holding->is_blocked &&
                      has_leases(replicator, holding);

        lead->open_terms[slot] = serves ? holding->term : LEAD_CLOSED;
        holding->closed_ns = serves ? NEVER : MIN(holding->closed_ns, replicator->worker->now_ns);
    }
}

void holdings_adopt(struct replicator *replicator)
{
    const struct view *view = replicator->orders.view;
    const struct slot_map *map = view->map;
    struct lead *lead = &replicator->lead;

    /* A store that has keys was opened with the right number of slots. */
    lead->slot_mask = map->slot_count - 1;
    lead->epoch = map->epoch;
    lead->led_keys = 0;
    replicator->unready = 0;
    replicator->report.spoilt = NO_MEMBERS;
    partition_skip_versions(replicator->partition, map->version_floor);
    for (uint32_t slot = 0; slot < map->slot_count; slot++)
        adopt_slot(replicator, slot);

    for (uint32_t member = 0; member < map->member_count; member++) {
        if (replicator->incarnations[member] == map->members[member].incarnation)
            continue;
        replicator->incarnations[member] = map->members[member].incarnation;
        for (uint32_t i = 0; i < WIRE_MAX_WORKERS && replicator->sources[member]; i++) {
            replicator->sources[member][i].session = 0;
            replicator->sources[member][i].end_serial = 0;
        }
    }
    outbox_review(replicator);
    open_and_close(replicator);

    replicator->owes_copies = true;
    lessons_show_progress(replicator);
    replicator->has_doubts = true;
    replicator->drain_position = replicator->outbox.head;
    replicator->report.view_serial = view->serial;
    replicator->report.epoch = map->epoch;
    replicator->report.drained = 0;
    replicator->report.doubted = ALL_MEMBERS;
    replicator->report_changed = true;
}

void holdings_check_leases(struct replicator *replicator, bool renewed)
{
    uint64_t now_ns = replicator->worker->server->config.lease_ns();
    member_set leases = NO_MEMBERS;

    if (LIKELY(!renewed && now_ns < replicator->leases_end_ns))
        return;
    replicator->leases_end_ns = NEVER;
    for (uint32_t member = 0; member < map_of(replicator)->member_count; member++) {
        uint64_t end_ns = replicator->orders.members[member].lease_ns;

        if (now_ns < end_ns) {
            member_add(&leases, member);
            replicator->leases_end_ns = MIN(replicator->leases_end_ns, end_ns);
        }
    }
    if (!member_same(&leases, &replicator->leases)) {
        replicator->leases = leases;
        open_and_close(replicator);
    }
}

static bool has_all_doubts(const struct replicator *replicator, const struct holding *holding)
{
    for (uint32_t i = 0; i < holding->backups; i++)
        if (replicator->orders.members[holding->others[i]].doubts_epoch < holding->term)
            return false;
    return true;
}

/* A new primary may have changes that are not on its disk yet, or not at all the other copies. */
static bool get_ready(struct replicator *replicator)
{
    uint32_t unready = replicator->unready;

    if (replicator->has_doubts ||
        partition_disk_settled(replicator->partition) < replicator->takeover_mark)
        return false;
    for (uint32_t slot = 0; slot <= replicator->lead.slot_mask; slot++) {
        struct holding *holding = &replicator->holdings[slot];

        if (holding->role == ROLE_PRIMARY && !holding->is_ready && !holding->must_empty &&
            has_all_doubts(replicator, holding)) {
            holding->is_ready = true;
            replicator->unready--;
        }
    }
    if (replicator->unready == unready)
        return false;
    open_and_close(replicator);
    return true;
}

bool holdings_step(struct replicator *replicator)
{
    if (UNLIKELY(!replicator->report.drained))
        REPORT(replicator, drained, replicator->outbox.tail >= replicator->drain_position);
    return UNLIKELY(replicator->unready > 0) && get_ready(replicator);
}
