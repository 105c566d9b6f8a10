/* Listing and clearing the keys of a managed cluster, whose slots may move meanwhile. */
#include "client/lib/api/scan_private.h"

static bool is_clear(const kvd_scan *scan)
{
    return scan->call.request.code == OP_CLEAR;
}

static bool leads(const struct slot *slot, uint32_t member)
{
    return slot_primary(slot) == member && slot->copies[0].state == COPY_IN_SYNC;
}

/* The members that need a pass, and in *serving those of them that could have one now. */
static member_set members_left(const kvd_scan *scan, const struct slot_map *map,
                               member_set *serving)
{
    const struct slot_scan *state = &scan->slots;
    int only = slot_map_find(map, scan->only);
    member_set left = NO_MEMBERS;

    *serving = NO_MEMBERS;
    for (uint32_t i = 0; i < map->slot_count; i++) {
        const struct slot *slot = &map->slots[i];
        uint32_t primary = slot_primary(slot);
        if (!slot_set_has(&state->done, i) && (!scan->only[0] || (int)primary == only)) {
            member_add(&left, primary);
            if (leads(slot, primary))
                member_add(serving, primary);
        }
        /* A cache's backup may hold keys that their primary has dropped. */
        for (uint32_t j = 0; j < slot->count && is_clear(scan); j++)
            if (slot->copies[j].state <= COPY_LEARNING &&
                !member_has(&state->passed, slot->copies[j].member))
                member_add(serving, slot->copies[j].member);
    }
    *serving = member_except(*serving, state->failed);
    member_add_all(&left, *serving);
    return member_except(left, state->failed);
}

static void begin_pass(kvd_scan *scan, const struct slot_map *map, uint32_t member)
{
    struct slot_scan *state = &scan->slots;

    state->in_pass = state->given = (struct slot_set){0};
    for (uint32_t i = 0; i < map->slot_count; i++)
        if (leads(&map->slots[i], member) && !slot_set_has(&state->done, i))
            slot_set_put(&state->in_pass, i, true);
    state->epoch = map->epoch;
    scan->session = router_session(scan->client->router, member).id;
    scan_go_to_node(scan, member);
}

/* Begins a pass at any member that is ready for one. If there is none, scan->node is one to blame.
 */
static void choose_pass(kvd_scan *scan, const struct slot_map *map)
{
    member_set serving;
    member_set left = members_left(scan, map, &serving);

    scan->slots.complete = !member_any(&left);
    if (member_any(&left))
        scan->node = member_next(&left, 0);
    EACH_MEMBER (member, serving) {
        if (router_reach(scan->client->router, member)) {
            begin_pass(scan, map, member);
            return;
        }
    }
}

/*
 * Takes from the pass the slots that have moved, or all if its session has ended, and leaves them
 * for a later pass. That fails if the caller has had some of their keys, which will come again.
 */
static kvd_status check_pass(kvd_scan *scan, const struct slot_map *map)
{
    struct slot_scan *state = &scan->slots;
    struct session_facts session = router_session(scan->client->router, scan->node);
    bool broke = !session.link || session.id != scan->session;
    struct slot_set kept = {0};
    bool spoilt = false;

    for (uint32_t i = 0; i < map->slot_count; i++) {
        const struct slot *slot = &map->slots[i];
        if (!slot_set_has(&state->in_pass, i))
            continue;
        if (!broke && leads(slot, scan->node) && slot->term <= state->epoch)
            slot_set_put(&kept, i, true);
        else
            spoilt |= slot_set_has(&state->given, i) || (scan->only[0] && scan->has_stepped);
    }
    state->in_pass = kept;
    if (broke)
        state->epoch = 0;
    if (!spoilt)
        return KVD_OK;
    return REFUSE(STATUS_UNAVAILABLE,
                  "node %s: %s during the scan, so going on may repeat keys; try again once "
                  "`kvctl cluster wait` returns",
                  map->members[scan->node].name, broke ? "the connection broke" : "slots moved");
}

/* The member may have gained slots since the pass began, or lead some that are done. */
static kvd_status keep_keys_of_pass(kvd_scan *scan, const struct slot_map *map)
{
    struct bytes *payload = &scan->call.reply.payload;
    struct decoder in = {.rest = *payload};

    for (payload->size = 0; in.rest.size > 0;) {
        const uint8_t *entry = in.rest.data;
        size_t size = decode_u16(&in);
        if (in.failed || size > in.rest.size)
            return REFUSE(STATUS_PROTOCOL, "the server sent a malformed list of keys");

        uint32_t slot = slot_map_slot_of(map, placement_hash(bytes_of(in.rest.data, size)));
        in.rest = bytes_of(in.rest.data + size, in.rest.size - size);
        if (slot_set_has(&scan->slots.in_pass, slot)) {
            slot_set_put(&scan->slots.given, slot, true);
            memmove(scan->payload + payload->size, entry, sizeof(uint16_t) + size);
            payload->size += sizeof(uint16_t) + size;
        }
    }
    return KVD_OK;
}

