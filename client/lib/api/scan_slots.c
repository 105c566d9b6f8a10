/*
 * Listing and clearing the keys of a managed cluster, whose slots may move meanwhile.
 *
 * A *pass* goes through one worker of one member, for the slots that have come as far as that
 * worker's range. A slot that moves, or that a reply leaves out, drops out of the pass and joins a
 * later one. The other slots go on undisturbed.
 */
#include <stdlib.h>

#include "client/lib/api/scan_private.h"
#include "client/lib/api/slot_progress.h"
#include "proto/wire/listing.h"

/* A cut takes 24 bytes. With this many, every slot can be cut short by 16 different workers. */
enum { MOST_CUTS = 16 * SLOT_COUNT };

struct pass {
    struct slot_set slots;
    uint32_t count; /* of those; 0 between passes */
    uint32_t workers;
    uint32_t holes_epoch;
    struct cut reached;
};

struct slot_scan {
    struct pass pass;
    uint32_t epoch; /* of the map that the slots have followed */
    uint32_t cut_count;
    bool lost_cut;
    uint8_t request[LISTING_SLOTS_SIZE];
    uint32_t slot_count;
    struct slot_progress slots[];
};

static bool is_clear(const kvd_scan *scan)
{
    return scan->call.request.code == OP_CLEAR;
}

static kvd_status set_out(kvd_scan *scan, const struct slot_map *map)
{
    struct slot_scan *state = calloc(1, sizeof *state + map->slot_count * sizeof *state->slots);
    int only = scan->only[0] ? slot_map_find(map, scan->only) : -1;

    if (!state)
        return REFUSE(STATUS_NO_MEMORY, "out of memory for a scan");
    state->slot_count = map->slot_count;
    for (uint32_t i = 0; i < map->slot_count && scan->only[0]; i++)
        if ((int)slot_primary(&map->slots[i]) != only)
            slot_progress_finish(&state->slots[i]);
    scan->slots = state;
    return KVD_OK;
}

void scan_forget_slots(kvd_scan *scan)
{
    for (uint32_t i = 0; scan->slots && i < scan->slots->slot_count; i++)
        slot_progress_finish(&scan->slots->slots[i]);
    free(scan->slots);
    scan->slots = NULL;
    scan->complete = false;
}

/* A clear needs no cuts, since it does not find again what it has deleted. */
static void drop_from_pass(kvd_scan *scan, uint32_t slot)
{
    struct slot_scan *state = scan->slots;
    struct slot_progress *progress = &state->slots[slot];
    uint32_t had = progress->cut_count;

    if (!slot_set_has(&state->pass.slots, slot))
        return;
    slot_set_put(&state->pass.slots, slot, false);
    state->pass.count--;
    if (is_clear(scan) || state->pass.reached.cursor == 0)
        return;
    if (state->cut_count == MOST_CUTS || !slot_progress_cut(progress, &state->pass.reached))
        state->lost_cut = true;
    state->cut_count += progress->cut_count - had;
}

static void drop_all_from_pass(kvd_scan *scan)
{
    for (uint32_t i = 0; scan->slots->pass.count > 0; i++)
        drop_from_pass(scan, i);
}

static void follow(kvd_scan *scan, const struct slot_map *map)
{
    struct slot_scan *state = scan->slots;

    if (state->epoch == map->epoch)
        return;
    state->epoch = map->epoch;
    for (uint32_t i = 0; i < map->slot_count; i++)
        if (!slot_progress_follow(&state->slots[i], &map->slots[i], map->epoch))
            drop_from_pass(scan, i);
}

static bool is_ready_at(const struct slot_scan *state, const struct slot_map *map, uint32_t slot,
                        uint32_t member)
{
    return state->slots[slot].member == member &&
           slot_progress_is_ready(&state->slots[slot], &map->slots[slot], map->epoch);
}

