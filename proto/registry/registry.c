#include "proto/registry/registry.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "proto/base/clock.h"
#include "proto/base/text.h"
#include "proto/registry/memcached.h"
#include "proto/registry/record.h"

enum { CLIENT_LIFETIME_S = 60, ABANDONED_AFTER_MS = 3500, ID_TEXT_SIZE = 17 };

struct registry {
    char cluster[WIRE_NAME_SIZE];
    struct secret_pair secrets;
    bool allow_anonymous;
    bool ignores_signatures;
    /*
     * Every node writes the member list to one key, so a node with the wrong secret could keep
     * spoiling it. Those who share a secret therefore keep a copy under a name derived from it.
     */
    char members_copy[ID_TEXT_SIZE];
    char second_copy[ID_TEXT_SIZE]; /* the same for the second secret */
    uint64_t rival_dated_ms;        /* of the last member list found that was not ours */
    uint64_t rival_renewed_ns;
    bool found_nothing; /* in the last read */
    size_t count;
    struct registry_server servers[ADDRESS_MAX_REGISTRIES];
};

/* Where a record lies. */
struct record_place {
    enum record_kind kind;
    char key[RECORD_KEY_SIZE];
    const struct secret *secret; /* that signs what is written there */
};

static struct record_place place_of(const struct registry *registry, enum record_kind kind,
                                    const char *name)
{
    static const char *const words[] = {
        [RECORD_MEMBERS] = "members", [RECORD_NODE] = "node", [RECORD_CLIENT] = "client"};
    struct record_place place = {.kind = kind, .secret = &registry->secrets.first};

    snprintf(place.key, sizeof place.key, "kvd:%s:%s%s%s", registry->cluster, words[kind],
             name[0] ? ":" : "", name);
    return place;
}

/* Where those who have one secret find their copy of a record. */
static struct record_place copy_of(struct record_place place, const char *copy,
                                   const struct secret *secret)
{
    size_t used = strlen(place.key);

    snprintf(place.key + used, sizeof place.key - used, ":%s", copy);
    place.secret = secret;
    return place;
}

static struct record_place second_copy_of(const struct registry *registry, enum record_kind kind,
                                          const char *name)
{
    return copy_of(place_of(registry, kind, name), registry->second_copy,
                   &registry->secrets.second);
}

static char *format_id(char out[ID_TEXT_SIZE], uint64_t id)
{
    snprintf(out, ID_TEXT_SIZE, "%016" PRIx64, id);
    return out;
}

static struct record_place client_place(const struct registry *registry, uint64_t id)
{
    char name[ID_TEXT_SIZE];

    return place_of(registry, RECORD_CLIENT, format_id(name, id));
}

static struct record_context context_of(const struct registry *registry,
                                        const struct record_place *place)
{
    return (struct record_context){place->kind,     place->key,
                                   place->secret,   registry->allow_anonymous,
                                   clock_unix_ms(), registry->ignores_signatures};
}

static void name_copy(char out[ID_TEXT_SIZE], const char *cluster, const struct secret *secret)
{
    uint8_t mac[SECRET_MAC_SIZE];

    secret_sign(secret, "registry key", bytes_of(cluster, strlen(cluster)), mac);
    format_id(out, load_u64(mac));
}

void registry_set_secrets(struct registry *registry, const struct secret_pair *secrets)
{
    registry->secrets = *secrets;
    name_copy(registry->members_copy, registry->cluster, &secrets->first);
    name_copy(registry->second_copy, registry->cluster, &secrets->second);
}

void registry_ignore_signatures(struct registry *registry)
{
    registry->ignores_signatures = true;
}

