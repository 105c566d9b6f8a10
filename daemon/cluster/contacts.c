/* Heartbeats with the other members, the leases that they bring, and maps that come that way. */
#include <stdlib.h>

#include "daemon/cluster/agent_private.h"

#define LEAST_PAUSE_NS NS_PER_MS
#define LEAST_TIMEOUT_NS (2 * NS_PER_S)
/* etcd is asked first, and mostly answers within this. */
#define FETCH_AFTER_NS (10 * NS_PER_MS)

enum { BEATS_A_LEASE = 4 };

static void returned(struct peer *peer, struct call *call, bool answered)
{
    struct contact *contact = CONTAINER_OF(peer, struct contact, peer);

    if (!answered)
        call->op.status = KVD_UNAVAILABLE;
    if (call == &contact->beat) {
        contact->is_beating = false;
        contact->has_answer = true;
    } else {
        contact->agent->fetch.is_out = false;
    }
}

static uint64_t usual_pause_ns(const struct agent *agent)
{
    return agent_lease_ns(agent) / BEATS_A_LEASE;
}

static void hurry(struct contact *contact)
{
    contact->pause_ns = LEAST_PAUSE_NS;
    contact->beat_ns = 0;
}

void contacts_hurry(struct agent *agent)
{
    for (uint32_t member = 0; member < MOST_MEMBERS; member++)
        if (agent->contacts[member])
            hurry(agent->contacts[member]);
}

/*
 * Restarts the count of members' silence when the lease changes. Measured by a shorter lease, every
 * member would seem overdue. Measured by a longer one, a member that is down would seem to be back.
 */
void contacts_follow_lease(struct agent *agent, bool is_shorter)
{
    agent->awake_ns = is_shorter ? agent->now_ns : agent->awake_ns;
    for (uint32_t member = 0; member < MOST_MEMBERS; member++)
        if (agent->contacts[member] && (is_shorter || agent->contacts[member]->is_down))
            agent->contacts[member]->known_ns = agent->now_ns;
}

/* To hurry all members at each map would cost a large cluster the square of its size. */
void contacts_hurry_partners(struct agent *agent, const struct slot_map *old)
{
    for (uint32_t number = 0; number < old->slot_count; number++) {
        const struct slot *slot = &agent->map->slots[number];

        if (!slot_copy_of(slot, agent->self) ||
            memcmp(slot, &old->slots[number], sizeof *slot) == 0)
            continue;
        for (uint32_t i = 0; i < slot->count; i++)
            if (agent->contacts[slot->copies[i].member])
                hurry(agent->contacts[slot->copies[i].member]);
    }
}

static void hear_of(struct agent *agent, uint32_t epoch, uint32_t member)
{
    if (epoch <= MAX(agent->map->epoch, agent->rumoured_epoch))
        return;
    if (agent->rumoured_epoch <= agent->map->epoch)
        agent->rumoured_ns = agent->now_ns;
    agent->rumoured_epoch = epoch;
    agent->rumoured_at = member;
    agent->etcd.read_ns = agent->etcd.pause_ns == 0 ? 0 : agent->etcd.read_ns;
}

static void take_standing(struct contact *contact, const struct heartbeat *answer)
{
    struct agent *agent = contact->agent;
    struct standing *standing = &agent->orders.members[contact->member];

    agent->orders_changed = true;
    agent->orders_urgent |= answer->emptied_epoch > standing->emptied_epoch ||
                            answer->doubts_epoch > standing->doubts_epoch ||
                            agent->report.wants_room;
    standing->emptied_epoch = MAX(standing->emptied_epoch, answer->emptied_epoch);
    standing->doubts_epoch = MAX(standing->doubts_epoch, answer->doubts_epoch);
    standing->memory_room = answer->memory_room;
    standing->disk_room = answer->disk_room;
    standing->memory_used = answer->memory_used;
    standing->room_serial++;
    contact->figures_ns = contact->asked_ns;
    if (!answer->grants)
        return;
    if (contact->heard_ns == 0 || agent->now_ns - contact->heard_ns > agent_lease_ns(agent))
        contact->steady_ns = agent->now_ns;
    contact->heard_ns = agent->now_ns;
    contact->offered_lease_ns = contact->asked_lease_ns +
                                NS_PER_MS * MIN(answer->lease_ms, (uint32_t)SLOT_MAP_MOST_LEASE_MS);
    contact->offered_epoch = answer->epoch;
}