/* Begins a pass at the member's first worker that has anything to do from that position on. */
static bool begin_pass(kvd_scan *scan, const struct slot_map *map, uint32_t member, uint64_t from)
{
    struct slot_scan *state = scan->slots;
    const struct slot_progress *first = NULL;

    for (uint32_t i = 0; i < map->slot_count; i++)
        if (is_ready_at(state, map, i, member) && state->slots[i].from >= from &&
            (!first || state->slots[i].from < first->from))
            first = &state->slots[i];
    if (!first || !router_reach(scan->client->router, member))
        return false;

    uint32_t workers = router_session(scan->client->router, member).workers;
    uint32_t worker = placement_worker(first->from << 32, workers);
    struct pass *pass = &state->pass;

    *pass = (struct pass){.workers = workers, .reached.end = position_after(worker, workers)};
    for (uint32_t i = 0; i < map->slot_count; i++) {
        const struct slot_progress *progress = &state->slots[i];
        if (is_ready_at(state, map, i, member) && progress->stage == first->stage &&
            progress->from >= first->from && progress->from < pass->reached.end) {
            slot_set_put(&pass->slots, i, true);
            pass->count++;
        }
    }
    scan->node = member;
    scan->call.worker = worker;
    scan->call.request.options =
        OP_NUMBER | OP_VALUE | (first->stage == STAGE_BACKUPS ? OP_OF_BACKUPS : 0);
    return true;
}

/*
 * Passes go round all the workers of all members, so that slots which keep arriving at one cannot
 * hold up the others. If no member is ready for one, scan->node is one to blame.
 */
static void choose_pass(kvd_scan *scan, const struct slot_map *map)
{
    struct slot_scan *state = scan->slots;
    const struct slot_progress *left = state->slots;

    while (left < state->slots + state->slot_count && left->stage == STAGE_DONE)
        left++;
    scan->complete = left == state->slots + state->slot_count;
    if (scan->complete || begin_pass(scan, map, scan->node, state->pass.reached.end))
        return;
    for (uint32_t i = 1; i <= map->member_count; i++)
        if (begin_pass(scan, map, (scan->node + i) % map->member_count, 0))
            return;
    scan->node = left->member;
}

static void finish_pass(struct slot_scan *state, const struct slot_map *map)
{
    for (uint32_t i = 0; i < map->slot_count; i++) {
        struct slot_progress *progress = &state->slots[i];
        if (!slot_set_has(&state->pass.slots, i))
            continue;
        state->cut_count -= progress->cut_count;
        slot_progress_advance(progress, state->pass.reached.end, state->pass.holes_epoch);
        slot_progress_follow(progress, &map->slots[i], map->epoch);
        state->cut_count += progress->cut_count;
    }
    state->pass.slots = (struct slot_set){0};
    state->pass.count = 0;
}

/* If this worker has cut all the slots short before, the pass need not go over that part again. */
static uint64_t cursor_of_cuts(const struct slot_scan *state)
{
    const struct cut *reached = &state->pass.reached;
    uint64_t cursor = UINT64_MAX;

    for (uint32_t i = 0; i < state->slot_count && cursor != 0; i++) {
        if (!slot_set_has(&state->pass.slots, i))
            continue;
        uint64_t own = slot_progress_cursor(&state->slots[i], reached->end, reached->seed);
        cursor = MIN(cursor, own);
    }
    return cursor;
}

/* Leaves in the payload the keys that are new to the caller. False if the list is malformed. */
static bool keep_new_keys(kvd_scan *scan, const struct slot_map *map, struct decoder *in)
{
    struct bytes *payload = &scan->call.reply.payload;

    while (in->rest.size > 0) {
        const uint8_t *entry = in->rest.data;
        struct bytes key = handle_decode_key(in);
        if (in->failed)
            return false;

        uint64_t hash = placement_hash(key);
        uint32_t slot = slot_map_slot_of(map, hash);
        if (slot_set_has(&scan->slots->pass.slots, slot) &&
            !slot_progress_covers(&scan->slots->slots[slot], key, hash)) {
            memmove(scan->payload + payload->size, entry, sizeof(uint16_t) + key.size);
            payload->size += sizeof(uint16_t) + key.size;
        }
    }
    return true;
}

static void narrow_pass(kvd_scan *scan, const struct listing_head *head)
{
    const struct pass *pass = &scan->slots->pass;

    /* The node has restarted, so the cursor or the range means something else to it. */
    if (head->workers != pass->workers ||
        (pass->reached.cursor != 0 && head->seed != pass->reached.seed))
        drop_all_from_pass(scan);
    if (memcmp(&head->slots, &pass->slots, sizeof pass->slots) == 0)
        return;
    for (uint32_t i = 0; i < scan->slots->slot_count; i++)
        if (!slot_set_has(&head->slots, i))
            drop_from_pass(scan, i);
}

