/* A replicator's life and turns, and its answers to the partition. */
#include <stdlib.h>

#include "daemon/replicate/private.h"

/* An operation waits this long plus two leases for a slot that is led here but not served. */
#define CLOSED_PATIENCE_NS (3 * NS_PER_S)
/* Another member may go without taking changes for this long, or for two leases if that is more. */
#define STREAM_PATIENCE_NS (2 * NS_PER_S)
#define LAG_INTERVAL_NS (100 * NS_PER_MS)
#define EXCHANGE_RETRY_NS (100 * NS_PER_US)

static struct replicator *replicator_of(const struct lead *lead)
{
    return CONTAINER_OF(lead, struct replicator, lead);
}

static uint64_t two_leases_ns(const struct replicator *replicator)
{
    return 2 * NS_PER_MS * map_of(replicator)->lease_ms;
}

/* The members that a view has this worker send to. */
static member_set recipients(const struct view *view)
{
    member_set members = NO_MEMBERS;

    for (uint32_t number = 0; number < view->map->slot_count; number++) {
        const struct slot *slot = &view->map->slots[number];

        for (uint32_t i = 0; i < slot->count && slot_copy_of(slot, view->self); i++)
            member_add(&members, slot->copies[i].member);
    }
    member_put(&members, view->self, false);
    return members;
}

/* Leases come with the view that they are good for, so both are taken or neither. */
static bool take_orders(struct replicator *replicator)
{
    struct view *old = replicator->orders.view;
    uint64_t version = replicator->version;
    struct orders orders;

    if (LIKELY(!exchange_take(replicator->exchange, replicator->worker->index, &version, &orders)))
        return false;
    if (orders.view != old && !streams_open(replicator, recipients(orders.view))) {
        view_release(orders.view);
        return false;
    }
    replicator->version = version;
    orders_copy(&replicator->orders, &orders);
    if (orders.view != old) {
        replicator->group.timeout_ns = MAX(two_leases_ns(replicator), STREAM_PATIENCE_NS);
        replicator->group.urgency_ns = two_leases_ns(replicator) / 2;
        holdings_adopt(replicator);
    }
    view_release(old);
    if (orders.view)
        allowances_follow(replicator);
    replicator->pass.may_begin = true;
    REPORT(replicator, wants_room, 0);
    return true;
}

static void check_leases(struct lead *lead)
{
    struct replicator *replicator = replicator_of(lead);
    bool renewed = take_orders(replicator);

    if (LIKELY(replicator->orders.view))
        holdings_check_leases(replicator, renewed);
}

static enum status wait_or_give_up(const struct replicator *replicator, uint32_t slot)
{
    uint64_t waited_ns = replicator->worker->now_ns - replicator->holdings[slot].closed_ns;

    return waited_ns < CLOSED_PATIENCE_NS + two_leases_ns(replicator) ? STATUS_AGAIN
                                                                      : STATUS_UNAVAILABLE;
}

static enum status explain(struct lead *lead, uint32_t slot)
{
    const struct replicator *replicator = replicator_of(lead);

    if (!lead->leads[slot] || replicator->holdings[slot].term > lead->caller_epoch)
        return STATUS_WRONG_OWNER;
    return wait_or_give_up(replicator, slot);
}

static bool follows(struct lead *lead, uint32_t slot)
{
    return !lead->leads[slot] && replicator_of(lead)->holdings[slot].term <= lead->caller_epoch;
}

static enum status admit(struct lead *lead, const struct lead_write *write)
{
    struct replicator *replicator = replicator_of(lead);
    const struct holding *holding = &replicator->holdings[write->slot];

    if (UNLIKELY(holding->is_short))
        return STATUS_UNAVAILABLE;
    if (UNLIKELY(!outbox_has_room(&replicator->outbox, OUTBOX_FOR_CLIENT, write->size)))
        return STATUS_AGAIN;
    if (write->removes || map_of(replicator)->member_count == 1)
        return STATUS_OK;
    return allowance_take(replicator, holding, write);
}

static bool may_remove(struct lead *lead, uint32_t slot)
{
    const struct replicator *replicator = replicator_of(lead);

    return lead->open_terms[slot] != LEAD_CLOSED &&
           outbox_has_room(&replicator->outbox, OUTBOX_FOR_NODE, 0);
}

static uint64_t add(struct lead *lead, uint32_t slot, enum change_kind kind, struct bytes key,
                    const struct item *item)
{
    struct replicator *replicator = replicator_of(lead);
    struct partition *partition = replicator->partition;
    const struct holding *holding = &replicator->holdings[slot];

    if (holding->followers == 0 &&
        partition_disk_settled(partition) == partition_disk_mark(partition))
        return 0;

    uint8_t code = kind == CHANGE_DELETE  ? OP_COPY_DELETE
                   : kind == CHANGE_TOUCH ? OP_COPY_TOUCH
                                          : OP_COPY_PUT;
    struct entry what = {
        .code = code, .slot = (uint16_t)slot, .key = key, .item = *item, .holds_replies = true};
    what.outruns_learner =
        holding->followers > holding->backups && holding->lesson == LESSON_COPYING &&
        replicator->pass.stage == PASS_SCANNING && outbox_is_roomy(&replicator->outbox);
    return lead->mark = outbox_add(replicator, &what, holding->others, holding->followers);
}

