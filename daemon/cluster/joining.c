/* A node's way into the map, and the note that tells its next start how far to trust its data. */
#include <stdlib.h>

#include "daemon/base/log.h"
#include "daemon/cluster/agent_private.h"
#include "daemon/cluster/seal.h"

#define RETRY_NS (100 * NS_PER_MS)
#define LEAST_PATIENCE_NS NS_PER_S /* for another member's first answer */

static enum status refuse_strangers_data(struct error *err)
{
    return FAIL(err, STATUS_WRONG_OWNER,
                "storage.dir holds keys that do not belong to this cluster, and joining would "
                "delete them; start with an empty storage.dir, and bring the keys in with kvctl "
                "dump and load");
}

/* Whether the directory of the member that joined at that epoch, if any, may serve this node. */
static enum status check_owner(const struct slot_map *map, uint32_t joined, const char *node,
                               struct error *err)
{
    if (joined == 0 || joined > map->epoch)
        return STATUS_OK;
    for (const struct slot_member *at = map->members; at < map->members + map->member_count; at++) {
        if (at->joined != joined || at->status >= MEMBER_FORCED)
            continue;
        if (strcmp(at->name, node) == 0)
            return STATUS_OK;
        return FAIL(err, STATUS_WRONG_OWNER,
                    "storage.dir belongs to node %s, and this is node %s; correct cluster.node or "
                    "storage.dir",
                    at->name, node);
    }
    return FAIL(err, STATUS_WRONG_OWNER,
                "storage.dir belongs to a node that has been removed from the cluster; to join as "
                "a new member, empty it");
}

enum status agent_check_start(const struct secret_pair *secrets, const char *map_name,
                              const char *node, struct bytes note, bool has_files,
                              struct bytes value, struct error *err)
{
    struct note noted = {0};
    struct slot_map *map;

    if (note.size > 0 && note_decode(note, &noted, err) != STATUS_OK)
        return err->status;
    if (value.size == 0)
        return STATUS_OK;
    if (seal_open(secrets, map_name, noted.tentative ? 0 : noted.cluster_id, value, &map, err))
        return err->status;

    enum status status = has_files && map->cluster_id != noted.cluster_id
                             ? refuse_strangers_data(err)
                             : check_owner(map, noted.joined, node, err);
    free(map);
    return status;
}

static bool has_keys(const struct server *server)
{
    for (uint32_t i = 0; i < server->config.workers; i++) {
        struct store_stats stats;

        store_read_stats(partition_store(server->workers[i]->partition), &stats);
        if (stats.keys > 0)
            return true;
    }
    return false;
}

enum status joining_read_note(struct agent *agent, struct error *err)
{
    struct note note = {.standing = agent->desk.has_disk ? COPY_LOST : COPY_NO_DISK,
                        .tentative = true};
    struct slot_map *map;

    if (agent->config.note.size > 0 && note_decode(agent->config.note, &note, err) != STATUS_OK)
        return err->status;
    agent->config.note = bytes_of(NULL, 0);
    agent->note.cluster_id = note.cluster_id;
    agent->note.is_tentative = note.tentative;
    agent->note.standing = note.standing;
    agent->note.starts_before = note.starts;
    agent->note.joined = note.joined;
    agent->note.has_keys = has_keys(agent->server);
    agent->identity.starts = note.starts + 1;
    if (note.tentative)
        return STATUS_OK;
    if (slot_map_decode(seal_content(note.sealed_map), &map, err) != STATUS_OK) {
        error_prefix(err, "cannot use the map in the file " NOTE_NAME " in storage.dir");
        return err->status;
    }
    return agent_adopt(agent, map) ? STATUS_OK
                                   : FAIL(err, STATUS_NO_MEMORY, "no memory for the cluster's map");
}

static void take_first_map(struct agent *agent)
{
    if (agent->map->cluster_id != agent->note.cluster_id) {
        agent->note.standing = agent->desk.has_disk ? COPY_LOST : COPY_NO_DISK;
        if (agent->note.has_keys) {
            refuse_strangers_data(&agent->end);
            return;
        }
    }
    agent->note.cluster_id = agent->map->cluster_id;
    agent->note.is_tentative = false;
}

