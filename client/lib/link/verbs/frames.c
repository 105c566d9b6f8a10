/* The link's operations: request frames leave by WRITE, and reply frames arrive as datagrams. */
#include <poll.h>
#include <stdlib.h>

#include "client/lib/link/verbs/private.h"

enum {
    NUDGES = 256,
    NUDGE_BYTES = NUDGES * CACHE_LINE,
    MOST_RECEIVE_BYTES = 2 << 20,
    MEMLOCK_SHARE = 32, /* a link's receive buffers take at most this part of the limit */
    SPARE_RECEIVES = 16 /* for frames that come twice */
};

static enum status failure_of(const struct verbs_link *link, struct error *err)
{
    if (LIKELY(link->failure.status == STATUS_OK) || spool_size(&link->inbox) > 0)
        return STATUS_OK;
    *err = link->failure;
    return err->status;
}

static enum status send_control(struct link *base, struct bytes message, struct error *err)
{
    return channel_send(&verbs_link_of(base)->channel, message, err);
}

static enum status receive_control(struct link *base, struct bytes *message, struct error *err)
{
    struct verbs_link *link = verbs_link_of(base);

    if (spool_take_message(&link->inbox, message))
        return STATUS_OK;
    return failure_of(link, err) == STATUS_OK ? STATUS_AGAIN : err->status;
}

static uint32_t receives_needed(const struct verbs_link *link)
{
    return link->workers * (link->link.reply_bytes / link->frame_size) + SPARE_RECEIVES;
}

/* Every reply frame that the credit allows has a receive waiting for it. */
static enum status open_mailbox(struct verbs_link *link, struct error *err)
{
    size_t budget = MIN(device_memlock_limit() / MEMLOCK_SHARE, (size_t)MOST_RECEIVE_BYTES);
    uint32_t *credit = &link->link.reply_bytes;

    while (*credit > WIRE_MIN_REPLY_RING && ((size_t)*credit * link->workers > budget ||
                                             receives_needed(link) > link->port.max_queue))
        *credit /= 2;

    struct mailbox_shape shape = {
        .sends = MIN((uint32_t)NUDGES, link->port.max_queue),
        .send_bytes = NUDGE_BYTES,
        .receives = MIN(receives_needed(link), link->port.max_queue),
        .receive_size = link->frame_size,
        .port = link->port.number,
        .pkey_index = link->path.pkey_index,
        .events = link->events,
    };

    return mailbox_open(&link->mailbox, link->pd, &shape, err);
}

static enum status exchange_start(struct verbs_link *link, const struct dial *dial,
                                  struct error *err)
{
    const struct queue_pair *queue = &link->requests.queue;
    struct verbs_message message = {
        .type = VERBS_START,
        .end = queue->end,
        .request_kind = queue->qp->qp_type == IBV_QPT_UC ? REQUESTS_UC : REQUESTS_RC,
        .mailbox = link->mailbox.name,
    };
    enum status status = verbs_send_message(link, &message, err);

    while (status == STATUS_OK && link->started.type == 0 && link->failure.status == STATUS_OK) {
        status = dial_wait(dial, link->link.fd, POLLIN, err);
        verbs_take_events(link);
    }
    if (status != STATUS_OK)
        return status;
    *err = link->started.type == 0 ? link->failure : link->started.refusal;
    return err->status;
}

static enum status start(struct link *base, const struct welcome *welcome, const struct dial *dial,
                         struct error *err)
{
    static const struct qp_terms terms = {.timeout = QP_PATIENT_TIMEOUT};
    struct verbs_link *link = verbs_link_of(base);

    if (welcome->frame_size > link->path.mtu)
        return FAIL(err, STATUS_PROTOCOL, "the server's frames of %u bytes exceed the MTU of %u",
                    welcome->frame_size, link->path.mtu);
    link->lanes = calloc(welcome->workers, sizeof *link->lanes);
    if (!link->lanes)
        return FAIL(err, STATUS_NO_MEMORY, "out of memory for a link");
    link->session = welcome->session;
    link->workers = welcome->workers;
    link->frame_size = welcome->frame_size;
    if (qp_open_address(link->pd, &link->path, &link->server, err) != STATUS_OK ||
        open_mailbox(link, err) != STATUS_OK ||
        requests_open(&link->requests, link->pd, &link->port, link->events, link->request_kinds,
                      err) != STATUS_OK ||
        exchange_start(link, dial, err) != STATUS_OK)
        return err->status;
    return qp_connect(&link->requests.queue, &link->path, &link->started.end, &terms, err);
}