static enum status take(struct lead *lead, const struct wire_op *op, const struct lookup *lookup,
                        struct item *item)
{
    return backup_take(replicator_of(lead), op, lookup, item);
}

/* Whether a report or new orders are waiting, because the exchange's lock was taken. */
static bool must_retry_exchange(const struct replicator *replicator)
{
    return replicator->report_changed ||
           replicator->version !=
               atomic_load_explicit(&replicator->exchange->version, memory_order_relaxed);
}

static uint64_t next_step_ns(const struct lead *lead)
{
    const struct replicator *replicator = replicator_of(lead);
    uint64_t now_ns = replicator->worker->now_ns;
    uint64_t next_ns = streams_next_step_ns(replicator);

    next_ns = MIN(next_ns, lessons_next_step_ns(replicator));
    if (must_retry_exchange(replicator))
        return MIN(next_ns, now_ns + EXCHANGE_RETRY_NS);
    if (replicator->sweep.retry_ns > now_ns)
        next_ns = MIN(next_ns, replicator->sweep.retry_ns);
    if (counter_read(&replicator->worker->counters.replication_lag_ms) > 0 ||
        lead->settled < lead->mark)
        next_ns = MIN(next_ns, replicator->lagged_ns + LAG_INTERVAL_NS);
    return next_ns;
}

static void show_lag(struct replicator *replicator)
{
    struct worker *worker = replicator->worker;
    uint64_t position = replicator->outbox.unsettled;
    const struct entry *oldest = outbox_next(&replicator->outbox, &position);

    replicator->lagged_ns = worker->now_ns;
    lessons_show_progress(replicator);
    counter_set(&worker->counters.replication_lag_ms,
                oldest ? (worker->now_ns - oldest->made_ns) / NS_PER_MS : 0);
}

static bool turn(struct poller *poller)
{
    struct replicator *replicator = CONTAINER_OF(poller, struct replicator, poller);
    bool worked = take_orders(replicator);

    if (!replicator->orders.view)
        return false;
    if (worked)
        holdings_check_leases(replicator, true);
    worked |= doubts_step(replicator);
    worked |= lessons_step(replicator);
    worked |= streams_step(replicator);
    worked |= outbox_step(replicator);
    worked |= sweep_step(replicator);
    worked |= holdings_step(replicator);
    if (replicator->worker->now_ns - replicator->lagged_ns >= LAG_INTERVAL_NS)
        show_lag(replicator);

    if (UNLIKELY(replicator->report_changed) &&
        exchange_report(replicator->exchange, replicator->worker->index, &replicator->report)) {
        replicator->report_changed = false;
        loop_wake(replicator->agent);
    }
    return worked;
}

static bool arm(struct poller *poller)
{
    return streams_arm(CONTAINER_OF(poller, struct replicator, poller));
}

enum status replicator_open(const struct replicator_config *config, struct replicator **opened,
                            struct error *err)
{
    static const struct lead_ops ops = {check_leases, explain, follows, admit,
                                        may_remove,   add,     take,    next_step_ns};
    struct replicator *replicator = calloc(1, sizeof *replicator);

    if (!replicator || !outbox_open(&replicator->outbox)) {
        free(replicator);
        return FAIL(err, STATUS_NO_MEMORY, "no memory for a worker's replication; free some");
    }
    replicator->lead.ops = &ops;
    replicator->lead.slot_mask = config->slot_count - 1;
    memset(replicator->lead.open_terms, 0xff, sizeof replicator->lead.open_terms);
    replicator->poller = (struct poller){.poll = turn, .arm = arm};
    replicator->worker = config->worker;
    replicator->partition = config->worker->partition;
    replicator->exchange = config->exchange;
    replicator->agent = config->agent;
    worker_add_poller(config->worker, &replicator->poller);

    if (peer_open_group(&replicator->group, config->environment, config->credentials, err) ||
        partition_start_leading(replicator->partition, &replicator->lead, err)) {
        replicator_close(replicator);
        return err->status;
    }
    *opened = replicator;
    return STATUS_OK;
}

void replicator_close(struct replicator *replicator)
{
    if (!replicator)
        return;
    list_remove(&replicator->poller.listed);
    partition_stop_leading(replicator->partition);
    streams_close(replicator);
    outbox_close(replicator);
    backup_close(replicator);
    buffers_close(replicator->group.buffers, false);
    view_release(replicator->orders.view);
    explicit_bzero(&replicator->group.credentials, sizeof replicator->group.credentials);
    free(replicator);
}