static void lose_place(struct agent *agent)
{
    const struct slot_member *entry = &agent->map->members[agent->self];

    if (entry->joined == agent->note.joined && entry->status < MEMBER_FORCED)
        error_set(&agent->end, STATUS_WRONG_OWNER,
                  "another kvd has joined as node %s while this one did not answer; give each node "
                  "a cluster.node of its own",
                  agent->identity.name);
    else
        error_set(&agent->end, STATUS_CANCELLED, "this node has been removed from the cluster");
}

void joining_take_map(struct agent *agent)
{
    int found = slot_map_find(agent->map, agent->identity.name);
    const struct slot_member *entry = &agent->map->members[MAX(found, 0)];

    if (agent->note.is_tentative)
        take_first_map(agent);
    agent->note.version++;
    if (found >= 0 && entry->incarnation == agent->identity.incarnation &&
        (agent->self == HEARTBEAT_NO_MEMBER || agent->self == (uint32_t)found)) {
        if (agent->self == HEARTBEAT_NO_MEMBER)
            agent->note.entered_version = agent->note.version;
        agent->self = (uint32_t)found;
        agent->note.joined = entry->joined;
    } else if (agent->self != HEARTBEAT_NO_MEMBER) {
        lose_place(agent);
    } else if (found >= 0 && entry->starts > agent->note.starts_before) {
        /* The node has run with another directory since this one, which may be an old backup. */
        agent->note.standing = MAX(agent->note.standing, COPY_PARTIAL);
        agent->identity.starts = MAX(agent->identity.starts, entry->starts + 1);
    }
}

/* Until the workers have had a view, the data is as it was at the start. */
static struct bytes encode_note(const struct agent *agent, enum copy_state as_member)
{
    return note_encode(&(struct note){
        .cluster_id = agent->note.cluster_id,
        .tentative = agent->note.is_tentative,
        .starts = agent->identity.starts,
        .joined = agent->note.joined,
        .standing = agent->self == HEARTBEAT_NO_MEMBER ? agent->note.standing : as_member,
        .sealed_map = agent->sealed});
}

struct bytes agent_last_note(const struct agent *agent)
{
    if (!agent->desk.has_disk || agent->self == HEARTBEAT_NO_MEMBER)
        return bytes_of(NULL, 0);
    return encode_note(agent, COPY_RESTARTED);
}

void agent_note_stored(struct agent *agent, const struct error *failure)
{
    free((void *)agent->note.storing.data);
    agent->note.storing = bytes_of(NULL, 0);
    if (failure && agent->note.trouble.status == STATUS_OK && agent->is_member)
        log_warning("cannot keep the newest map on the disk: %s", failure->text);
    agent->note.trouble = failure ? *failure : (struct error){0};
    if (failure)
        agent->note.retry_ns = agent->server->config.now_ns() + RETRY_NS;
    else
        agent->note.stored_version = agent->note.storing_version;
}

void joining_step(struct agent *agent)
{
    struct agent_host *host = agent->config.host;

    if (agent_is_over(agent))
        return;
    if (!host->store_note)
        agent->note.stored_version = agent->note.version;
    if (agent->note.stored_version != agent->note.version && !agent->note.storing.data &&
        agent_is_time(agent, agent->note.retry_ns)) {
        agent->note.storing =
            encode_note(agent, agent->config.syncs_always ? COPY_RESTARTED : COPY_PARTIAL);
        agent->note.storing_version = agent->note.version;
        if (agent->note.storing.data)
            host->store_note(host, agent->note.storing);
        else
            agent_is_time(agent, agent->note.retry_ns = agent->now_ns + RETRY_NS);
    }
    if (!agent->is_member && agent->self != HEARTBEAT_NO_MEMBER &&
        agent->note.stored_version >= agent->note.entered_version) {
        member_set members = slot_map_members(agent->map, MEMBER_LEAVING);

        agent->is_member = true;
        log_info("%s the cluster as node %s; it has %u member%s, and keeps %u cop%s of each key",
                 agent->map->epoch == 1 ? "founded" : "joined", agent->identity.name,
                 member_total(&members), member_total(&members) == 1 ? "" : "s",
                 agent->map->replicas, agent->map->replicas == 1 ? "y" : "ies");
    }
}