static enum status open_lane(struct link *base, const struct lane_grant *grant,
                             const uint32_t *done, struct rings *rings, struct error *err)
{
    struct verbs_link *link = verbs_link_of(base);
    struct verbs_lane *lane = &link->lanes[grant->worker];

    *rings = (struct rings){
        .requests = {.slots = grant->request_slots, .frame_size = link->frame_size},
        .replies = {.slots = grant->reply_slots, .frame_size = link->frame_size},
    };
    if (!lane->worker.ah || lane->requests.mr)
        return FAIL(err, STATUS_PROTOCOL, "the server granted a lane out of turn");
    if (pinned_open(&lane->requests, link->pd, ring_bytes(&rings->requests), "pin a request ring",
                    err) != STATUS_OK ||
        region_create_private(&lane->reply_memory, ring_bytes(&rings->replies), err) != STATUS_OK)
        return err->status;
    rings->requests.base = pinned_at(&lane->requests, 0);
    rings->replies.base = pointer_to(lane->reply_memory.address);
    lane->replies = rings->replies;
    lane->done = done;
    lane->address = grant->address;
    lane->key = grant->key;
    return STATUS_OK;
}

static void send_frame(struct link *base, uint32_t worker, struct bytes frame)
{
    struct verbs_link *link = verbs_link_of(base);
    const struct verbs_lane *lane = &link->lanes[worker];
    size_t offset = address_of(frame.data) - lane->requests.region.address;
    struct frame_write write = {
        .from = pinned_piece(&lane->requests, offset, frame.size),
        .to = lane->address + offset,
        .key = lane->key,
    };

    requests_queue(&link->requests, &write);
}

/* One that finds no room is as good as lost on the way, which the library allows for. */
static void send_nudge(struct link *base, const struct frame_header *nudge)
{
    struct verbs_link *link = verbs_link_of(base);
    uint8_t datagram[FRAME_HEADER_SIZE];

    frame_write_header(datagram, nudge);
    mailbox_send(&link->mailbox, &link->lanes[nudge->worker].worker,
                 bytes_of(datagram, sizeof datagram));
}

static enum status check_mailbox(struct verbs_link *link, struct error *err)
{
    struct mailbox *mailbox = &link->mailbox;

    link->link.counters.doorbells += mailbox->doorbells;
    link->link.counters.completions += mailbox->completions;
    mailbox->doorbells = mailbox->completions = 0;
    if (UNLIKELY(mailbox->failed))
        return FAIL(err, STATUS_UNAVAILABLE, "the queue pair for replies failed; is %s port %u up?",
                    port_device(&link->port), link->port.number);
    return STATUS_OK;
}

static enum status flush(struct link *base, struct error *err)
{
    struct verbs_link *link = verbs_link_of(base);

    if (requests_flush(&link->requests, err) != STATUS_OK)
        return err->status;
    if (!mailbox_has_queued(&link->mailbox))
        return STATUS_OK;
    mailbox_flush(&link->mailbox);
    return check_mailbox(link, err);
}

static void take_reply(void *context, struct bytes frame)
{
    struct verbs_link *link = context;

    if (frame.size < FRAME_HEADER_SIZE || frame.data[FRAME_AT_WORKER] >= link->workers ||
        load_u64(frame.data + FRAME_AT_SESSION) != link->session)
        return;

    const struct verbs_lane *lane = &link->lanes[frame.data[FRAME_AT_WORKER]];

    if (lane->done)
        ring_deliver(&lane->replies, *lane->done, frame);
}

/* Takes no more than the queue held at the start, which is all that arming would not report. */
static enum status take_replies(struct verbs_link *link, struct error *err)
{
    uint32_t taken = 0;
    uint32_t count;

    do {
        count = mailbox_receive(&link->mailbox, take_reply, link);
        taken += count;
    } while (count == MAILBOX_CHAIN && taken < link->mailbox.shape.receives);
    return check_mailbox(link, err);
}

static enum status receive(struct link *base, bool thorough, struct error *err)
{
    struct verbs_link *link = verbs_link_of(base);

    if (thorough)
        verbs_take_events(link);
    if (link->started.type != 0 &&
        (take_replies(link, err) != STATUS_OK ||
         (requests_are_waiting(&link->requests) && requests_flush(&link->requests, err))))
        return err->status;
    return failure_of(link, err);
}

static enum status arm(struct link *base, struct error *err)
{
    struct verbs_link *link = verbs_link_of(base);

    if (link->started.type == 0)
        return STATUS_OK;
    if (!link->replies_armed)
        mailbox_arm(&link->mailbox);
    link->replies_armed = true;
    if (requests_are_waiting(&link->requests))
        ibv_req_notify_cq(link->requests.cq, 0);
    return check_mailbox(link, err);
}

static void probe(struct link *base)
{
    struct verbs_link *link = verbs_link_of(base);

    if (link->failure.status == STATUS_OK)
        channel_probe(&link->channel, &link->failure);
}

const struct link_ops verbs_ops = {
    .transport = TRANSPORT_RDMA,
    .lossy = true,
    .send_control = send_control,
    .receive_control = receive_control,
    .start = start,
    .open_lane = open_lane,
    .send_frame = send_frame,
    .send_nudge = send_nudge,
    .flush = flush,
    .receive = receive,
    .arm = arm,
    .probe = probe,
    .share = verbs_share,
    .unshare = verbs_unshare,
    .revoke = verbs_revoke,
    .close = verbs_close,
};
