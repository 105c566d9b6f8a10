/*
 * A write that a backup could not store would cost the slot that copy, so it is refused first. Each
 * member says in its heartbeats how much room it has, and every worker that may write to it takes
 * an equal share of that until it has a figure that shows what it has used.
 */
#include "daemon/replicate/private.h"

/* The next figure may have been asked for already, so only the one after it is sure to be newer. */
enum { FIGURES_UNTIL_SHOWN = 2 };

/* A slow member answers heartbeats while changes are still on their way to its store. */
static void follow(struct allowance *allowance, const struct lead *lead, uint32_t room_serial)
{
    if (allowance->has_settled && room_serial - allowance->room_serial >= FIGURES_UNTIL_SHOWN)
        *allowance = (struct allowance){
            .memory_before = allowance->memory, .disk_before = allowance->disk, .mark = lead->mark};
    if (!allowance->has_settled && lead->settled >= allowance->mark) {
        allowance->has_settled = true;
        allowance->room_serial = room_serial;
    }
}

void allowances_follow(struct replicator *replicator)
{
    for (uint32_t member = 0; member < map_of(replicator)->member_count; member++)
        follow(&replicator->allowances[member], &replicator->lead,
               replicator->orders.members[member].room_serial);
}

/* One write may go beyond the share, or no value could be larger than that. */
static enum status check(uint64_t room, uint64_t sharers, uint64_t used, uint64_t size,
                         enum status refusal)
{
    if (LIKELY(room / WIRE_MAX_WORKERS / MOST_MEMBERS >= used + size) || size == 0)
        return STATUS_OK;
    if (size > room)
        return refusal;
    return used == 0 || used + size <= room / sharers ? STATUS_OK : STATUS_AGAIN;
}

enum status allowance_take(struct replicator *replicator, const struct holding *holding,
                           const struct lead_write *write)
{
    uint64_t sharers =
        (uint64_t)replicator->worker->server->config.workers * map_of(replicator)->member_count;
    /* Its own room counts too, since it has promised some of that to other primaries. */
    uint8_t members[SLOT_MOST_COPIES] = {(uint8_t)replicator->orders.view->self};

    memcpy(members + 1, holding->others, sizeof holding->others);
    for (uint32_t i = 0; i <= holding->backups; i++) {
        uint32_t member = members[i];
        const struct standing *standing = &replicator->orders.members[member];
        const struct allowance *used = &replicator->allowances[member];
        enum status status = check(standing->memory_room, sharers,
                                   used->memory + used->memory_before, write->growth, STATUS_FULL);

        if (status == STATUS_OK)
            status = check(standing->disk_room, sharers, used->disk + used->disk_before,
                           write->size + CHANGE_MAX_OVERHEAD, STATUS_STORAGE);
        if (UNLIKELY(status == STATUS_AGAIN))
            REPORT(replicator, wants_room, 1);
        if (UNLIKELY(status != STATUS_OK))
            return status;
    }
    for (uint32_t i = 0; i <= holding->backups; i++) {
        struct allowance *used = &replicator->allowances[members[i]];

        used->memory += write->growth + (write->growth > 0 ? CHANGE_MAX_OVERHEAD : 0);
        used->disk += write->size + CHANGE_MAX_OVERHEAD;
    }
    return STATUS_OK;
}