enum status registry_open(const struct endpoint *servers, size_t count, const char *cluster,
                          const struct secret *secret, struct registry **registry,
                          struct error *err)
{
    if (count == 0 || count > ADDRESS_MAX_REGISTRIES)
        return FAIL(err, STATUS_INVALID, "a registry has 1 to %d memcached servers, not %zu",
                    ADDRESS_MAX_REGISTRIES, count);
    if (!placement_name_is_valid(cluster))
        return FAIL(err, STATUS_INVALID,
                    "\"%s\" cannot name a cluster; use 1 to %d letters, digits, '.', '_' or '-'",
                    ESCAPED(cluster), WIRE_NAME_SIZE - 1);
    struct registry *made = calloc(1, sizeof *made);
    if (!made)
        return FAIL(err, STATUS_NO_MEMORY, "out of memory for the registry");

    snprintf(made->cluster, sizeof made->cluster, "%s", cluster);
    made->count = count;
    for (size_t i = 0; i < count; i++)
        made->servers[i].endpoint = servers[i];
    if (secret)
        registry_set_secrets(made, &(struct secret_pair){.first = *secret});
    *registry = made;
    return STATUS_OK;
}

void registry_close(struct registry *registry)
{
    if (!registry)
        return;
    for (size_t i = 0; i < registry->count; i++)
        registry_server_disconnect(&registry->servers[i]);
    explicit_bzero(&registry->secrets, sizeof registry->secrets);
    free(registry);
}

void registry_allow_anonymous(struct registry *registry)
{
    registry->allow_anonymous = true;
}

const struct error *registry_server_state(const struct registry *registry, size_t server)
{
    return &registry->servers[server].state;
}

bool registry_found_nothing(const struct registry *registry)
{
    return registry->found_nothing;
}

/* Leaves out the servers that lately made us wait in vain, unless all of them did. */
static size_t choose_servers(struct registry *registry, struct registry_server **chosen)
{
    uint64_t now_ns = clock_now_ns();
    size_t count = 0;

    for (size_t i = 0; i < registry->count; i++)
        if (registry->servers[i].slow_until_ns <= now_ns)
            chosen[count++] = &registry->servers[i];
    if (count == 0)
        for (; count < registry->count; count++)
            chosen[count] = &registry->servers[count];
    return count;
}

static enum status none_answered(const struct registry *registry, struct error *err)
{
    *err = registry->servers[0].state;
    if (registry->count > 1)
        error_prefix(err, "none of the registry's %zu servers answers", registry->count);
    return STATUS_UNAVAILABLE;
}

static enum status write_record(struct registry *registry, struct record_place place,
                                const struct node_record *node, struct error *err)
{
    uint8_t buffer[RECORD_MAX_SIZE];
    struct registry_server *chosen[ADDRESS_MAX_REGISTRIES];
    struct record_context context = context_of(registry, &place);
    struct bytes value = record_encode(buffer, &context, node);
    uint32_t lifetime_s = place.kind == RECORD_CLIENT ? CLIENT_LIFETIME_S : REGISTRY_LIFETIME_S;
    bool written = false;

    if (value.size == 0)
        return FAIL(err, STATUS_TOO_LARGE, "the record %s is beyond its bounds", place.key);
    for (size_t i = 0, count = choose_servers(registry, chosen); i < count; i++)
        written |= registry_server_set(chosen[i], place.key, value, lifetime_s) == STATUS_OK;
    return written ? STATUS_OK : none_answered(registry, err);
}

static enum status delete_record(struct registry *registry, struct record_place place)
{
    struct registry_server *chosen[ADDRESS_MAX_REGISTRIES];
    enum status status = STATUS_UNAVAILABLE;

    for (size_t i = 0, count = choose_servers(registry, chosen); i < count; i++)
        if (registry_server_delete(chosen[i], place.key) != STATUS_UNAVAILABLE)
            status = STATUS_OK;
    return status;
}

/* What one server has, from the least telling to the most. */
enum finding { FOUND_NO_SERVER, FOUND_NOTHING, FOUND_UNUSABLE, FOUND_DENIED, FOUND_GOOD };

