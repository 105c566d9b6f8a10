#include "proto/link/verbs/mailbox.h"

#include <errno.h>

#include "proto/auth/secret.h"
#include "proto/base/limits.h"

enum {
    GRH_SIZE = 40,
    UNPRIVILEGED_QKEYS = 0x7fffffff,
    SEND_COMPLETIONS = 8,
};

static size_t slot_offset(const struct mailbox *mailbox, uint64_t slot)
{
    return mailbox->shape.send_bytes + slot * mailbox->stride;
}

/*
 * A datagram that is too long for its buffer breaks the queue pair. So every slot goes on into
 * an overflow of the largest MTU, which all share and nobody reads.
 */
static bool post_receives(struct mailbox *mailbox, const uint64_t *slots, uint32_t count)
{
    struct ibv_sge pieces[MAILBOX_CHAIN][2];
    struct ibv_recv_wr chain[MAILBOX_CHAIN];
    struct ibv_recv_wr *bad;
    size_t overflow = slot_offset(mailbox, mailbox->shape.receives);

    for (uint32_t i = 0; i < count; i++) {
        pieces[i][0] =
            pinned_piece(&mailbox->memory, slot_offset(mailbox, slots[i]), mailbox->stride);
        pieces[i][1] = pinned_piece(&mailbox->memory, overflow, WIRE_MAX_FRAME);
        chain[i] = (struct ibv_recv_wr){.wr_id = slots[i],
                                        .next = i + 1 < count ? &chain[i + 1] : NULL,
                                        .sg_list = pieces[i],
                                        .num_sge = 2};
    }
    errno = ibv_post_recv(mailbox->queue.qp, chain, &bad);
    return errno == 0;
}

static bool post_all_receives(struct mailbox *mailbox)
{
    uint64_t slots[MAILBOX_CHAIN];

    for (uint32_t first = 0; first < mailbox->shape.receives; first += MAILBOX_CHAIN) {
        for (uint32_t i = 0; i < MAILBOX_CHAIN; i++)
            slots[i] = first + i;
        if (!post_receives(mailbox, slots,
                           MIN(mailbox->shape.receives - first, (uint32_t)MAILBOX_CHAIN)))
            return false;
    }
    return true;
}

static bool move_to(struct mailbox *mailbox, enum ibv_qp_state state, int fields)
{
    struct ibv_qp_attr attr = {
        .qp_state = state,
        .pkey_index = mailbox->shape.pkey_index,
        .port_num = mailbox->shape.port,
        .qkey = mailbox->name.qkey,
        .sq_psn = mailbox->queue.end.psn,
    };

    errno = ibv_modify_qp(mailbox->queue.qp, &attr, IBV_QP_STATE | fields);
    return errno == 0;
}

static enum status bring_up(struct mailbox *mailbox, struct error *err)
{
    struct qp_shape shape = {
        .type = IBV_QPT_UD,
        .send_cq = mailbox->send_cq,
        .receive_cq = mailbox->receive_cq,
        .sends = mailbox->shape.sends,
        .receives = mailbox->shape.receives,
        .receive_pieces = 2,
        .inlines = true,
    };

    mailbox->failed = qp_open(&mailbox->queue, mailbox->pd, &shape, err) != STATUS_OK;
    if (mailbox->failed)
        return err->status;
    mailbox->name.qpn = mailbox->queue.end.qpn;
    mailbox->failed =
        !move_to(mailbox, IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY) ||
        !post_all_receives(mailbox) || !move_to(mailbox, IBV_QPS_RTR, 0) ||
        !move_to(mailbox, IBV_QPS_RTS, IBV_QP_SQ_PSN);
    return mailbox->failed ? verbs_fail(err, "start a datagram queue pair") : STATUS_OK;
}

/* The domain to make the queue pair in. Devices have few doorbells of this kind, or none. */
static struct ibv_pd *claim_doorbell(struct mailbox *mailbox, struct ibv_pd *pd)
{
    struct ibv_td_init_attr thread = {0};
    struct ibv_parent_domain_init_attr parent = {.pd = pd};

    parent.td = mailbox->thread_domain = ibv_alloc_td(pd->context, &thread);
    if (parent.td)
        mailbox->parent_domain = ibv_alloc_parent_domain(pd->context, &parent);
    return mailbox->parent_domain ? mailbox->parent_domain : pd;
}