static kvd_status take_reply(kvd_scan *scan, const struct slot_map *map)
{
    struct pass *pass = &scan->slots->pass;
    struct wire_reply *reply = &scan->call.reply;
    struct decoder in = {.rest = reply->payload};
    struct listing_head head;

    scan->deleted += reply->size;
    reply->payload.size = 0;
    listing_head_decode(&in, &head);
    if (!in.failed)
        narrow_pass(scan, &head);
    if (in.failed || !keep_new_keys(scan, map, &in))
        return REFUSE(STATUS_PROTOCOL, "the server sent a malformed list of keys");
    if (pass->count == 0)
        return KVD_PENDING;

    scan->has_stepped = true;
    pass->reached.seed = head.seed;
    if (is_clear(scan) && head.has_holes)
        pass->holes_epoch = head.epoch;
    if (reply->number == 0) {
        finish_pass(scan->slots, map);
        return KVD_OK;
    }
    uint64_t known = pass->reached.cursor == 0 ? cursor_of_cuts(scan->slots) : 0;
    pass->reached.cursor = MAX(reply->number, known);
    return KVD_OK;
}

/* KVD_PENDING if nothing came of it, and it is to be tried again after news. */
static kvd_status call_in_pass(kvd_scan *scan)
{
    struct router *router = scan->client->router;
    struct slot_scan *state = scan->slots;
    struct encoder slots = {.data = state->request, .capacity = sizeof state->request};
    uint64_t session_id = router_session(router, scan->node).id;

    listing_slots_encode(&slots, &state->pass.slots);
    scan->call.request.value = encoded(&slots);
    scan->call.request.number = state->pass.reached.cursor;
    kvd_status status = handle_call(scan->client, scan->node, &scan->call);
    if (scan_members_changed(scan))
        return KVD_OK;
    follow(scan, router_slots(router));
    if (status == KVD_OK)
        return take_reply(scan, router_slots(router));
    if (state->pass.count == 0)
        return KVD_PENDING;

    drop_all_from_pass(scan);
    struct session_facts session = router_session(router, scan->node);
    bool broke = !session.link || session.id != session_id;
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

/* With `may_call` false, it only brings scan->node and scan->complete up to date. */
static kvd_status try_step(kvd_scan *scan, bool may_call)
{
    const struct slot_map *map = router_slots(scan->client->router);

    if (!map)
        return KVD_PENDING;
    if (!scan->slots && set_out(scan, map) != KVD_OK)
        return KVD_NO_MEMORY;
    follow(scan, map);
    if (scan->slots->lost_cut) {
        scan->slots->lost_cut = false;
        return REFUSE(STATUS_NO_MEMORY, "the scan has no memory left for the slots that have "
                                        "moved under it, so going on may repeat keys");
    }
    if (scan->slots->pass.count == 0)
        choose_pass(scan, map);
    if (scan->complete)
        return KVD_OK;
    return scan->slots->pass.count > 0 && may_call ? call_in_pass(scan) : KVD_PENDING;
}

kvd_status scan_step_by_slots(kvd_scan *scan)
{
    struct router *router = scan->client->router;
    kvd_status status = (kvd_status)router_check_process(router, handle_last_error());

    /* A scan of one member chooses its slots only once, so it needs the newest map for that. */
    if (status == KVD_OK && scan->only[0] && !scan->slots)
        router_survey(router);

    uint64_t deadline_ns = router_deadline_ns(router);
    for (bool late = false; status == KVD_OK && !scan_members_changed(scan) &&
                            (status = try_step(scan, !late)) == KVD_PENDING;) {
        if (late)
            return give_up(scan);
        router_await_news(router);
        late = router_is_past(router, deadline_ns);
        status = KVD_OK;
    }
    return status;
}

void scan_pass_over_slots(kvd_scan *scan)
{
    struct slot_scan *state = scan->slots;
    bool any = false;

    for (uint32_t i = 0; state && i < state->slot_count; i++) {
        if (state->slots[i].stage != STAGE_DONE && state->slots[i].member == scan->node) {
            drop_from_pass(scan, i);
            slot_progress_finish(&state->slots[i]);
            any = true;
        }
    }
    /* If no slot was waiting for that node, the failure has another cause, and would come again. */
    scan->complete = !any;
}
