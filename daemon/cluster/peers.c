#include "daemon/cluster/peers.h"

#include "daemon/base/log.h"

enum { MEMBERS_A_ROUND = 8, LIST_TEXT_SIZE = 256 };

static void log_disagreement(const char *name, const struct members *theirs,
                             const struct node_record *self)
{
    char their_list[LIST_TEXT_SIZE];
    char our_list[LIST_TEXT_SIZE];

    log_warning("the node \"%s\" disagrees on the members: it lists %s, and \"%s\" lists %s; give "
                "every node the same cluster.members, or each cluster its own cluster.name",
                name, members_format(their_list, sizeof their_list, theirs), self->name,
                members_format(our_list, sizeof our_list, &self->members));
}

/* Before our first write, another instance may be this node's own earlier life. */
static void check_name(struct peers *peers, const struct node_record *found,
                       const struct node_record *self)
{
    char address[ENDPOINT_TEXT_SIZE] = "an RDMA device";

    if (!peers->published || found->instance == self->instance ||
        found->instance == peers->namesake)
        return;
    peers->namesake = found->instance;
    if (found->address_count > 0)
        endpoint_format(address, &found->addresses[0]);
    log_error("another running node, at %s, also calls itself \"%s\", so clients may reach either; "
              "stop one, or give each its own cluster.node",
              address, self->name);
}

/* False if the registry does not answer. */
static bool check_member(struct peers *peers, struct registry *registry,
                         const struct node_record *self, uint32_t member)
{
    const char *name = self->members.names[member];
    struct node_record found;
    struct error err;
    enum status verdict = registry_read_node(registry, name, &found, &err);

    bool is_missing = strcmp(name, self->name) != 0 &&
                      (verdict != STATUS_OK || !members_equal(&found.members, &self->members));
    if (verdict == STATUS_UNAVAILABLE)
        return false;
    peers->missing &= ~(UINT64_C(1) << member);
    peers->missing |= (uint64_t)is_missing << member;
    if (verdict == STATUS_NOT_FOUND)
        return true;
    if (strcmp(name, self->name) == 0) {
        if (verdict == STATUS_OK)
            check_name(peers, &found, self);
        return true;
    }
    if (verdict == STATUS_OK && !members_equal(&found.members, &self->members))
        verdict = STATUS_WRONG_OWNER;
    if (verdict == peers->verdicts[member])
        return true;
    peers->verdicts[member] = verdict;
    if (verdict == STATUS_WRONG_OWNER)
        log_disagreement(name, &found.members, self);
    else if (verdict == STATUS_DENIED)
        log_warning("the node \"%s\" does not share our secret: %s", name, err.text);
    else
        log_info("the node \"%s\" now agrees with us", name);
    return true;
}

static void check_for_stranger(struct peers *peers, struct registry *registry,
                               const struct node_record *self)
{
    struct members theirs;
    char from[WIRE_NAME_SIZE];
    struct node_record found;
    struct error ignored;

    if (registry_read_members(registry, &theirs, from, &ignored) != STATUS_OK ||
        members_find(&self->members, from) >= 0 || peers->stranger_count == WIRE_MAX_MEMBERS)
        return;
    for (uint32_t i = 0; i < peers->stranger_count; i++)
        if (strcmp(peers->strangers[i], from) == 0)
            return;
    /* The list may have outlived its writer. */
    if (registry_read_node(registry, from, &found, &ignored) != STATUS_OK)
        return;
    memcpy(peers->strangers[peers->stranger_count++], from, WIRE_NAME_SIZE);
    log_disagreement(from, &found.members, self);
}

void peers_check(struct peers *peers, struct registry *registry, const struct node_record *self)
{
    for (uint32_t i = 0; i < MIN(self->members.count, MEMBERS_A_ROUND); i++) {
        if (!check_member(peers, registry, self, peers->next))
            return;
        peers->next = (peers->next + 1) % self->members.count;
    }
    check_for_stranger(peers, registry, self);
}