static void take_answer(struct contact *contact)
{
    struct agent *agent = contact->agent;
    const struct standing *standing = &agent->orders.members[contact->member];
    struct heartbeat answer;

    contact->has_answer = false;
    contact->was_tried = true;
    contact->epoch = 0;
    if (contact->beat.op.status != KVD_OK ||
        !heartbeat_decode(contact->beat.reply.payload, &answer) ||
        answer.cluster_id != agent->map->cluster_id)
        return;
    contact->epoch = answer.epoch;
    hear_of(agent, answer.epoch, contact->member);
    if (answer.incarnation != contact->incarnation)
        return;
    if (strcmp(contact->peer.name, agent->identity.name) == 0) {
        contact->is_twin = true;
        return;
    }
    take_standing(contact, &answer);
    if (answer.grants &&
        MIN(standing->emptied_epoch, standing->doubts_epoch) >= agent->map->epoch &&
        contact->beat_ns != 0) {
        contact->beat_ns += usual_pause_ns(agent) - contact->pause_ns;
        contact->pause_ns = usual_pause_ns(agent);
    }
}

/* A lease counts only once the node has the map that it names, which may take slots from it. */
static void take_lease(struct contact *contact)
{
    struct agent *agent = contact->agent;
    struct standing *standing = &agent->orders.members[contact->member];

    if (contact->offered_lease_ns <= standing->lease_ns ||
        contact->offered_epoch > agent->map->epoch)
        return;
    agent->orders_urgent |= standing->lease_ns <= agent->server->config.lease_ns();
    agent->orders_changed = true;
    standing->lease_ns = contact->offered_lease_ns;
}

static void beat(struct contact *contact)
{
    struct agent *agent = contact->agent;
    struct encoder out = {.data = contact->request, .capacity = sizeof contact->request};

    contact->pause_ns = MIN(2 * contact->pause_ns, usual_pause_ns(agent));
    contact->beat_ns = agent->now_ns + contact->pause_ns;
    contact->asked_ns = agent->now_ns;
    if (!contact->peer.session)
        peer_dial(&contact->peer, &agent->map->members[contact->member]);
    if (!peer_is_open(&contact->peer))
        return;

    heartbeat_encode(&out, &(struct heartbeat){.cluster_id = agent->map->cluster_id,
                                               .incarnation = agent->identity.incarnation,
                                               .member = agent->self,
                                               .epoch = agent->map->epoch});
    contact->beat = (struct call){
        .op = {.value = contact->answer, .size = sizeof contact->answer},
        .request = {.code = OP_HEARTBEAT, .options = OP_VALUE, .value = encoded(&out)}};
    contact->is_beating = true;
    contact->asked_lease_ns = agent->server->config.lease_ns();
    peer_submit(&contact->peer, &contact->beat);
}

/*
 * A map that could not be fetched still exists. If etcd has lost it, a proposal would make another
 * under the same epoch, so the node waits for the member to tell of it again or to write it back.
 */
static void end_fetch(struct agent *agent)
{
    if (agent->rumoured_epoch > agent->map->epoch) {
        agent->etcd.withheld_epoch = agent->rumoured_epoch;
        agent->etcd.withheld_ns = agent->now_ns + agent_lease_ns(agent);
    }
    free(agent->fetch.bytes);
    agent->fetch = (struct fetch){0};
    agent->rumoured_epoch = 0;
}

/* All that was known of a member is void once it has restarted. */
static struct contact *contact_for(struct agent *agent, uint32_t member)
{
    struct contact *contact = agent->contacts[member];
    const struct slot_member *entry = &agent->map->members[member];
    uint64_t incarnation = entry->incarnation;

    if (contact && contact->incarnation == incarnation)
        return contact;
    if (contact)
        peer_close(&contact->peer);
    else if (!(contact = agent->contacts[member] = calloc(1, sizeof *contact)))
        return NULL;
    *contact = (struct contact){
        .peer = {.loop = agent->config.loop, .group = &agent->group, .returned = returned},
        .agent = agent,
        .member = member,
        .incarnation = incarnation,
        .known_ns = agent->now_ns,
        .joined = entry->joined,
        .is_down = contact->is_down && contact->joined == entry->joined};
    hurry(contact);
    if (member != agent->self)
        agent->orders.members[member] =
            (struct standing){.room_serial = agent->orders.members[member].room_serial};
    return contact;
}

static bool is_to_call(const struct agent *agent, uint32_t member)
{
    return member != agent->self && agent->map->members[member].status < MEMBER_FORCED;
}

bool contacts_all_have_map(const struct agent *agent, uint64_t since_ns)
{
    for (uint32_t member = 0; member < agent->map->member_count; member++) {
        const struct slot_member *entry = &agent->map->members[member];
        const struct contact *contact = agent->contacts[member];

        if (!is_to_call(agent, member) || strcmp(entry->name, agent->identity.name) == 0)
            continue;
        if (!contact || contact->incarnation != entry->incarnation ||
            contact->epoch < agent->map->epoch || contact->figures_ns < MAX(since_ns, 1U))
            return false;
    }
    return true;
}