static const char *const why_missing[] = {
    [RECORD_MEMBERS] = "; start its nodes, or if they are running compare this address with their "
                       "registry.servers and cluster.name",
    [RECORD_NODE] = "; start the node, or if it is running see its log",
    [RECORD_CLIENT] = "; give clients and nodes the same servers"};

static enum finding read_at(struct registry *registry, struct registry_server *server,
                            const struct record_place *place, struct record *record,
                            struct error *err)
{
    char name[ENDPOINT_TEXT_SIZE];
    uint8_t value[RECORD_MAX_SIZE];
    size_t size;
    enum status status = registry_server_get(server, place->key, value, sizeof value, &size);

    if (status == STATUS_UNAVAILABLE)
        return FOUND_NO_SERVER;
    endpoint_format(name, &server->endpoint);
    if (status == STATUS_NOT_FOUND) {
        error_set(err, status, "the memcached at %s has no record %s%s", name, place->key,
                  why_missing[place->kind]);
        return FOUND_NOTHING;
    }
    struct record_context context = context_of(registry, place);
    status = record_decode(bytes_of(value, size), &context, record, err);
    context.secret = &registry->secrets.second;
    if (status == STATUS_DENIED && context.secret->present)
        status = record_decode(bytes_of(value, size), &context, record, err);
    if (status == STATUS_OK)
        return FOUND_GOOD;
    error_set(err, status, "the record %s at %s %s", place->key, name, err->text);
    return status == STATUS_DENIED ? FOUND_DENIED : FOUND_UNUSABLE;
}

static enum status read_record(struct registry *registry, struct record_place place,
                               struct record *best, struct error *err)
{
    struct registry_server *chosen[ADDRESS_MAX_REGISTRIES];
    enum finding most = FOUND_NO_SERVER;

    for (size_t i = 0, count = choose_servers(registry, chosen); i < count; i++) {
        struct record record = {0};
        struct error reason = {0};
        enum finding found = read_at(registry, chosen[i], &place, &record, &reason);

        if (found == FOUND_GOOD && (most != FOUND_GOOD || record.dated_ms > best->dated_ms))
            *best = record;
        else if (found > most)
            *err = reason;
        most = MAX(most, found);
    }
    registry->found_nothing = most == FOUND_NOTHING;
    if (most == FOUND_NO_SERVER)
        return none_answered(registry, err);
    if (most == FOUND_GOOD)
        return STATUS_OK;
    return most == FOUND_DENIED ? STATUS_DENIED : STATUS_NOT_FOUND;
}

static enum status read_members(struct registry *registry, struct record *record, struct error *err)
{
    enum status status = STATUS_NOT_FOUND;

    if (registry->secrets.first.present)
        status = read_record(registry, place_of(registry, RECORD_MEMBERS, registry->members_copy),
                             record, err);
    if (status == STATUS_NOT_FOUND)
        status = read_record(registry, place_of(registry, RECORD_MEMBERS, ""), record, err);
    return status;
}

/* How many of a list's members publish that very list. */
static uint32_t count_backers(struct registry *registry, const struct members *members)
{
    struct node_record node;
    struct error ignored;
    uint32_t backers = 0;

    for (uint32_t i = 0; i < members->count; i++)
        backers += registry_read_node(registry, members->names[i], &node, &ignored) == STATUS_OK &&
                   members_equal(&node.members, members);
    return backers;
}

/*
 * Clients place their keys by the list that they find. So a node with wrong settings must not
 * replace one that more nodes back, unless nobody renews that any more.
 */
static bool may_write_members(struct registry *registry, const struct members *ours)
{
    struct record rival = {0};
    struct error ignored;

    if (read_members(registry, &rival, &ignored) != STATUS_OK ||
        members_equal(&rival.node.members, ours))
        return true;
    uint64_t now_ns = clock_now_ns();
    if (rival.dated_ms != registry->rival_dated_ms) {
        registry->rival_dated_ms = rival.dated_ms;
        registry->rival_renewed_ns = now_ns;
    }
    if (now_ns - registry->rival_renewed_ns > ABANDONED_AFTER_MS * NS_PER_MS)
        return true;
    uint32_t for_us = count_backers(registry, ours);
    uint32_t for_rival = count_backers(registry, &rival.node.members);
    return for_us != for_rival ? for_us > for_rival : ours->count > rival.node.members.count;
}

