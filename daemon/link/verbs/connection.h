/*
 * One RDMA client at the server: its session, and the verbs objects behind it.
 *
 * Threads: the link's main loop. While an offload is out, a helper has the fields that it fills in.
 */
#pragma once

#include "daemon/base/offload.h"
#include "daemon/link/verbs/nic.h"
#include "daemon/link/verbs/rail.h"
#include "daemon/serve/session.h"
#include "proto/link/verbs/channel.h"

struct connection;

/* A way of meeting: librdmacm, or a request to a name listener. */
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
    uint64_t request_id; /* or 0 */
    struct offer offer;
    struct fabric fabric;
    struct sockaddr_storage local; /* the address that it came to, if there is one */
    uint16_t path_mtu;             /* or 0 if only the two ends' are known */
    char peer[ENDPOINT_TEXT_SIZE];
};

enum connection_state {
    CONNECTION_PREPARING,
    CONNECTION_OPEN,
    CONNECTION_ENDED,     /* its session has yet to be destroyed */
    CONNECTION_LINGERING, /* its last messages are on their way */
    CONNECTION_CLOSING
};

struct connection {
    struct session session;
    struct nic *nic;
    struct loop *helper;
    struct nic_user user;
    struct list listed;
    enum connection_state state;
    bool peer_gone;
    uint64_t due_ns; /* of the next keepalive, or the end of lingering */

    struct arrival arrival;
    struct answer answer;
    uint32_t answer_send; /* a listener's: the answer's place among its sends */
    struct port port;
    struct path path;
    struct ibv_pd *pd; /* of the control channel and the request rings, and nothing else */
    struct channel channel;
    struct destination replies;

    /* The client's START or BULK, which a helper turns into the reply. One at a time. */
    struct offload offload;
    struct verbs_message message;
    bool busy;

    bool started;
    struct queue_pair requests;
    struct region rings; /* room for a lane at every worker, touched as needed */
    struct list lanes;
    bool has_bulk;
    struct rail rail;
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

/* Every so often: keepalives, and the end of lingering. */
void connection_tick(struct connection *connection, uint64_t now_ns);