static struct slot_map *found(struct agent *agent)
{
    /* If it is killed once the map has landed, its data must be known to belong there. */
    if (agent->note.cluster_id == 0) {
        if (!agent->server->config.random(&agent->note.cluster_id, sizeof agent->note.cluster_id))
            error_set(&agent->end, STATUS_SYSTEM, "cannot get random bytes: %m");
        agent->note.cluster_id |= 1;
        agent->note.standing = agent->desk.has_disk ? COPY_RESTARTED : COPY_NO_DISK;
        agent->note.version++;
        agent->due_ns = 0;
        return NULL;
    }

    struct slot_map *map = calloc(1, sizeof *map);
    if (map) {
        map->cluster_id = agent->note.cluster_id;
        map->lease_ms = agent->config.lease_ms;
        map->replicas = agent->config.replicas;
        map->slot_count = agent->config.slot_count;
        map->version_floor = agent->next_version;
        roster_found(map, &agent->identity);
    }
    return map;
}

/* Whether each member has said which map it has, or has had its chance. */
static bool has_asked_everyone(struct agent *agent)
{
    uint64_t patience_ns = MAX(agent_lease_ns(agent), LEAST_PATIENCE_NS);
    member_set members = slot_map_members(agent->map, MEMBER_LEAVING);

    EACH_MEMBER (member, members) {
        const struct slot_member *entry = &agent->map->members[member];
        const struct contact *contact = agent->contacts[member];

        if (!contact || contact->incarnation != entry->incarnation)
            return false;
        if (contact->is_twin)
            error_set(&agent->end, STATUS_EXISTS,
                      "a node named %s is already running at %s; give each node a cluster.node of "
                      "its own",
                      entry->name, entry->address);
        if (contact->is_twin || contact->epoch > agent->map->epoch ||
            (!contact->was_tried && !agent_is_time(agent, contact->known_ns + patience_ns)))
            return false;
    }
    return true;
}

static struct slot_map *enter(struct agent *agent)
{
    int namesake = slot_map_find(agent->map, agent->identity.name);
    struct rooms rooms = {.members = agent->orders.members};
    struct standing own;

    /* The name of a member that is being forced out is soon free. */
    if (check_owner(agent->map, agent->note.joined, agent->identity.name, &agent->end) ||
        (namesake >= 0 && agent->map->members[namesake].status == MEMBER_FORCED))
        return NULL;
    for (uint32_t member = 0; member < agent->map->member_count; member++)
        member_put(&rooms.heard, member, agent->orders.members[member].memory_used > 0);
    /* Its share is estimated from all that the others use, so all of its memory counts as room. */
    desk_measure(&agent->desk, &own);
    own.memory_room =
        MAX(own.memory_room, agent->server->config.memory + agent->server->config.gpu_memory);

    struct slot_map *map = slot_map_clone(agent->map);
    if (!map || roster_enter(map, &agent->identity, agent->note.standing, agent->next_version,
                             &rooms, own.memory_room, &agent->end) == STATUS_OK)
        return map;
    free(map);
    return NULL;
}

struct slot_map *joining_propose(struct agent *agent)
{
    if (agent->note.stored_version != agent->note.version ||
        (agent->map && !has_asked_everyone(agent)))
        return NULL;

    agent_is_time(agent, agent->now_ns + RETRY_NS); /* in case there is no memory */
    return agent->map ? enter(agent) : found(agent);
}

enum status agent_status(const struct agent *agent, struct error *err)
{
    if (agent_is_over(agent))
        return FAIL(err, agent->end.status, "%s", agent->end.text);
    if (agent->is_member)
        return STATUS_OK;
    if (agent->etcd.trouble.status != STATUS_OK)
        return FAIL(err, STATUS_PENDING, "%s", agent->etcd.trouble.text);
    if (agent->note.trouble.status != STATUS_OK)
        return FAIL(err, STATUS_PENDING, "%s", agent->note.trouble.text);
    return FAIL(err, STATUS_PENDING, "%s has yet to answer",
                agent->etcd.is_current ? "another member" : "etcd");
}
