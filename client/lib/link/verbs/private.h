/* The client's verbs link, as its own files share it. link.h has the rules. */
#pragma once

#include "client/lib/link/verbs/ports_private.h"
#include "client/lib/link/verbs/requests_private.h"
#include "client/lib/link/verbs/verbs.h"
#include "client/lib/link/wait.h"
#include "proto/base/clock.h"
#include "proto/link/verbs/channel.h"
#include "proto/link/verbs/manager.h"

struct verbs_lane {
    struct pinned requests;
    struct region reply_memory;
    struct ring replies;
    const uint32_t *done; /* NULL until the lane is open */
    uint64_t address;     /* of the server's request ring */
    uint32_t key;
    bool has_key;              /* from a ROUTE, which is newer than the grant's */
    struct destination worker; /* its ah is NULL until the server has named it */
};

/* The pair of ports that carries a session's control messages, requests and replies. */
struct way {
    struct port_pair ports;
    struct ibv_pd *pd;
    struct ibv_comp_channel *events;
    struct channel channel;
};

/* The steps by which a rail or a spare way comes to join a pair of ports. */
enum trial_state { TRIAL_IDLE, TRIAL_SCOUTING, TRIAL_ASKED, TRIAL_PROVING, TRIAL_READY };

struct trial {
    enum trial_state state;
    struct port_pair ports;
    struct scout *scout;
};

struct spare {
    struct trial trial;
    struct way way;
    uint64_t due_ns; /* of the next search for a pair, or of the next keepalive */
};

/* A queue pair on which the server READs and WRITEs the caller's buffers. */
struct client_rail {
    struct trial trial;
    struct ibv_cq *cq;
    struct queue_pair queue;
    bool probed;
    bool dispensable;
    uint32_t moves; /* that have not come back. Until they have, its number is not used again */
    uint64_t bytes;
};

struct client_rails {
    bool wanted;
    bool revoked;
    bool server_uses_gpu; /* for the last move that came back */
    uint32_t ready;       /* a bit for each rail */
    uint32_t closed;      /* those that the server has yet to hear are closed */
    uint32_t turns[2];    /* the rail that took the last move from us, and to us */
    uint64_t plan_ns;
    struct error refusal;
    uint64_t refused_ns;
    struct client_rail items[VERBS_MOST_RAILS];
};

struct verbs_link {
    struct link link;

    /* From dialling. */
    struct rdma_event_channel *manager; /* NULL when met by name */
    struct rdma_cm_id *id;
    struct port_pair met; /* the first way's. The link has a reference to its device */
    struct way way;
    uint8_t request_kinds;
    bool connected;

    struct spool inbox;   /* control messages for the library */
    struct error failure; /* told once the inbox is empty, since a refusal may come before it */

    /* From start(). */
    uint64_t session;
    uint32_t workers;
    uint32_t frame_size;
    enum gpu_direct gpu_direct;
    struct verbs_lane *lanes;

    /* On the way, and made anew when the spare takes over. */
    bool has_queues;
    bool awaits_start;
    bool replies_armed;
    struct ibv_ah *server;
    struct mailbox mailbox;
    struct requests requests;

    uint32_t preferred_port; /* the server's wish for our way, until that has been tried */
    struct spare spare;
    struct client_rails rails;
    struct pairs pairs;
};

enum { NO_PORT = PAIRS_MOST_REMOTE };

static inline struct verbs_link *verbs_link_of(struct link *link)
{
    return CONTAINER_OF(link, struct verbs_link, link);
}

/* connect.c: the steps that both ways of meeting take, in this order. */

enum status verbs_create(struct verbs_link **out, struct error *err);

/* Opens a port, and a control channel for the offer. local picks the GID, and may be NULL. */
enum status verbs_prepare(struct verbs_link *link, const char *device, uint8_t port,
                          const struct sockaddr_storage *local, struct offer *offer,
                          struct error *err);

/* Brings the control channel up, or fails with the server's refusal. */
enum status verbs_connect(struct verbs_link *link, const struct answer *answer, struct error *err);

enum status verbs_start(struct link *base, const struct welcome *welcome, const struct dial *dial,
                        struct error *err);
void verbs_close(struct link *base, bool forked);

/* way.c */

/* Close it even on failure. */
enum status way_open(struct verbs_link *link, struct way *way, const struct port_pair *ports,
                     bool is_spare, struct error *err);
void way_close(struct verbs_link *link, struct way *way, bool forked);

/* Makes the queue pairs for requests and replies on the link's way, and sends the START. */
enum status way_open_queues(struct verbs_link *link, struct error *err);
void way_close_queues(struct verbs_link *link, bool forked);

enum status way_take_started(struct verbs_link *link, const struct verbs_message *message,
                             struct error *err);

/* trial.c */

/* Finds the path, and unless the link's way proves it, has a thread look for the peer. */
enum status trial_begin(struct verbs_link *link, struct trial *trial, struct pair_index index,
                        struct error *err);

/* STATUS_PENDING while that thread runs. After STATUS_OK, connecting to the peer will not block. */
enum status trial_scouted(struct trial *trial);

void trial_end(struct trial *trial, bool forked);

/* spare.c */

void spare_tend(struct verbs_link *link, uint64_t now_ns);
void spare_take_answer(struct verbs_link *link, const struct verbs_message *message);
void spare_close(struct verbs_link *link, bool forked);

/* The way has failed: moves the session to the spare. False if there is none that works. */
bool spare_rescue(struct verbs_link *link);

/* events.c */

enum status verbs_watch(struct verbs_link *link, int fd, struct error *err);

/* Finds control messages, the devices' events and a dead peer. A failure goes to link->failure. */
void verbs_take_events(struct verbs_link *link);

/* A failure goes to link->failure. */
void verbs_send_message(struct verbs_link *link, const struct verbs_message *message);

/* rails.c */

void client_rails_tend(struct verbs_link *link, uint64_t now_ns);
void client_rails_take_answer(struct verbs_link *link, const struct verbs_message *message);

/* When no rail is ready: sees that one is coming, and returns STATUS_PENDING if so. */
enum status client_rails_await(struct verbs_link *link, struct error *err);

/* Afterwards the server reaches no memory by that rail, or by those between these ports. */
void client_rails_lose(struct verbs_link *link, struct client_rail *rail);
void client_rails_lose_pair(struct verbs_link *link, struct pair_index index);

/* Spares the server its retries on rails that we have closed, so that their moves return now. */
void client_rails_tell_closed(struct verbs_link *link);

void client_rails_close(struct verbs_link *link, bool forked);

/* striping.c */

extern const struct rail_ops verbs_rail_ops;

/* frames.c */

extern const struct link_ops verbs_ops;
