/*
 * Judges each map that etcd takes against the one before it. Only a map can excuse the loss of a
 * write, by letting a copy lead that may lack it.
 */
#include <stdio.h>
#include <stdlib.h>

#include "daemon/cluster/seal.h"
#include "tests/sim/sim.h"

enum { MOST_MAPS = 4096, ROW_TEXT_SIZE = 192 };

static struct {
    struct bytes value;
    struct slot_map *map;
} taken[MOST_MAPS];
static uint32_t taken_count;

const struct slot_map *maps_newest(void)
{
    return taken_count > 0 ? taken[taken_count - 1].map : NULL;
}

struct bytes maps_recent_value(void)
{
    uint64_t back = 2 + sim_below(1 << sim_below(5));

    return back <= taken_count && sim_below(3) ? taken[taken_count - back].value
                                               : bytes_of(NULL, 0);
}

struct bytes maps_previous_value(void)
{
    SIM_CHECK(taken_count >= 2);
    return taken[taken_count - 2].value;
}

bool maps_etcd_is_current(void)
{
    return taken_count > 0 && bytes_equal(etcd_value(), taken[taken_count - 1].value);
}

struct sim_node *maps_node(uint32_t member)
{
    return &sim.nodes[members_find(&sim.members, maps_newest()->members[member].name)];
}

bool maps_slot_is_dead(uint32_t number)
{
    const struct slot *slot = taken_count > 0 ? &maps_newest()->slots[number] : NULL;

    for (uint32_t i = 0; slot && i < slot->count; i++)
        if (slot->copies[i].state != COPY_LOST && slot->copies[i].state != COPY_LEARNING)
            return false;
    return slot && !sim.evict;
}

bool maps_have_dead_slots(void)
{
    for (uint32_t slot = 0; slot < sim.slot_count; slot++)
        if (maps_slot_is_dead(slot))
            return true;
    return false;
}

static const char *format_row(char text[ROW_TEXT_SIZE], uint32_t number)
{
    static const char *const states[] = {"",         " learning", " restarted",
                                         " partial", " no disk",  " lost"};
    const struct slot *slot = &maps_newest()->slots[number];
    int at = sprintf(text, "  slot %u, term %u:", number, slot->term);

    for (const struct slot_copy *copy = slot->copies; copy < slot->copies + slot->count; copy++)
        at += sprintf(text + at, " [node %u%s]", node_index(maps_node(copy->member)),
                      states[copy->state]);
    for (uint32_t i = 0; i < slot->target_count; i++)
        at += sprintf(text + at, "%s %u", i == 0 ? ", targets" : "",
                      node_index(maps_node(slot->targets[i])));
    if (slot->has_witness)
        sprintf(text + at, ", witness %u", node_index(maps_node(slot->witness)));
    return text;
}

void maps_print(void)
{
    char text[ROW_TEXT_SIZE];

    for (uint32_t slot = 0; slot < sim.slot_count && taken_count > 0; slot++)
        puts(format_row(text, slot));
}

static _Noreturn void refuse(uint32_t slot, const char *why)
{
    char text[ROW_TEXT_SIZE];

    sim_fail("%s\nin the map of epoch %u, %s", format_row(text, slot), maps_newest()->epoch, why);
}

static bool is_given_up(const struct slot *slot)
{
    for (uint32_t i = 0; i < slot->count; i++)
        if (taken[taken_count - 2].map->members[slot->copies[i].member].status != MEMBER_FORCED)
            return false;
    return true;
}

static void judge_new_primary(uint32_t number, const struct slot *before, const struct slot *after)
{
    const struct slot_copy *heir = slot_copy_of(before, slot_primary(after));

    if (!heir && (is_given_up(before) ||
                  (sim.evict && before->has_witness && before->witness == slot_primary(after)))) {
        sim.tallies.empty_leaders++;
        events_befall_slot(number, ACT_WIPE);
        return;
    }
    if (!heir || heir->state == COPY_LEARNING)
        refuse(number, "a member leads that had no whole copy");
    if (heir->state == COPY_IN_SYNC) {
        bool stays =
            slot_copy_of(after, slot_primary(before)) && before->copies[0].state == COPY_IN_SYNC;
        *(stays ? &sim.tallies.hand_overs : &sim.tallies.failovers) += 1;
        return;
    }
    if (heir->state == COPY_RESTARTED) {
        sim.tallies.restarted_leaders++;
        return;
    }
    for (const struct slot_copy *copy = before->copies; copy < before->copies + before->count;
         copy++)
        if (copy->state < heir->state && copy->state != COPY_LEARNING &&
            taken[taken_count - 2].map->members[copy->member].status != MEMBER_FORCED)
            refuse(number, "a copy that may lack writes leads although a better one was listed");
    if (heir->state == COPY_LOST && !sim.evict)
        refuse(number, "a store serves a slot whose disks were all lost");
    sim.tallies.lossy_leaders++;
    events_befall_slot(number, heir->state == COPY_PARTIAL && !sim.evict ? ACT_ROLLBACK : ACT_WIPE);
}

