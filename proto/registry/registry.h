/*
 * Records in memcached, by which the members of a cluster and their clients find each other.
 * Each is versioned, dated, and signed if there is a secret. A write goes to every server, and a
 * read takes the newest good record that any of them has.
 *
 * Threads: one at a time. Every call but registry_open() may block, for about a second a server.
 *
 * Reads return STATUS_NOT_FOUND where there is no usable record, and say why; STATUS_DENIED for
 * one that was signed with another secret, or that needs one; and STATUS_UNAVAILABLE if no
 * server answers.
 */
#pragma once

#include "proto/auth/secret.h"
#include "proto/link/address.h"
#include "proto/placement/placement.h"

enum { REGISTRY_MAX_ADDRESSES = 8 };

struct node_record {
    char name[WIRE_NAME_SIZE];
    uint64_t instance; /* random at each start */
    struct members members;
    uint32_t address_count;
    struct endpoint addresses[REGISTRY_MAX_ADDRESSES]; /* for TCP; never a wildcard */
    struct qp_bytes rdma;
};

/* A node's record lapses this long after it was last published. */
enum { REGISTRY_LIFETIME_S = 15 };

struct registry;

/* Copies its arguments. secret may be NULL. registry_close() takes NULL too. */
enum status registry_open(const struct endpoint *servers, size_t count, const char *cluster,
                          const struct secret *secret, struct registry **registry,
                          struct error *err);
void registry_close(struct registry *registry);

/*
 * Replaces the secret. Records are signed with the first, and may be signed with either. A node
 * with a second also publishes copies of its records for the clients that have only that one.
 */
void registry_set_secrets(struct registry *registry, const struct secret_pair *secrets);

/* For a user, which cannot check them. It must then make each node prove itself. */
void registry_ignore_signatures(struct registry *registry);

/*
 * For a node with auth.allow_anonymous, before any other call: its records then serve clients
 * that have no secret, and it takes their unsigned ones.
 */
void registry_allow_anonymous(struct registry *registry);

/* How the last call went at a server, by its place in the list. Lasts as long as the registry. */
const struct error *registry_server_state(const struct registry *registry, size_t server);

/* Whether the last read found no record at all, and not just one that could not be used. */
bool registry_found_nothing(const struct registry *registry);

/*
 * Also publishes the cluster's member list, unless more nodes back another. Both lapse unless they
 * are published again, which should be every second.
 */
enum status registry_publish_node(struct registry *registry, const struct node_record *record,
                                  struct error *err);

/* The last member to leave takes the member list with it. */
void registry_withdraw_node(struct registry *registry, const char *name);

/* The member list, as most nodes have it. The name of the one that wrote it goes to `from`. */
enum status registry_read_members(struct registry *registry, struct members *members,
                                  char from[WIRE_NAME_SIZE], struct error *err);
enum status registry_read_node(struct registry *registry, const char *name,
                               struct node_record *record, struct error *err);

/* A client's queue pairs, for one handshake, under a random id. */
enum status registry_publish_client(struct registry *registry, uint64_t id,
                                    const struct qp_bytes *qps, struct error *err);
enum status registry_read_client(struct registry *registry, uint64_t id, struct qp_bytes *qps,
                                 struct error *err);
void registry_withdraw_client(struct registry *registry, uint64_t id);
