/* The client's verbs link, as its own files share it. link.h has the rules. */
#pragma once

#include "client/lib/link/verbs/requests_private.h"
#include "client/lib/link/verbs/verbs.h"
#include "client/lib/link/wait.h"
#include "proto/link/verbs/channel.h"
#include "proto/link/verbs/manager.h"
#include "proto/link/verbs/messages.h"

struct verbs_lane {
    struct pinned requests;
    struct region reply_memory;
    struct ring replies;
    const uint32_t *done; /* NULL until the lane is open */
    uint64_t address;     /* of the server's request ring */
    uint32_t key;
    struct destination worker; /* its ah is NULL until the server has named it */
};

enum bulk_state { BULK_NONE, BULK_ASKED, BULK_READY, BULK_REFUSED, BULK_REVOKED };

/* Shared buffers have a domain to themselves, with the one queue pair that reaches them. */
struct verbs_bulk {
    enum bulk_state state;
    struct ibv_pd *pd;
    struct ibv_cq *cq;
    struct queue_pair queue;
    struct error refusal;
    uint64_t refused_ns;
};

struct verbs_link {
    struct link link;

    /* From dialling. */
    struct rdma_event_channel *manager; /* NULL when met by name */
    struct rdma_cm_id *id;
    struct ibv_context *context;
    struct port port;
    struct ibv_pd *pd;
    struct ibv_comp_channel *events;
    struct channel channel;
    struct path path;
    uint8_t request_kinds;
    bool connected;

    struct spool inbox;   /* control messages for the library */
    struct error failure; /* told once the inbox is empty, since a refusal may come before it */

    /* From start(). */
    uint64_t session;
    uint32_t workers;
    uint32_t frame_size;
    struct verbs_lane *lanes;
    struct ibv_ah *server;
    struct verbs_message started; /* its type is 0 until it comes */
    bool replies_armed;
    struct mailbox mailbox;
    struct requests requests;

    struct verbs_bulk bulk;
};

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

/* The way to a server, in its partition and its version of RoCE. */
enum status verbs_find_path(struct verbs_link *link, const struct place *server,
                            const struct fabric *fabric, struct error *err);

/* Brings the control channel up, or fails with the server's refusal. */
enum status verbs_connect(struct verbs_link *link, const struct answer *answer, struct error *err);

void verbs_close(struct link *base, bool forked);

/* events.c */

/* Finds control messages, the device's events and a dead peer. A failure goes to link->failure. */
void verbs_take_events(struct verbs_link *link);

enum status verbs_send_message(struct verbs_link *link, const struct verbs_message *message,
                               struct error *err);

/* shares.c */

enum status verbs_share(struct link *base, const struct region *region, struct share *share,
                        struct error *err);
enum status verbs_unshare(struct link *base, struct share *share);
bool verbs_revoke(struct link *base);
enum status verbs_take_bulk_ready(struct verbs_link *link, const struct verbs_message *message,
                                  struct error *err);
void verbs_close_bulk(struct verbs_bulk *bulk);

/* frames.c */

extern const struct link_ops verbs_ops;
