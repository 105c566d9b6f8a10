#include "proto/link/verbs/channel.h"

#include "proto/base/limits.h"

/* A receive's id is its slot. */
enum { SEND_ID = 1 << 16, PROBE_ID };

static const struct qp_terms terms = {
    .access = IBV_ACCESS_REMOTE_WRITE, /* even an empty WRITE needs it */
    .timeout = QP_PATIENT_TIMEOUT,
    .must_give_up = true,
};

enum status channel_open(struct channel *channel, struct ibv_pd *pd,
                         const struct channel_shape *wanted, struct error *err)
{
    struct qp_shape shape = {.type = IBV_QPT_RC,
                             .sends = CHANNEL_SENDS + 1,
                             .receives = wanted->receives,
                             .context = wanted->context};

    *channel = (struct channel){.receives = wanted->receives,
                                .is_spare = wanted->is_spare,
                                .knows_position = !wanted->is_spare};
    enum status status = cq_open(pd->context, shape.sends + shape.receives, wanted->events,
                                 wanted->context, &channel->cq, err);
    shape.send_cq = shape.receive_cq = channel->cq;
    if (status == STATUS_OK)
        status = qp_open(&channel->queue, pd, &shape, err);
    if (status == STATUS_OK)
        status = pinned_open(&channel->slots, pd,
                             (size_t)(CHANNEL_SENDS + shape.receives) * CHANNEL_FRAGMENT,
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
    spool_free(&channel->stream.out);
    spool_free(&channel->stream.in);
    *channel = (struct channel){0};
}

static bool has_failed(const struct channel *channel)
{
    return channel->failure != IBV_WC_SUCCESS;
}

static void note_failure(struct channel *channel, enum ibv_wc_status failure)
{
    if (!has_failed(channel))
        channel->failure = failure;
}

static size_t receive_offset(uint64_t slot)
{
    return (CHANNEL_SENDS + slot) * CHANNEL_FRAGMENT;
}

static void post_receive(struct channel *channel, uint64_t slot)
{
    struct ibv_sge piece = pinned_piece(&channel->slots, receive_offset(slot), CHANNEL_FRAGMENT);
    struct ibv_recv_wr request = {.wr_id = slot, .sg_list = &piece, .num_sge = 1};
    struct ibv_recv_wr *bad;

    if (!has_failed(channel) && ibv_post_recv(channel->queue.qp, &request, &bad) != 0)
        note_failure(channel, IBV_WC_GENERAL_ERR);
}

static void post_send(struct channel *channel, struct ibv_send_wr *request)
{
    struct ibv_send_wr *bad;

    request->send_flags = IBV_SEND_SIGNALED;
    if (!has_failed(channel) && ibv_post_send(channel->queue.qp, request, &bad) != 0)
        note_failure(channel, IBV_WC_GENERAL_ERR);
}

enum status channel_connect(struct channel *channel, const struct path *path,
                            const struct qp_end *peer, struct error *err)
{
    if (qp_prepare(&channel->queue, path, &terms, err) != STATUS_OK)
        return err->status;
    for (uint32_t slot = 0; slot < channel->receives; slot++)
        post_receive(channel, slot);
    return has_failed(channel) ? qp_failure(channel->failure, err)
                               : qp_finish(&channel->queue, path, peer, &terms, err);
}

static void send_fragment(struct channel *channel, struct bytes fragment, size_t of_stream)
{
    uint32_t slot = channel->posted++ % CHANNEL_SENDS;
    size_t offset = (size_t)slot * CHANNEL_FRAGMENT;
    struct ibv_sge piece = pinned_piece(&channel->slots, offset, fragment.size);
    struct ibv_send_wr request = {
        .wr_id = SEND_ID, .sg_list = &piece, .num_sge = 1, .opcode = IBV_WR_SEND};

    memcpy(pinned_at(&channel->slots, offset), fragment.data, fragment.size);
    channel->sizes[slot] = (uint16_t)of_stream;
    channel->in_flight += of_stream;
    post_send(channel, &request);
}

static void send_backlog(struct channel *channel)
{
    while (spool_size(&channel->stream.out) > channel->in_flight &&
           channel->posted - channel->completed < CHANNEL_SENDS) {
        struct bytes next = spool_peek(&channel->stream.out, channel->in_flight, CHANNEL_FRAGMENT);
        send_fragment(channel, next, next.size);
    }
}

enum status channel_send(struct channel *channel, struct bytes message, struct error *err)
{
    if (!spool_add_message(&channel->stream.out, message))
        return FAIL(err, STATUS_UNAVAILABLE, "the peer does not read its control messages");
    send_backlog(channel);
    return STATUS_OK;
}

void channel_probe(struct channel *channel, uint64_t now_ns)
{
    if (channel->probed_ns != 0)
        return;
    channel->probed_ns = now_ns;
    post_send(channel, &(struct ibv_send_wr){.wr_id = PROBE_ID, .opcode = IBV_WR_RDMA_WRITE});
}

static enum status malformed(struct error *err)
{
    return FAIL(err, STATUS_PROTOCOL, "the peer sent a malformed control message");
}

static enum status take_fragment(struct channel *channel, struct bytes fragment, struct error *err)
{
    struct channel_stream *stream = &channel->stream;

    if (!channel->knows_position) {
        channel->knows_position = true;
        channel->position = load_u64(fragment.data);
        return fragment.size == sizeof(uint64_t) ? STATUS_OK : malformed(err);
    }
    if (channel->position > stream->arrived)
        return malformed(err);

    size_t repeated = MIN(stream->arrived - channel->position, fragment.size);
    channel->position += fragment.size;
    stream->arrived += fragment.size - repeated;
    if (!spool_add_bytes(&stream->in, bytes_of(fragment.data + repeated, fragment.size - repeated)))
        return FAIL(err, STATUS_NO_MEMORY, "out of memory for a control message");
    return STATUS_OK;
}

static enum status take_completion(struct channel *channel, const struct ibv_wc *completion,
                                   struct error *err)
{
    if (completion->status != IBV_WC_SUCCESS) {
        note_failure(channel, completion->status);
        return STATUS_OK;
    }
    if (completion->wr_id == PROBE_ID) {
        channel->probed_ns = 0;
        channel->proven = true;
        return STATUS_OK;
    }
    if (completion->wr_id == SEND_ID) {
        size_t size = channel->sizes[channel->completed++ % CHANNEL_SENDS];

        spool_take_bytes(&channel->stream.out, size);
        channel->stream.delivered += size;
        channel->in_flight -= size;
        send_backlog(channel);
        return STATUS_OK;
    }
    /* A WRITE with an immediate takes a receive too, and its length is not the buffer's. */
    if (completion->opcode != IBV_WC_RECV)
        return malformed(err);

    const uint8_t *fragment = pinned_at(&channel->slots, receive_offset(completion->wr_id));
    enum status status = take_fragment(channel, bytes_of(fragment, completion->byte_len), err);
    post_receive(channel, completion->wr_id);
    return status;
}

static enum status take_next(struct channel *channel, struct error *err)
{
    struct ibv_wc completion;
    int count = ibv_poll_cq(channel->cq, 1, &completion);

    if (count < 0)
        note_failure(channel, IBV_WC_FATAL_ERR);
    return count > 0 ? take_completion(channel, &completion, err) : STATUS_AGAIN;
}

enum status channel_receive(struct channel *channel, struct bytes *message, struct error *err)
{
    while (!spool_take_message(&channel->stream.in, message)) {
        if (channel->is_spare && channel->knows_position)
            return STATUS_PENDING;
        if (spool_size(&channel->stream.in) > WIRE_MAX_CONTROL + CHANNEL_FRAGMENT)
            return malformed(err);

        enum status status = take_next(channel, err);
        if (status == STATUS_AGAIN && has_failed(channel))
            return qp_failure(channel->failure, err);
        if (status != STATUS_OK)
            return status;
    }
    if (message->size == 0 || message->size > WIRE_MAX_CONTROL)
        return FAIL(err, STATUS_PROTOCOL, "the peer sent a control message of %zu bytes",
                    message->size);
    return STATUS_OK;
}

void channel_take_over(struct channel *spare, struct channel *old)
{
    uint8_t position[sizeof(uint64_t)];
    struct error ignored; /* it leaves a gap in the stream, which the spare then finds */

    /*
     * The peer will not send again what our NIC has acknowledged. So stop the old queue pair, and
     * read all that it has received.
     */
    ibv_modify_qp(old->queue.qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE);
    note_failure(old, IBV_WC_WR_FLUSH_ERR);
    while (take_next(old, &ignored) == STATUS_OK)
        continue;

    spare->stream = old->stream;
    old->stream = (struct channel_stream){0};
    spare->is_spare = false;
    store_u64(position, spare->stream.delivered);
    send_fragment(spare, bytes_of(position, sizeof position), 0);
    send_backlog(spare);
}