static void advance(kvd_scan *scan)
{
    struct slot_scan *state = &scan->slots;
    struct call *call = &scan->call;

    scan->has_stepped = true;
    call->request.number = call->reply.number;
    if (call->request.number != 0 ||
        ++call->worker < router_session(scan->client->router, scan->node).workers)
        return;
    for (size_t i = 0; i < COUNT_OF(state->done.words); i++)
        state->done.words[i] |= state->in_pass.words[i];
    member_add(&state->passed, scan->node);
    state->epoch = 0;
}

/* KVD_PENDING if nothing came of it, and it is to be tried again after news. */
static kvd_status call_in_pass(kvd_scan *scan)
{
    struct router *router = scan->client->router;
    kvd_status status = check_pass(scan, router_slots(router));
    if (status != KVD_OK || scan->slots.epoch == 0)
        return status != KVD_OK ? status : KVD_PENDING;

    uint32_t epoch = router_slots(router)->epoch;
    status = handle_call(scan->client, scan->node, &scan->call);
    if (scan_members_changed(scan))
        return KVD_OK;
    if (status == KVD_OK) {
        /* A session that ended after its reply has still given a true one, but no next. */
        if (router_slots(router)->epoch != epoch || !router_session(router, scan->node).link)
            status = check_pass(scan, router_slots(router));
        if (status == KVD_OK && scan->slots.epoch == 0)
            return KVD_PENDING;
        if (status == KVD_OK)
            status = keep_keys_of_pass(scan, router_slots(router));
        if (status == KVD_OK)
            advance(scan);
        return status;
    }

    struct session_facts session = router_session(router, scan->node);
    bool broke = !session.link || session.id != scan->session;
    if (status == KVD_WRONG_OWNER || (broke && status != KVD_TIMEOUT))
        return KVD_PENDING;
    if (status == KVD_UNAVAILABLE)
        return REFUSE(STATUS_UNAVAILABLE,
                      "node %s cannot serve some of its slots; see `kvctl cluster`, and try again",
                      placement_map_name(router_map(router), scan->node));
    return status;
}

static kvd_status give_up(const kvd_scan *scan)
{
    const struct router *router = scan->client->router;

    if (!router_slots(router))
        return REFUSE(STATUS_UNAVAILABLE, "no node has the cluster's map yet; see their logs, "
                                          "check that they reach etcd, and try again");
    if (!router_session(router, scan->node).link)
        return REFUSE(STATUS_UNAVAILABLE,
                      "%s. No other node has taken its slots over; see `kvctl cluster`, and try "
                      "again",
                      router_node_error(router, scan->node)->text);
    return REFUSE(STATUS_UNAVAILABLE,
                  "node %s does not serve all its slots; see `kvctl cluster`, and try again",
                  placement_map_name(router_map(router), scan->node));
}

static kvd_status try_step(kvd_scan *scan)
{
    struct slot_scan *state = &scan->slots;
    const struct slot_map *map = router_slots(scan->client->router);

    if (map && state->epoch == 0)
        choose_pass(scan, map);
    if (state->complete)
        return KVD_OK;
    return state->epoch != 0 ? call_in_pass(scan) : KVD_PENDING;
}

kvd_status scan_step_by_slots(kvd_scan *scan)
{
    struct router *router = scan->client->router;
    uint64_t deadline_ns = router_deadline_ns(router);
    kvd_status status = (kvd_status)router_check_process(router, handle_last_error());

    /* A node that leads nothing is not asked, so nobody would tell us that our map is old. */
    if (status == KVD_OK && scan->only[0] && !scan->has_stepped && router_slots(router)) {
        member_set serving;
        member_set left = members_left(scan, router_slots(router), &serving);
        if (!member_any(&left))
            router_survey(router);
    }
    while (status == KVD_OK && !scan_members_changed(scan) &&
           (status = try_step(scan)) == KVD_PENDING) {
        status = router_is_past(router, deadline_ns) ? give_up(scan) : KVD_OK;
        if (status == KVD_OK)
            router_await_news(router);
    }
    if (status != KVD_OK || scan->slots.complete)
        scan->call.reply.payload.size = 0;
    return status;
}
