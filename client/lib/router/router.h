/*
 * Takes operations to the nodes that own their keys. A router has the cluster's map and a session
 * with each node that it has needed, which it opens again when the node comes back. One key's
 * operations go through one lane, and so take effect in the order given.
 *
 * Threads: one at a time. In the child of a fork, operations fail and only closing does anything.
 */
#pragma once

#include "client/lib/session/session.h"
#include "proto/placement/map.h"

struct router;

struct router_config {
    struct environment *environment;
    uint64_t timeout_ns;
    struct credentials credentials;
};

/* Blocks until any one node of the cluster at the address has answered. */
enum status router_connect(const struct router_config *config, const struct address *address,
                           struct router **result, struct error *err);

/*
 * For a member of the cluster, which knows the welcome that it would give at its own address.
 * This dials nothing and never blocks: each node is dialled when an operation first needs it.
 */
enum status router_open_at_member(const struct router_config *config, const struct address *address,
                                  const struct welcome *welcome, bool managed,
                                  struct router **result, struct error *err);

/* As kvd_close(). */
void router_close(struct router *router);

/* Fails if the router was made before a fork, and this is the child. */
enum status router_check_process(const struct router *router, struct error *err);

/* These are as the calls of kvd.h with the same names. */
void router_submit(struct router *router, kvd_op *const *ops, size_t count);
void router_flush(struct router *router);
size_t router_poll(struct router *router, kvd_op **done, size_t capacity, int wait_ms);
size_t router_pending(const struct router *router);
int router_fd(const struct router *router);
bool router_arm(struct router *router);

/* Runs operations to their end. Others that complete meanwhile wait for router_poll(). */
void router_run(struct router *router, kvd_op *ops, size_t count);

/* The same for a call to one node. If the map changes meanwhile, the call follows that name. */
enum status router_call(struct router *router, uint32_t node, struct call *call, struct error *err);

/* Cause and remedy for an operation that has failed. */
void router_explain(struct router *router, const kvd_op *op, struct error *err);

/*
 * Whether a read has failed only because a repeat could have seen a later operation of this router.
 * A caller whose operations need not keep that order may submit it again.
 */
bool router_was_overtaken(const struct router *router, const kvd_op *op);

/* It lasts until the next call that can start an operation or take one back. */
const struct placement_map *router_map(const struct router *router);

bool router_is_managed(const struct router *router);

/* A managed cluster's map, whose members have the same indexes; or NULL. It lasts as long. */
const struct slot_map *router_slots(const struct router *router);

/* The time one timeout from now, on the router's clock, and whether such a time has come. */
uint64_t router_deadline_ns(const struct router *router);
bool router_is_past(const struct router *router, uint64_t deadline_ns);

/*
 * Whether a managed cluster's member can take a scan or a clear now. If not, such a call is
 * KVD_WRONG_OWNER, and this starts to connect it.
 */
bool router_reach(struct router *router, uint32_t member);

/*
 * Asks all of a managed cluster's members for their maps at once, and takes the newest. Returns
 * those that have given one within a few seconds. For the others, the second says why not.
 */
member_set router_survey(struct router *router);
void router_explain_absence(const struct router *router, uint32_t member, struct error *err);

/* Waits briefly for anything to arrive, and has a managed cluster's nodes asked for their maps. */
void router_await_news(struct router *router);

/*
 * Grows each time that the members are replaced, which gives the nodes other indexes and keys. A
 * managed cluster's newer maps do not count.
 */
uint32_t router_map_changes(const struct router *router);

/* The index of the key's owner in the map. */
uint32_t router_node_of(const struct router *router, struct bytes key);

const char *router_cluster(const struct router *router);

/* The link of the node that answered first. */
enum transport router_transport(const struct router *router);

/* All zero for a node that has not been dialled. */
struct session_facts router_session(const struct router *router, uint32_t node);

/* Why a node has no open session. */
const struct error *router_node_error(const struct router *router, uint32_t node);

/* The sum over all sessions, past and present. */
struct link_counters router_counters(const struct router *router);

struct buffers *router_buffers(const struct router *router);

/* Registers a new buffer with the open sessions' NICs now, so that no operation waits for that. */
void router_prepare_buffer(struct router *router, const struct buffer *buffer);

/* Waits until no buffer is lent, for at most wait_ns. */
void router_wait_for_loans(struct router *router, uint64_t wait_ns);

/* Takes a buffer that is not lent back from every node, and removes it. Fails if it is in use. */
enum status router_release_buffer(struct router *router, struct buffer *buffer, struct error *err);