static void judge_row(uint32_t number, const struct slot *before, const struct slot *after)
{
    if (after->copies[0].state == COPY_IN_SYNC &&
        (after->term != before->term || slot_primary(after) != slot_primary(before) ||
         before->copies[0].state != COPY_IN_SYNC))
        judge_new_primary(number, before, after);
    for (const struct slot_copy *copy = after->copies; copy < after->copies + after->count;
         copy++) {
        const struct slot_copy *old = slot_copy_of(before, copy->member);

        if (copy->state > COPY_RESTARTED && copy->state > maps_node(copy->member)->worst_standing &&
            maps_newest()->members[copy->member].status != MEMBER_FORCED)
            refuse(number, "a copy is worth less than its node's stops have left it");
        if (copy->state != COPY_LEARNING && !old && copy != after->copies)
            refuse(number, "a member has a copy that it has never learnt");
        sim.tallies.learners += old && old->state == COPY_LEARNING && copy->state == COPY_IN_SYNC;
    }
    sim.tallies.dropped_copies += after->count < before->count;
}

static void follow_members(const struct slot_map *before, const struct slot_map *map)
{
    sim.tallies.replica_changes += map->replicas != before->replicas;
    sim.tallies.lease_changes += map->lease_ms != before->lease_ms;
    sim.replicas = map->replicas;
    sim.lease_ns = 0;
    for (uint32_t i = 0; i < map->member_count; i++) {
        const struct slot_member *now = &map->members[i];
        enum member_status was = i < before->member_count ? before->members[i].status : MEMBER_GONE;

        sim.lease_ns = MAX(sim.lease_ns, now->lease_ms * NS_PER_MS);
        if (now->status == was)
            continue;
        sim_trace("member %u is now \"%s\", with status %d", i, now->name, now->status);
        sim.tallies.replacements += now->status == MEMBER_AWAY;
        sim.tallies.forced_removals += now->status == MEMBER_FORCED;
        sim.tallies.removals += now->status == MEMBER_GONE && was == MEMBER_LEAVING;
        sim.nodes[members_find(&sim.members,
                               was == MEMBER_GONE ? now->name : before->members[i].name)]
            .host.is_removed = now->status >= MEMBER_FORCED;
    }
}

static struct slot_map *decode(struct bytes value)
{
    uint32_t failing_allocations = sim.faults.allocation;
    struct slot_map *map;
    struct error err;

    sim.faults.allocation = 0;
    if (slot_map_decode(seal_content(value), &map, &err))
        sim_fail("a node wrote a map that cannot be read: %s", err.text);
    sim.faults.allocation = failing_allocations;
    return map;
}

void maps_take(struct bytes value)
{
    const struct slot_map *before = maps_newest();
    char text[ROW_TEXT_SIZE];

    for (uint32_t i = 0; i < taken_count; i++) {
        if (bytes_equal(value, taken[i].value)) {
            sim_trace("the map of epoch %u is written back", taken[i].map->epoch);
            sim.tallies.etcd_write_backs++;
            return;
        }
    }
    if (taken_count == MOST_MAPS)
        sim_fail("the map never stops changing");

    struct slot_map *map = taken[taken_count].map = decode(value);
    taken[taken_count++].value =
        bytes_of(memcpy(sim_alloc(value.size), value.data, value.size), value.size);
    sim.tallies.maps++;
    sim_trace("the map of epoch %u has %u members", map->epoch, map->member_count);
    if (before && map->cluster_id != before->cluster_id)
        sim_fail("a node founded a second cluster");
    if (before && map->epoch <= before->epoch)
        sim_fail("a new map has epoch %u, after %u", map->epoch, before->epoch);
    if (before)
        follow_members(before, map);
    for (uint32_t slot = 0; before && slot < map->slot_count; slot++) {
        if (memcmp(&before->slots[slot], &map->slots[slot], sizeof *map->slots) == 0)
            continue;
        if (sim.traces)
            sim_trace("%s", format_row(text, slot));
        judge_row(slot, &before->slots[slot], &map->slots[slot]);
    }
}

void maps_end(void)
{
    for (; taken_count > 0; taken_count--) {
        free(taken[taken_count - 1].map);
        free((void *)taken[taken_count - 1].value.data);
    }
}
