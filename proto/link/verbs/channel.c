#include "proto/link/verbs/channel.h"

#include <errno.h>

#include "proto/base/limits.h"

/* A receive's id is its slot. */
enum { SEND_ID = 1 << 16, PROBE_ID };

static const struct qp_terms terms = {
    .access = IBV_ACCESS_REMOTE_WRITE, /* even an empty WRITE needs it */
    .timeout = QP_PATIENT_TIMEOUT,
    .must_give_up = true,
};

enum status channel_open(struct channel *channel, struct ibv_pd *pd, uint32_t receives,
                         struct ibv_comp_channel *events, void *context, struct error *err)
{
    struct qp_shape shape = {
        .type = IBV_QPT_RC, .sends = CHANNEL_SENDS + 1, .receives = receives, .context = context};
    enum status status;

    *channel = (struct channel){.receives = receives};
    status = cq_open(pd->context, shape.sends + receives, events, context, &channel->cq, err);
    shape.send_cq = shape.receive_cq = channel->cq;
    if (status == STATUS_OK)
        status = qp_open(&channel->queue, pd, &shape, err);
    if (status == STATUS_OK)
        status =
            pinned_open(&channel->slots, pd, (size_t)(CHANNEL_SENDS + receives) * CHANNEL_FRAGMENT,
                        "pin a session's messages", err);
    return status;
}

void channel_close(struct channel *channel, bool forked)
{
    if (!forked) {
        qp_close(&channel->queue);
        if (channel->cq)
            ibv_destroy_cq(channel->cq);
    }
    pinned_close(&channel->slots, forked);
    spool_free(&channel->out);
    spool_free(&channel->in);
    *channel = (struct channel){0};
}

static size_t receive_offset(uint64_t slot)
{
    return (CHANNEL_SENDS + slot) * CHANNEL_FRAGMENT;
}

static enum status post_receive(struct channel *channel, uint64_t slot, struct error *err)
{
    struct ibv_sge piece = pinned_piece(&channel->slots, receive_offset(slot), CHANNEL_FRAGMENT);
    struct ibv_recv_wr request = {.wr_id = slot, .sg_list = &piece, .num_sge = 1};
    struct ibv_recv_wr *bad;

    errno = ibv_post_recv(channel->queue.qp, &request, &bad);
    return errno ? FAIL(err, STATUS_UNAVAILABLE, "cannot post a receive: %m") : STATUS_OK;
}

static enum status post_send(struct channel *channel, struct ibv_send_wr *request,
                             struct error *err)
{
    struct ibv_send_wr *bad;

    request->send_flags = IBV_SEND_SIGNALED;
    errno = ibv_post_send(channel->queue.qp, request, &bad);
    return errno ? FAIL(err, STATUS_UNAVAILABLE, "cannot post a message: %m") : STATUS_OK;
}

enum status channel_connect(struct channel *channel, const struct path *path,
                            const struct qp_end *peer, struct error *err)
{
    enum status status = qp_prepare(&channel->queue, path, &terms, err);

    for (uint32_t slot = 0; slot < channel->receives && status == STATUS_OK; slot++)
        status = post_receive(channel, slot, err);
    return status == STATUS_OK ? qp_finish(&channel->queue, path, peer, &terms, err) : status;
}

static enum status send_backlog(struct channel *channel, struct error *err)
{
    enum status status = STATUS_OK;

    while (status == STATUS_OK && spool_size(&channel->out) > 0 &&
           channel->posted - channel->completed < CHANNEL_SENDS) {
        struct bytes fragment = spool_take_bytes(&channel->out, CHANNEL_FRAGMENT);
        size_t offset = (size_t)(channel->posted++ % CHANNEL_SENDS) * CHANNEL_FRAGMENT;
        struct ibv_sge piece = pinned_piece(&channel->slots, offset, fragment.size);
        struct ibv_send_wr request = {
            .wr_id = SEND_ID, .sg_list = &piece, .num_sge = 1, .opcode = IBV_WR_SEND};

        memcpy(pinned_at(&channel->slots, offset), fragment.data, fragment.size);
        status = post_send(channel, &request, err);
    }
    return status;
}

enum status channel_send(struct channel *channel, struct bytes message, struct error *err)
{
    if (!spool_add_message(&channel->out, message))
        return FAIL(err, STATUS_UNAVAILABLE, "the peer does not read its control messages");
    return send_backlog(channel, err);
}

enum status channel_probe(struct channel *channel, struct error *err)
{
    struct ibv_send_wr request = {.wr_id = PROBE_ID, .opcode = IBV_WR_RDMA_WRITE};

    if (channel->probing)
        return STATUS_OK;
    channel->probing = true;
    return post_send(channel, &request, err);
}

static enum status take_completion(struct channel *channel, const struct ibv_wc *completion,
                                   struct error *err)
{
    if (completion->status != IBV_WC_SUCCESS)
        return qp_failure(completion, err);
    if (completion->wr_id == PROBE_ID) {
        channel->probing = false;
        return STATUS_OK;
    }
    if (completion->wr_id == SEND_ID) {
        channel->completed++;
        return send_backlog(channel, err);
    }

    const uint8_t *fragment = pinned_at(&channel->slots, receive_offset(completion->wr_id));

    /* A WRITE with an immediate takes a receive too, and its length is not the buffer's. */
    if (completion->opcode != IBV_WC_RECV ||
        spool_size(&channel->in) > WIRE_MAX_CONTROL + CHANNEL_FRAGMENT)
        return FAIL(err, STATUS_PROTOCOL, "the peer sent a malformed control message");
    if (!spool_add_bytes(&channel->in, bytes_of(fragment, completion->byte_len)))
        return FAIL(err, STATUS_NO_MEMORY, "out of memory for a control message");
    return post_receive(channel, completion->wr_id, err);
}

enum status channel_receive(struct channel *channel, struct bytes *message, struct error *err)
{
    while (!spool_take_message(&channel->in, message)) {
        struct ibv_wc completion;
        int count = ibv_poll_cq(channel->cq, 1, &completion);

        if (count == 0)
            return STATUS_AGAIN;
        if (count < 0)
            return FAIL(err, STATUS_UNAVAILABLE, "a completion queue has failed");
        enum status status = take_completion(channel, &completion, err);

        if (status != STATUS_OK)
            return status;
    }
    if (message->size == 0 || message->size > WIRE_MAX_CONTROL)
        return FAIL(err, STATUS_PROTOCOL, "the peer sent a control message of %zu bytes",
                    message->size);
    return STATUS_OK;
}
