/*
 * A way: the verbs objects on one port that carry a session's control messages, requests and
 * replies. A connection has one, and may have a spare on another port that has only its channel.
 *
 * Threads: the link's main loop. While an offload is out, a helper has the fields that it fills in.
 */
#pragma once

#include "daemon/base/offload.h"
#include "daemon/link/verbs/nic.h"
#include "proto/link/verbs/channel.h"

struct connection;

struct way {
    struct connection *connection;
    struct nic *nic;
    struct nic_user user;
    struct path_ends ends;
    uint32_t references; /* the connection's, and one for each offload and each lane's route */
    bool connected;
    bool retired;

    /* From way_connect(). */
    struct port port;
    struct path path;
    struct ibv_pd *pd; /* of the control channel and the request rings, and nothing else */
    struct channel channel;
    struct destination replies;

    /* The client's SPARE or START, which a helper turns into the answer. One at a time. */
    struct offload offload;
    struct verbs_message message;
    enum { WAY_NEW, WAY_STARTING, WAY_STARTED } state;
    struct queue_pair requests;
    struct served_lane *lanes[]; /* by worker */
};

/* With the connection's reference, or NULL without memory. It takes the user's functions. */
struct way *way_create(struct connection *connection, struct nic *nic, const struct path_ends *ends,
                       const struct nic_user *user);

/* On a helper. */
enum status way_connect(struct way *way, const struct qp_end *peer, bool is_spare,
                        struct error *err);

/* Gives up the connection's reference. Takes NULL too. */
void way_retire(struct way *way);

void way_release(struct way *way);
