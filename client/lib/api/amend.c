/* The calls that change a managed cluster. Any member that is up proposes the change. */
#include "client/lib/api/private.h"
#include "proto/auth/secret.h"
#include "proto/base/text.h"
#include "proto/wire/cluster.h"

/* Names a member that is up, and if possible one that will stay. The name is "" if none is up. */
static void choose_member(struct router *router, const struct amendment *amendment,
                          char name[WIRE_NAME_SIZE])
{
    member_set up = router_survey(router);
    const struct slot_map *map = router_slots(router);

    name[0] = '\0';
    for (uint32_t i = 0; map && i < map->member_count; i++) {
        const struct slot_member *member = &map->members[i];

        if (!member_has(&up, i))
            continue;
        memcpy(name, member->name, WIRE_NAME_SIZE);
        if (member->status == MEMBER_ACTIVE && !member->is_stopping &&
            strcmp(name, amendment->name) != 0)
            return;
    }
}

/* Fills in the verdict, or returns false with the cause in it. */
static bool ask(kvd_client *client, const char *name, const struct amendment *amendment,
                struct error *verdict)
{
    uint8_t request[AMENDMENT_MOST_BYTES];
    uint8_t answer[2 * ERROR_TEXT_SIZE];
    struct encoder out = {.data = request, .capacity = sizeof request};
    int node = placement_map_find(router_map(client->router), name);

    amendment_encode(&out, amendment);
    struct call call = {.op = {.value = answer, .size = sizeof answer},
                        .request = {.code = OP_AMEND, .options = OP_VALUE, .value = encoded(&out)}};
    if (node < 0)
        error_set(verdict, STATUS_UNAVAILABLE, "no member answers");
    else if (router_call(client->router, (uint32_t)node, &call, verdict) != STATUS_OK)
        return false;
    else if (verdict_decode(call.reply.payload, verdict))
        return true;
    else
        error_set(verdict, STATUS_PROTOCOL, "node %s sent a malformed answer", name);
    return false;
}

static kvd_status amend(kvd_client *client, enum amendment_kind kind, const char *removed,
                        uint32_t number)
{
    struct amendment amendment = {.kind = kind, .number = number};
    bool removes = kind == AMEND_REMOVE || kind == AMEND_FORCE;
    char name[WIRE_NAME_SIZE] = "";
    bool is_in_doubt = false; /* a member that went silent may have proposed it */
    struct error verdict;

    if (!client || (removes && !removed))
        return REFUSE(STATUS_INVALID, "changing a cluster needs a handle%s",
                      removes ? ", and a node's name" : "");
    if (removes && !placement_name_is_valid(removed))
        return REFUSE(STATUS_NOT_FOUND,
                      "the cluster has no member \"%s\"; kvctl cluster lists them",
                      ESCAPED(removed));
    if (router_check_process(client->router, handle_last_error()) != STATUS_OK)
        return KVD_INVALID;
    if (!secret_random(&amendment.id, sizeof amendment.id))
        return REFUSE(STATUS_SYSTEM, "cannot get random bytes: %m");
    amendment.id |= 1;
    if (removes)
        memcpy(amendment.name, removed, strlen(removed) + 1);

    for (uint64_t deadline_ns = router_deadline_ns(client->router);;
         router_await_news(client->router)) {
        if (name[0] == '\0')
            choose_member(client->router, &amendment, name);
        if (!router_is_managed(client->router))
            return REFUSE(STATUS_UNSUPPORTED, "this is not a managed cluster, so it cannot change "
                                              "while it serves; set cluster.etcd on its nodes");
        bool is_final = false;
        if (ask(client, name, &amendment, &verdict)) {
            is_final = verdict.status != STATUS_PENDING;
        } else if (verdict.status == STATUS_DENIED) {
            is_final = true;
        } else {
            is_in_doubt |= name[0] != '\0';
            name[0] = '\0';
        }
        if (is_final && verdict.status == STATUS_OK)
            return KVD_OK;
        if (is_final && !is_in_doubt)
            return REFUSE(verdict.status, "%s", verdict.text);
        if (is_final || router_is_past(client->router, deadline_ns))
            return REFUSE(
                STATUS_TIMEOUT,
                "the change may or may not be made: %s; see `kvctl cluster`, and try again",
                verdict.text);
    }
}

kvd_status kvd_cluster_remove(kvd_client *client, const char *name)
{
    return amend(client, AMEND_REMOVE, name, 0);
}

kvd_status kvd_cluster_remove_dead(kvd_client *client, const char *name, uint32_t most_lost)
{
    return amend(client, AMEND_FORCE, name, most_lost);
}

kvd_status kvd_cluster_set_replicas(kvd_client *client, uint32_t replicas)
{
    return amend(client, AMEND_REPLICAS, NULL, replicas);
}

kvd_status kvd_cluster_set_lease(kvd_client *client, uint32_t lease_ms)
{
    return amend(client, AMEND_LEASE, NULL, lease_ms);
}
