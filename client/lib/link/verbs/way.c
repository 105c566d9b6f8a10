/* The verbs objects of a way: its control channel, and its queue pairs for requests and replies. */
#include <sys/epoll.h>
#include <unistd.h>

#include "client/lib/link/verbs/private.h"

enum {
    CONTROL_RECEIVES = 56, /* with the slots to send from, four pages */
    NUDGES = 256,
    NUDGE_BYTES = NUDGES * CACHE_LINE,
    MOST_RECEIVE_BYTES = 2 << 20,
    RECEIVE_SHARE = 32, /* a link's receive buffers take at most this part of the memlock limit */
    SPARE_RECEIVES = 16 /* for frames that come twice */
};

enum status way_open(struct verbs_link *link, struct way *way, const struct port_pair *ports,
                     bool is_spare, struct error *err)
{
    *way = (struct way){.ports = *ports};
    if (cq_open_events(ports->port.context, &way->events, err) != STATUS_OK ||
        verbs_watch(link, way->events->fd, err) != STATUS_OK)
        return err->status;
    way->pd = ibv_alloc_pd(ports->port.context);
    if (!way->pd)
        return verbs_fail(err, "make a protection domain");

    struct channel_shape shape = {
        .receives = CONTROL_RECEIVES, .is_spare = is_spare, .events = way->events};
    return channel_open(&way->channel, way->pd, &shape, err);
}

void way_close(struct verbs_link *link, struct way *way, bool forked)
{
    channel_close(&way->channel, forked);
    if (way->pd && !forked)
        ibv_dealloc_pd(way->pd);
    if (way->events && forked) {
        close(way->events->fd);
    } else if (way->events) {
        /* A child's copy of the descriptor would keep it in the epoll set. */
        epoll_ctl(link->link.fd, EPOLL_CTL_DEL, way->events->fd, NULL);
        ibv_destroy_comp_channel(way->events);
    }
    *way = (struct way){0};
}

static uint32_t receives_needed(const struct verbs_link *link)
{
    return link->workers * (link->link.reply_bytes / link->frame_size) + SPARE_RECEIVES;
}

/* Every reply frame that the credit allows has a receive waiting for it. */
static enum status open_mailbox(struct verbs_link *link, struct error *err)
{
    const struct port_pair *ports = &link->way.ports;
    size_t budget = MIN(device_memlock_limit() / RECEIVE_SHARE, (size_t)MOST_RECEIVE_BYTES);
    uint32_t *credit = &link->link.reply_bytes;

    while (*credit > WIRE_MIN_REPLY_RING && ((size_t)*credit * link->workers > budget ||
                                             receives_needed(link) > ports->port.max_queue))
        *credit /= 2;

    struct mailbox_shape shape = {
        .sends = qp_affordable_sends(&ports->port, NUDGES, LINK_QUEUE_SHARE),
        .send_bytes = NUDGE_BYTES,
        .receives = MIN(receives_needed(link), ports->port.max_queue),
        .receive_size = link->frame_size,
        .port = ports->port.number,
        .pkey_index = ports->path.pkey_index,
        .events = link->way.events,
    };

    return mailbox_open(&link->mailbox, link->way.pd, &shape, err);
}

enum status way_open_queues(struct verbs_link *link, struct error *err)
{
    struct way *way = &link->way;

    link->requests.counters = &link->link.counters;
    if (qp_open_address(way->pd, &way->ports.path, &link->server, err) != STATUS_OK ||
        open_mailbox(link, err) != STATUS_OK ||
        requests_open(&link->requests, way->pd, &way->ports.port, way->events, link->request_kinds,
                      err) != STATUS_OK)
        return err->status;

    const struct queue_pair *queue = &link->requests.queue;
    struct verbs_message message = {
        .type = VERBS_START,
        .end = queue->end,
        .request_kind = queue->qp->qp_type == IBV_QPT_UC ? REQUESTS_UC : REQUESTS_RC,
        .mailbox = link->mailbox.name,
    };

    link->has_queues = link->awaits_start = true;
    verbs_send_message(link, &message);
    return STATUS_OK;
}

enum status way_take_started(struct verbs_link *link, const struct verbs_message *message,
                             struct error *err)
{
    static const struct qp_terms terms = {.timeout = QP_PATIENT_TIMEOUT};

    if (!link->awaits_start)
        return STATUS_OK;
    link->awaits_start = false;
    if (message->refusal.status == STATUS_OK)
        return qp_connect(&link->requests.queue, &link->way.ports.path, &message->end, &terms, err);
    *err = message->refusal;
    return err->status;
}

void way_close_queues(struct verbs_link *link, bool forked)
{
    if (!forked)
        requests_close(&link->requests);
    mailbox_close(&link->mailbox, forked);
    if (link->server && !forked)
        ibv_destroy_ah(link->server);
    link->server = NULL;
    link->has_queues = link->awaits_start = link->replies_armed = false;
    for (uint32_t i = 0; link->lanes && i < link->workers; i++)
        link->lanes[i].worker.ah = NULL;
}