static enum status open_queues(struct mailbox *mailbox, struct ibv_pd *pd, struct error *err)
{
    const struct mailbox_shape *wanted = &mailbox->shape;
    /* A failure completes every send, signalled or not. */
    enum status status = cq_open(pd->context, wanted->sends, NULL, NULL, &mailbox->send_cq, err);

    if (status == STATUS_OK)
        status = cq_open(pd->context, wanted->receives, wanted->events, wanted->context,
                         &mailbox->receive_cq, err);
    mailbox->pd = wanted->own_doorbell ? claim_doorbell(mailbox, pd) : pd;
    return status;
}

enum status mailbox_open(struct mailbox *mailbox, struct ibv_pd *pd,
                         const struct mailbox_shape *shape, struct error *err)
{
    *mailbox = (struct mailbox){
        .shape = *shape,
        .stride = ROUND_UP(GRH_SIZE + shape->receive_size, CACHE_LINE),
    };
    /* Queue pair numbers are reused, and a random key keeps strays from their next owner. */
    if (!secret_random(&mailbox->name.qkey, sizeof mailbox->name.qkey))
        return FAIL(err, STATUS_SYSTEM, "the kernel gives no random bytes: %m");
    mailbox->name.qkey &= UNPRIVILEGED_QKEYS;

    enum status status =
        pinned_open(&mailbox->memory, pd, slot_offset(mailbox, shape->receives) + WIRE_MAX_FRAME,
                    "pin buffers for datagrams", err);

    if (status == STATUS_OK)
        status = open_queues(mailbox, pd, err);
    return status == STATUS_OK ? bring_up(mailbox, err) : status;
}

void mailbox_close(struct mailbox *mailbox, bool forked)
{
    if (!forked) {
        qp_close(&mailbox->queue);
        if (mailbox->send_cq)
            ibv_destroy_cq(mailbox->send_cq);
        if (mailbox->receive_cq)
            ibv_destroy_cq(mailbox->receive_cq);
        if (mailbox->parent_domain)
            ibv_dealloc_pd(mailbox->parent_domain);
        if (mailbox->thread_domain)
            ibv_dealloc_td(mailbox->thread_domain);
    }
    pinned_close(&mailbox->memory, forked);
    *mailbox = (struct mailbox){0};
}

static void discard_completions(struct ibv_cq *cq)
{
    struct ibv_wc completions[MAILBOX_CHAIN];

    while (ibv_poll_cq(cq, MAILBOX_CHAIN, completions) > 0)
        continue;
}

enum status mailbox_renew(struct mailbox *mailbox, struct error *err)
{
    qp_close(&mailbox->queue);
    mailbox->chained = 0;
    mailbox->completed = mailbox->signalled = mailbox->queued;
    discard_completions(mailbox->send_cq);
    discard_completions(mailbox->receive_cq);
    return bring_up(mailbox, err);
}

static void reap_sends(struct mailbox *mailbox)
{
    struct ibv_wc completions[SEND_COMPLETIONS];
    int count = ibv_poll_cq(mailbox->send_cq, SEND_COMPLETIONS, completions);

    mailbox->failed |= count < 0;
    for (int i = 0; i < count; i++) {
        uint64_t id = completions[i].wr_id;

        mailbox->completions++;
        mailbox->failed |= completions[i].status != IBV_WC_SUCCESS;
        mailbox->completed = (struct mailbox_mark){(uint32_t)(id >> 32), (uint32_t)id};
    }
}

void mailbox_flush(struct mailbox *mailbox)
{
    struct ibv_send_wr *bad;

    if (mailbox->chained > 0 && !mailbox->failed) {
        mailbox->chain[mailbox->chained - 1].next = NULL;
        mailbox->failed = ibv_post_send(mailbox->queue.qp, mailbox->chain, &bad) != 0;
        mailbox->doorbells++;
    }
    mailbox->chained = 0;
    reap_sends(mailbox);
}

/* A datagram never wraps, so the ring's end may be skipped. Returns the mark after it. */
static struct mailbox_mark mark_after(const struct mailbox *mailbox, size_t size)
{
    uint32_t taken = (uint32_t)ROUND_UP(size, CACHE_LINE);
    uint32_t ring = mailbox->shape.send_bytes;
    uint32_t to_end = ring - (mailbox->queued.bytes & (ring - 1));

    return (struct mailbox_mark){mailbox->queued.sends + 1,
                                 mailbox->queued.bytes + taken + (taken > to_end ? to_end : 0)};
}

