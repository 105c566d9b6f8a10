#include "daemon/bulk/holds.h"

#include <stdlib.h>

#include "daemon/bulk/holds_private.h"
#include "proto/base/clock.h"

enum { EXPIRED_A_TURN = 64 };

static enum status open_holds(struct holder *holder)
{
    if (holder->holds)
        return STATUS_OK;
    if (!holder_charge(holder, sizeof *holder->holds))
        return STATUS_LIMIT;
    holder->holds = calloc(1, sizeof *holder->holds);
    if (!holder->holds) {
        budget_return(holder->bulk->config.memory, sizeof *holder->holds);
        return STATUS_NO_MEMORY;
    }
    holder->holds->holder = holder;
    holder->holds->checked_ns = holder_now_ns(holder);
    list_init(&holder->holds->loading);
    list_init(&holder->holds->returned);
    list_append(&holder->bulk->holders, &holder->holds->listed);
    return STATUS_OK;
}

void holds_release(struct holder *holder, uint32_t hold)
{
    if (!holder->holds)
        return;

    struct hold *released = &holder->holds->holds[hold];
    line_leave(&released->waiter);
    if (released->load == STATUS_PENDING)
        list_remove(&released->wait.listed);
    if (released->extent)
        partition_unpin(holder->bulk->config.partition, released->extent);
    released->load = STATUS_OK;
    released->extent = NULL;
}

static void take_loaded(struct value_wait *wait, enum status status, struct extent *extent)
{
    struct hold *hold = CONTAINER_OF(wait, struct hold, wait);

    hold->load = status;
    if (status != STATUS_OK)
        return;
    partition_pin(hold->holder->bulk->config.partition, extent);
    hold->extent = extent;
}

static enum status keep_from_disk(struct holder *holder, uint32_t index, struct bytes key,
                                  const struct item *item)
{
    struct hold *hold = &holder->holds->holds[index];

    holds_release(holder, index);
    *hold = (struct hold){.holder = holder,
                          .wait.end = take_loaded,
                          .size = item->size,
                          .used_ns = holder_now_ns(holder)};

    enum status status = partition_load(holder->bulk->config.partition, key, item, &hold->wait);
    if (status == STATUS_OK)
        hold->load = STATUS_PENDING;
    return status;
}

enum status holds_keep(struct holder *holder, uint32_t index, struct bytes key,
                       const struct item *item)
{
    enum status status = open_holds(holder);
    if (status != STATUS_OK)
        return status;

    if (item->on_disk)
        return keep_from_disk(holder, index, key, item);
    partition_pin(holder->bulk->config.partition, item->extent);
    holds_release(holder, index);
    holder->holds->holds[index] =
        (struct hold){.extent = item->extent, .size = item->size, .used_ns = holder_now_ns(holder)};
    return STATUS_OK;
}

static enum status take_outcome(struct waiter *waiter, struct extent **extent)
{
    enum status status = waiter->status;

    *extent = waiter->extent;
    if (status != STATUS_PENDING)
        *waiter = (struct waiter){0};
    return status;
}

static enum status find_room(struct bulk *bulk, struct waiter *waiter, uint32_t size,
                             struct extent **extent)
{
    struct partition *partition = bulk->config.partition;
    bool may_wait = waiter && partition_may_wait_for(partition, size);
    enum status status = may_wait && line_is_occupied(bulk)
                             ? STATUS_FULL
                             : partition_reserve(partition, size, extent);

    if (status != STATUS_FULL || !may_wait)
        return status;
    line_join(bulk, waiter, size);
    return STATUS_PENDING;
}

enum status holds_reserve(struct holder *holder, uint32_t index, uint32_t size, bool may_wait)
{
    struct extent *extent;
    enum status status = open_holds(holder);
    if (status != STATUS_OK)
        return status;

    struct hold *hold = &holder->holds->holds[index];
    if (may_wait && hold->waiter.size == size) {
        status = take_outcome(&hold->waiter, &extent);
    } else {
        holds_release(holder, index);
        status = find_room(holder->bulk, may_wait ? &hold->waiter : NULL, size, &extent);
    }
    if (status == STATUS_OK)
        *hold = (struct hold){.extent = extent, .size = size, .reserved = true};
    hold->used_ns = holder_now_ns(holder);
    return partition_refused(holder->bulk->config.partition, status);
}

bool holds_filled(struct holder *holder, uint32_t index, struct item *item)
{
    struct hold *hold = holder->holds ? &holder->holds->holds[index] : NULL;

    if (!hold || !hold->extent || !hold->reserved || hold->arrived != hold->size)
        return false;
    hold->used_ns = holder_now_ns(holder);
    item->extent = hold->extent;
    item->size = hold->size;
    return true;
}

bool holds_are_being_read(const struct holder *holder)
{
    const struct holds *holds = holder->holds;

    for (uint32_t i = 0; holds && i < WIRE_HOLDS; i++)
        if (hold_has_value(&holds->holds[i]) && !holds->holds[i].reserved)
            return true;
    return holds && holds->reads_owed > 0;
}

bool holds_are_moving(const struct holder *holder)
{
    return holder->holds &&
           (holder->holds->moves_out > 0 || !list_is_empty(&holder->holds->loading));
}

bool holds_close(struct holder *holder)
{
    struct holds *holds = holder->holds;

    if (!holds)
        return true;
    for (uint32_t i = 0; i < WIRE_HOLDS; i++)
        holds_release(holder, i);
    if (!held_moves_close(holds))
        return false;
    list_remove(&holds->listed);
    budget_return(holder->bulk->config.memory, sizeof *holds);
    free(holds);
    holder->holds = NULL;
    return true;
}

/* Returns whether the lane still has a use for its holds. */
static bool expire_lane(struct holds *holds)
{
    const struct holder *holder = holds->holder;
    bool in_use = holds->moves_owed > 0;
    /* A session's values share its link and its staging, so one may wait long behind the others. */
    uint64_t moved_ns = holder->moved_ns ? atomic_load(holder->moved_ns) : 0;

    for (uint32_t i = 0; i < WIRE_HOLDS; i++) {
        if (holder_now_ns(holder) > MAX(holds->holds[i].used_ns, moved_ns) + HOLD_LIFE_S * NS_PER_S)
            holds_release(holds->holder, i);
        in_use |= hold_has_value(&holds->holds[i]) || holds->holds[i].waiter.bulk;
    }
    return in_use;
}

void bulk_expire_holds(struct bulk *bulk)
{
    for (int i = 0; i < EXPIRED_A_TURN && !list_is_empty(&bulk->holders); i++) {
        struct holds *holds = LIST_FIRST_OF(&bulk->holders, struct holds, listed);

        if (*bulk->config.now_ns - holds->checked_ns < NS_PER_S)
            return;
        holds->checked_ns = *bulk->config.now_ns;
        list_remove(&holds->listed);
        list_append(&bulk->holders, &holds->listed);
        if (!expire_lane(holds))
            holds_close(holds->holder);
    }
}

uint64_t holds_next_duty_ns(const struct bulk *bulk)
{
    return list_is_empty(&bulk->holders) ? NEVER : *bulk->config.now_ns + NS_PER_S;
}
