/* The call that tells how a managed cluster stands. */
#include "client/lib/api/private.h"

static void count_slots(const struct slot_map *map, member_set up, kvd_cluster_info *info)
{
    member_set members = slot_map_members(map, MEMBER_AWAY);
    uint32_t wanted = MIN(map->replicas, member_total(&members));

    info->epoch = map->epoch;
    info->lease_ms = map->lease_ms;
    info->replicas = map->replicas;
    info->slots = map->slot_count;
    for (uint32_t i = 0; i < map->slot_count; i++) {
        const struct slot *slot = &map->slots[i];
        member_set live = member_common(slot_members_in(slot, COPY_IN_SYNC), up);

        info->slots_leaderless += !member_has(&live, slot_primary(slot));
        info->slots_degraded += member_total(&live) < wanted;
        info->slots_learning += slot_count_in(slot, COPY_LEARNING) != 0;
        info->slots_misplaced += !slot_is_settled(slot);
    }
}

static void count_copies(const struct slot_map *map, uint32_t member, kvd_member_info *info)
{
    const struct slot_member *entry = &map->members[member];

    info->zone = entry->zone;
    info->address = entry->address;
    info->state = entry->status > MEMBER_AWAY    ? KVD_MEMBER_LEAVING
                  : entry->status == MEMBER_AWAY ? KVD_MEMBER_AWAY
                  : entry->is_stopping           ? KVD_MEMBER_STOPPING
                                                 : KVD_MEMBER_ACTIVE;
    for (const struct slot *slot = map->slots; slot < map->slots + map->slot_count; slot++) {
        const struct slot_copy *copy = slot_copy_of(slot, member);
        if (!copy)
            continue;
        info->primaries += copy == slot->copies;
        info->backups += copy != slot->copies && copy->state == COPY_IN_SYNC;
        info->learning += copy->state == COPY_LEARNING;
        info->restarted += copy->state > COPY_LEARNING;
        info->sole_copies += slot_rests_on(slot, member);
    }
}

static void visit_members(const struct router *router, member_set up, kvd_member_fn *visit,
                          void *context)
{
    const struct slot_map *map = router_slots(router);

    for (uint32_t i = 0; i < placement_map_node_count(router_map(router)); i++) {
        struct error why = {STATUS_OK, ""};
        kvd_member_info info = {.size = sizeof info,
                                .name = placement_map_name(router_map(router), i),
                                .zone = "",
                                .address = "",
                                .error = why.text};

        if (!member_has(&up, i))
            router_explain_absence(router, i, &why);
        info.status = (kvd_status)why.status;
        if (map)
            count_copies(map, i, &info);
        visit(context, i, &info);
    }
}

kvd_status kvd_cluster_describe(kvd_client *client, kvd_cluster_info *info, kvd_member_fn *visit,
                                void *context)
{
    kvd_cluster_info whole = {0};

    if (!client || !info || info->size < sizeof info->size)
        return REFUSE(STATUS_INVALID, "kvd_cluster_describe() needs a handle, and an info whose "
                                      "size is sizeof(kvd_cluster_info)");
    struct router *router = client->router;
    if (router_check_process(router, handle_last_error()) != STATUS_OK)
        return KVD_INVALID;

    member_set up = router_survey(router);
    if (!router_is_managed(router))
        return REFUSE(STATUS_UNSUPPORTED, "this is not a managed cluster, so it has no map; use "
                                          "kvd_ping() and kvd_node_describe()");
    if (router_slots(router))
        count_slots(router_slots(router), up, &whole);
    handle_copy_sized(info, info->size, &whole, sizeof whole);
    if (visit)
        visit_members(router, up, visit, context);
    return KVD_OK;
}