static void step(struct contact *contact)
{
    struct agent *agent = contact->agent;

    if (peer_is_open(&contact->peer))
        peer_poll(&contact->peer, agent->now_ns);
    if (contact->has_answer)
        take_answer(contact);
    take_lease(contact);
    if (contact->peer.ended) {
        peer_close(&contact->peer);
        contact->was_tried = true;
        contact->epoch = 0;
    }
    if (agent->report.wants_room && contact->heard_ns >= contact->asked_ns)
        contact->beat_ns = MIN(contact->beat_ns, contact->asked_ns + LEAST_PAUSE_NS);
    /* Each heartbeat renews this node's leases, so one that is unwell must send none. */
    if (!contact->is_beating && agent->is_healthy && agent_is_time(agent, contact->beat_ns))
        beat(contact);
}

static void take_page(struct agent *agent)
{
    struct fetch *fetch = &agent->fetch;
    const struct wire_reply *reply = &fetch->call.reply;
    struct slot_map *map;
    struct error ignored;

    if (fetch->call.op.status != KVD_OK || reply->payload.size == 0 ||
        reply->size > SLOT_MAP_MOST_BYTES || (fetch->size > 0 && reply->version != fetch->epoch)) {
        end_fetch(agent);
        return;
    }
    fetch->epoch = reply->version;
    fetch->size += reply->payload.size;
    if (fetch->size < reply->size)
        return;

    if (slot_map_decode(bytes_of(fetch->bytes, fetch->size), &map, &ignored) == STATUS_OK) {
        if (map->cluster_id == agent->map->cluster_id && map->epoch > agent->map->epoch &&
            agent_map_may_become(agent, map))
            agent_adopt(agent, map);
        else
            free(map);
    }
    end_fetch(agent);
}

static void fetch_map(struct agent *agent)
{
    struct fetch *fetch = &agent->fetch;

    if (fetch->is_out)
        return;
    if (fetch->from)
        take_page(agent);
    if (!fetch->from) {
        if (agent->rumoured_epoch <= agent->map->epoch ||
            !agent_is_time(agent, agent->rumoured_ns + FETCH_AFTER_NS))
            return;
        fetch->from =
            agent->rumoured_at < MOST_MEMBERS ? agent->contacts[agent->rumoured_at] : NULL;
        fetch->bytes = malloc(SLOT_MAP_MOST_BYTES + WIRE_MAX_INLINE);
    }
    if (!fetch->from || !fetch->bytes || !peer_is_open(&fetch->from->peer)) {
        end_fetch(agent);
        return;
    }
    fetch->call =
        (struct call){.op = {.value = fetch->bytes + fetch->size, .size = WIRE_MAX_INLINE},
                      .request = {.code = OP_MAP,
                                  .options = OP_NUMBER | OP_IF_VERSION,
                                  .number = fetch->size,
                                  .if_version = agent->map->epoch}};
    fetch->is_out = true;
    peer_submit(&fetch->from->peer, &fetch->call);
}

void contacts_step(struct agent *agent)
{
    uint32_t at;

    if (!agent->map)
        return;
    agent->group.timeout_ns = MAX(2 * agent_lease_ns(agent), LEAST_TIMEOUT_NS);
    agent->group.urgency_ns = agent_lease_ns(agent);
    uint32_t epoch = desk_read(&agent->desk, agent->visitors, &at);
    hear_of(agent, epoch, at);

    /* Until it is in the map, it also calls whoever has its name there. */
    for (uint32_t member = 0; member < agent->map->member_count; member++) {
        struct contact *contact = contact_for(agent, member);

        if (!contact)
            agent_is_time(agent, agent->now_ns + usual_pause_ns(agent));
        else if (is_to_call(agent, member))
            step(contact);
    }
    fetch_map(agent);
}

void contacts_arm(struct agent *agent)
{
    for (uint32_t member = 0; agent->map && member < agent->map->member_count; member++) {
        struct contact *contact = agent->contacts[member];

        if (!contact || contact->incarnation != agent->map->members[member].incarnation) {
            agent_is_time(agent, agent->now_ns + LEAST_PAUSE_NS);
            continue;
        }
        if (peer_is_open(&contact->peer) && peer_arm(&contact->peer))
            agent->due_ns = MIN(agent->due_ns, contact->peer.due_ns);
        else if (contact->peer.session || contact->peer.ended)
            agent->due_ns = 0;
        if (contact->has_answer)
            agent->due_ns = 0;
        if (is_to_call(agent, member) && !contact->is_beating && agent->is_healthy)
            agent->due_ns = MIN(agent->due_ns, contact->beat_ns);
    }
    if (agent->fetch.from && !agent->fetch.is_out)
        agent->due_ns = 0;
}

void contacts_close(struct agent *agent)
{
    for (uint32_t member = 0; member < MOST_MEMBERS; member++) {
        if (agent->contacts[member])
            peer_close(&agent->contacts[member]->peer);
        free(agent->contacts[member]);
    }
    free(agent->fetch.bytes);
}