static bool is_within(const struct mailbox *mailbox, struct mailbox_mark mark,
                      struct mailbox_mark since, uint32_t share)
{
    return mark.sends - since.sends <= mailbox->shape.sends / share &&
           mark.bytes - since.bytes <= mailbox->shape.send_bytes / share;
}

/*
 * A device frees send slots only when a later completion is polled. One is asked for whenever
 * half the slots or bytes have gone without, so a full mailbox always has one coming.
 */
static bool enqueue(struct mailbox *mailbox, const struct destination *to, struct bytes datagram,
                    bool signal)
{
    struct mailbox_mark mark = mark_after(mailbox, datagram.size);

    if (mailbox->chained == MAILBOX_CHAIN || !is_within(mailbox, mark, mailbox->completed, 1))
        mailbox_flush(mailbox);
    if (mailbox->failed || !is_within(mailbox, mark, mailbox->completed, 1))
        return false;

    size_t offset =
        (mark.bytes - ROUND_UP(datagram.size, CACHE_LINE)) & (mailbox->shape.send_bytes - 1);
    uint32_t i = mailbox->chained++;

    if (signal || !is_within(mailbox, mark, mailbox->signalled, 2)) {
        signal = true;
        mailbox->signalled = mark;
    }
    mailbox->queued = mark;
    copy_small(pinned_at(&mailbox->memory, offset), datagram.data, datagram.size);
    mailbox->pieces[i] = pinned_piece(&mailbox->memory, offset, datagram.size);

    struct ibv_send_wr *request = &mailbox->chain[i];

    request->wr_id = (uint64_t)mark.sends << 32 | mark.bytes;
    request->next = request + 1;
    request->sg_list = &mailbox->pieces[i];
    request->num_sge = datagram.size > 0; /* to some devices a length of 0 means 2 GiB */
    request->opcode = IBV_WR_SEND;
    request->send_flags = (signal ? IBV_SEND_SIGNALED : 0U) |
                          (datagram.size <= mailbox->queue.max_inline ? IBV_SEND_INLINE : 0U);
    request->wr.ud.ah = to->ah;
    request->wr.ud.remote_qpn = to->name.qpn;
    request->wr.ud.remote_qkey = to->name.qkey;
    return true;
}

bool mailbox_send(struct mailbox *mailbox, const struct destination *to, struct bytes datagram)
{
    return enqueue(mailbox, to, datagram, false);
}

/* The counts wrap, but whatever lies outside the last queue's worth of sends is long complete. */
static bool is_after(const struct mailbox *mailbox, uint32_t sends, struct mailbox_mark mark)
{
    return sends - mark.sends - 1 < mailbox->queued.sends - mark.sends;
}

bool mailbox_settle(struct mailbox *mailbox, const struct destination *to, uint32_t *sends)
{
    if (is_after(mailbox, *sends, mailbox->signalled) &&
        enqueue(mailbox, to, bytes_of(NULL, 0), true))
        *sends = mailbox->queued.sends;
    mailbox_flush(mailbox);
    return !is_after(mailbox, *sends, mailbox->completed);
}

uint32_t mailbox_receive(struct mailbox *mailbox, mailbox_taker *take, void *context)
{
    struct ibv_wc completions[MAILBOX_CHAIN];
    uint64_t slots[MAILBOX_CHAIN];
    int count = ibv_poll_cq(mailbox->receive_cq, MAILBOX_CHAIN, completions);

    if (count <= 0) {
        mailbox->failed |= count < 0;
        return 0;
    }
    for (int i = 0; i < count; i++) {
        uint32_t size = completions[i].byte_len - GRH_SIZE;

        slots[i] = completions[i].wr_id;
        if (completions[i].status != IBV_WC_SUCCESS)
            mailbox->failed = true;
        else if (size <= mailbox->shape.receive_size)
            take(context,
                 bytes_of(pinned_at(&mailbox->memory, slot_offset(mailbox, slots[i]) + GRH_SIZE),
                          size));
    }
    mailbox->completions += (uint32_t)count;
    if (!mailbox->failed)
        mailbox->failed = !post_receives(mailbox, slots, (uint32_t)count);
    return (uint32_t)count;
}

void mailbox_arm(struct mailbox *mailbox)
{
    mailbox->failed |= ibv_req_notify_cq(mailbox->receive_cq, 0) != 0;
}
