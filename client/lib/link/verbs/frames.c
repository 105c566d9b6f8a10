/* The link's operations: request frames leave by WRITE, and reply frames arrive as datagrams. */
#include "client/lib/link/verbs/private.h"

static enum status failure_of(const struct verbs_link *link, struct error *err)
{
    if (LIKELY(link->failure.status == STATUS_OK) || spool_size(&link->inbox) > 0)
        return STATUS_OK;
    *err = link->failure;
    return err->status;
}

static enum status send_control(struct link *base, struct bytes message, struct error *err)
{
    return channel_send(&verbs_link_of(base)->way.channel, message, err);
}

static enum status receive_control(struct link *base, struct bytes *message, struct error *err)
{
    struct verbs_link *link = verbs_link_of(base);

    if (spool_take_message(&link->inbox, message))
        return STATUS_OK;
    return failure_of(link, err) == STATUS_OK ? STATUS_AGAIN : err->status;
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
    if (lane->requests.region.address)
        return FAIL(err, STATUS_PROTOCOL, "the server granted a lane out of turn");
    if (pinned_open(&lane->requests, link->way.pd, ring_bytes(&rings->requests),
                    "pin a request ring", err) != STATUS_OK ||
        region_create_private(&lane->reply_memory, ring_bytes(&rings->replies), err) != STATUS_OK)
        return err->status;
    rings->requests.base = pinned_at(&lane->requests, 0);
    rings->replies.base = pointer_to(lane->reply_memory.address);
    lane->replies = rings->replies;
    lane->done = done;
    lane->address = grant->address;
    if (!lane->has_key)
        lane->key = grant->key;
    return STATUS_OK;
}

/* While a lane has no route, its frames are dropped, as the fabric might drop them. */
static void send_frame(struct link *base, uint32_t worker, struct bytes frame)
{
    struct verbs_link *link = verbs_link_of(base);
    const struct verbs_lane *lane = &link->lanes[worker];
    if (UNLIKELY(!lane->worker.ah))
        return;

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
    if (link->lanes[nudge->worker].worker.ah)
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
                    port_device(&link->way.ports.port), link->way.ports.port.number);
    return STATUS_OK;
}

/* Takes the status of a call on the way's queue pairs, whose failure a spare makes harmless. */
static enum status survive(struct verbs_link *link, enum status status)
{
    return UNLIKELY(status != STATUS_OK) && !spare_rescue(link) ? status : STATUS_OK;
}

static enum status flush(struct link *base, struct error *err)
{
    struct verbs_link *link = verbs_link_of(base);

    if (requests_flush(&link->requests, err) != STATUS_OK)
        return survive(link, err->status);
    if (!mailbox_has_queued(&link->mailbox))
        return STATUS_OK;
    mailbox_flush(&link->mailbox);
    return survive(link, check_mailbox(link, err));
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

/*
 * Takes at most one queue's worth of replies. That covers all that had arrived before the queue was
 * armed, and any later reply raises an event.
 */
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
    if (link->has_queues &&
        (take_replies(link, err) != STATUS_OK ||
         (requests_are_waiting(&link->requests) && requests_flush(&link->requests, err))) &&
        !spare_rescue(link))
        return err->status;
    return failure_of(link, err);
}

static enum status arm(struct link *base, struct error *err)
{
    struct verbs_link *link = verbs_link_of(base);

    if (!link->has_queues)
        return STATUS_OK;
    if (!link->replies_armed)
        mailbox_arm(&link->mailbox);
    link->replies_armed = true;
    if (requests_are_waiting(&link->requests))
        ibv_req_notify_cq(link->requests.cq, 0);
    return survive(link, check_mailbox(link, err));
}

static void probe(struct link *base)
{
    struct verbs_link *link = verbs_link_of(base);

    uint64_t now_ns = clock_now_ns();

    if (link->failure.status != STATUS_OK)
        return;
    /* If only the spare answers, the fault is the network's and not the server's. */
    if (link->way.channel.probed_ns == 0 && link->spare.trial.state == TRIAL_READY)
        channel_probe(&link->spare.way.channel, now_ns);
    channel_probe(&link->way.channel, now_ns);
}

static bool revoke_buffers(struct link *base)
{
    client_rails_close(verbs_link_of(base), false);
    return true;
}

const struct link_ops verbs_ops = {
    .transport = TRANSPORT_RDMA,
    .lossy = true,
    .send_control = send_control,
    .receive_control = receive_control,
    .start = verbs_start,
    .open_lane = open_lane,
    .send_frame = send_frame,
    .send_nudge = send_nudge,
    .flush = flush,
    .receive = receive,
    .arm = arm,
    .probe = probe,
    .rails = &verbs_rail_ops,
    .revoke = revoke_buffers,
    .close = verbs_close,
};
