/*
 * One RDMA client at the server: its session, its ways and its rails.
 *
 * Threads: the link's main loop. While an offload is out, a helper has the fields that it fills in.
 */
#pragma once

#include "daemon/link/verbs/rail.h"
#include "daemon/link/verbs/way.h"
#include "daemon/serve/session.h"

/* How a client was met: through librdmacm, or by a request to a name listener. */
struct meeting {
    /* Sends connection->answer, which may be a refusal. False if that failed. */
    bool (*answer)(struct connection *connection);
    /* The connection is going. Returns false while the meeting still needs it. */
    bool (*leave)(struct connection *connection);
};

/* A client that asks to connect. */
struct arrival {
    const struct meeting *meeting;
    void *listener;      /* the meeting's own */
    uint64_t request_id; /* 0 unless it has come by name */
    struct offer offer;
    struct path_ends ends;
    char peer[ENDPOINT_TEXT_SIZE];
};

enum connection_state {
    CONNECTION_PREPARING,
    CONNECTION_OPEN,
    CONNECTION_ENDED,     /* its session has yet to be destroyed */
    CONNECTION_LINGERING, /* its last messages are on their way */
    CONNECTION_CLOSING    /* it waits for its parts */
};

struct connection {
    struct session session;
    struct nic *nic; /* on which it has met */
    struct loop *helper;
    struct nic_user user;
    struct list listed;
    enum connection_state state;
    bool peer_gone;
    uint64_t due_ns; /* of the next keepalive, or the end of lingering */
    struct offload offload;

    struct arrival arrival;
    struct answer answer;
    struct ibv_ah *answer_ah; /* by name: for the answer's datagram */
    uint32_t answer_send;     /* a listener's: the answer's place among its sends */

    uint32_t parts; /* its ways and rails, with those that are still being closed */
    struct way *way;
    struct way *spare; /* or NULL */
    bool started;
    struct region rings;       /* room for a lane at every worker, touched as needed */
    struct routed_lane *lanes; /* by worker */
    struct served_rail *rails[VERBS_MOST_RAILS];
    struct rail_table rail_table;
};

static inline struct connection *connection_of(struct session *session)
{
    return CONTAINER_OF(session, struct connection, session);
}

/* On success the meeting gets answer(), unless the client goes first, and then leave(). */
enum status connection_open(struct nic *nic, const struct arrival *arrival, struct connection **out,
                            struct error *err);

/* The client has gone. */
void connection_lost(struct connection *connection, const char *why);

/* Sends one of the link's own messages. The session may end during the call. */
void connection_send(struct connection *connection, const struct verbs_message *message);

/* The same for a request that has been turned into its answer, unless the session has ended. */
void connection_answer(struct connection *connection, uint8_t type, struct verbs_message *message);

/* Tells the client of the server's ports. */
void connection_offer_ports(struct connection *connection);

/* The NIC and the path for a pair of ports that the client has named. */
enum status connection_resolve(struct connection *connection, const struct named_pair *pair,
                               struct nic **nic, struct path_ends *ends, struct error *err);

/*
 * The helper that should connect a queue pair on this path. Connecting can block for a second
 * unless the session's way already uses the path, so any other path gets the helper for trials, and
 * does not hold up other sessions.
 */
struct loop *connection_helper_for(struct connection *connection, const struct path_ends *ends);

/* Refuses a client that asks for ways and rails faster than its old ones are closed. */
enum status connection_check_parts(const struct connection *connection, struct error *err);

/* The connection may be freed after this. */
void connection_release_part(struct connection *connection);

/* Every so often: keepalives, and the end of lingering. */
void connection_tick(struct connection *connection, uint64_t now_ns);