enum status registry_publish_node(struct registry *registry, const struct node_record *record,
                                  struct error *err)
{
    /* The node comes first, so that whoever finds the list finds a member too. */
    enum status status =
        write_record(registry, place_of(registry, RECORD_NODE, record->name), record, err);

    bool has_second = registry->secrets.second.present;
    if (status == STATUS_OK && has_second)
        status = write_record(registry, second_copy_of(registry, RECORD_NODE, record->name), record,
                              err);
    if (status != STATUS_OK || !may_write_members(registry, &record->members))
        return status;
    if (has_second &&
        write_record(registry, second_copy_of(registry, RECORD_MEMBERS, ""), record, err))
        return err->status;
    if (registry->secrets.first.present)
        status = write_record(registry, place_of(registry, RECORD_MEMBERS, registry->members_copy),
                              record, err);
    if (status == STATUS_OK)
        status = write_record(registry, place_of(registry, RECORD_MEMBERS, ""), record, err);
    return status;
}

void registry_withdraw_node(struct registry *registry, const char *name)
{
    struct members members;
    struct node_record other;
    char from[WIRE_NAME_SIZE];
    struct error ignored;

    if (registry->secrets.second.present)
        delete_record(registry, second_copy_of(registry, RECORD_NODE, name));
    if (delete_record(registry, place_of(registry, RECORD_NODE, name)) != STATUS_OK ||
        registry_read_members(registry, &members, from, &ignored) != STATUS_OK)
        return;
    for (uint32_t i = 0; i < members.count; i++)
        if (registry_read_node(registry, members.names[i], &other, &ignored) != STATUS_NOT_FOUND)
            return;
    if (registry->secrets.first.present)
        delete_record(registry, place_of(registry, RECORD_MEMBERS, registry->members_copy));
    delete_record(registry, place_of(registry, RECORD_MEMBERS, ""));
}

enum status registry_read_members(struct registry *registry, struct members *members,
                                  char from[WIRE_NAME_SIZE], struct error *err)
{
    struct record record = {0};
    enum status status = read_members(registry, &record, err);

    if (status != STATUS_OK) {
        error_prefix(err, "cannot find the cluster \"%s\"", registry->cluster);
        return status;
    }
    *members = record.node.members;
    memcpy(from, record.node.name, WIRE_NAME_SIZE);
    return STATUS_OK;
}

enum status registry_read_node(struct registry *registry, const char *name,
                               struct node_record *record, struct error *err)
{
    struct record found = {0};
    struct record_place place = place_of(registry, RECORD_NODE, name);
    enum status status = read_record(registry, place, &found, err);
    struct error ignored;

    if (status == STATUS_DENIED && registry->secrets.first.present &&
        read_record(registry, copy_of(place, registry->members_copy, place.secret), &found,
                    &ignored) == STATUS_OK)
        status = STATUS_OK;
    registry->found_nothing &= status == STATUS_NOT_FOUND;
    if (status == STATUS_OK)
        *record = found.node;
    return status;
}

enum status registry_publish_client(struct registry *registry, uint64_t id,
                                    const struct qp_bytes *qps, struct error *err)
{
    return write_record(registry, client_place(registry, id), &(struct node_record){.rdma = *qps},
                        err);
}

enum status registry_read_client(struct registry *registry, uint64_t id, struct qp_bytes *qps,
                                 struct error *err)
{
    struct record found = {0};
    enum status status = read_record(registry, client_place(registry, id), &found, err);

    if (status == STATUS_OK)
        *qps = found.node.rdma;
    return status;
}

void registry_withdraw_client(struct registry *registry, uint64_t id)
{
    delete_record(registry, client_place(registry, id));
}
