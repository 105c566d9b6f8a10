#include "proto/link/verbs/queue_pair.h"

#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>

#include "proto/auth/secret.h"

enum {
    PSN_MASK = 0xffffff,
    RETRIES = 7,
    RNR_RETRY_FOR_EVER = 7,
    RNR_WAIT_5_MS = 18,
    /* The most that mlx5 pins for a send with inline bytes is 512, and for its completion 128. */
    PINNED_A_SEND = 1024,
    LEAST_SENDS = 32
};

enum status cq_open_events(struct ibv_context *context, struct ibv_comp_channel **events,
                           struct error *err)
{
    *events = ibv_create_comp_channel(context);
    if (!*events)
        return verbs_fail(err, "create a completion channel");
    fcntl((*events)->fd, F_SETFL, O_NONBLOCK);
    return STATUS_OK;
}

enum status cq_open(struct ibv_context *context, uint32_t entries, struct ibv_comp_channel *events,
                    void *cq_context, struct ibv_cq **cq, struct error *err)
{
    static atomic_uint turn;
    unsigned vector = events ? atomic_fetch_add(&turn, 1) + 1 : 0;

    vector %= (unsigned)MAX(context->num_comp_vectors, 1);
    *cq = ibv_create_cq(context, (int)entries, cq_context, events, (int)vector);
    if (!*cq)
        return verbs_fail(err, "create a completion queue");
    if (events && (errno = ibv_req_notify_cq(*cq, 0)))
        return verbs_fail(err, "arm a completion queue");
    return STATUS_OK;
}

uint32_t qp_affordable_sends(const struct port *port, uint32_t most, size_t share)
{
    uint32_t bytes =
        device_affordable_bytes(most * PINNED_A_SEND, LEAST_SENDS * PINNED_A_SEND, share);

    return MIN(bytes / PINNED_A_SEND, port->max_queue);
}

enum status qp_open(struct queue_pair *queue, struct ibv_pd *pd, const struct qp_shape *shape,
                    struct error *err)
{
    /* A device does not tell its inline limit, and refuses to be asked for more. */
    static const uint32_t inline_sizes[] = {220, 128, 96, 64, 32, 0};
    size_t step = shape->inlines ? 0 : COUNT_OF(inline_sizes) - 1;

    *queue = (struct queue_pair){0};
    if (!secret_random(&queue->end.psn, sizeof queue->end.psn))
        return FAIL(err, STATUS_SYSTEM, "the kernel gives no random bytes: %m");
    queue->end.psn &= PSN_MASK;
    for (; step < COUNT_OF(inline_sizes); step++) {
        struct ibv_qp_init_attr attr = {
            .qp_context = shape->context,
            .send_cq = shape->send_cq,
            .recv_cq = shape->receive_cq,
            .cap = {.max_send_wr = MAX(shape->sends, 1U),
                    .max_recv_wr = MAX(shape->receives, 1U),
                    .max_send_sge = 1,
                    .max_recv_sge = MAX(shape->receive_pieces, 1U),
                    .max_inline_data = inline_sizes[step]},
            .qp_type = shape->type,
        };

        queue->qp = ibv_create_qp(pd, &attr);
        if (queue->qp) {
            queue->end.qpn = queue->qp->qp_num;
            queue->max_inline = attr.cap.max_inline_data;
            return STATUS_OK;
        }
    }
    return verbs_fail(err, "create a queue pair");
}

void qp_close(struct queue_pair *queue)
{
    if (queue->qp)
        ibv_destroy_qp(queue->qp);
    queue->qp = NULL;
}

enum status qp_prepare(const struct queue_pair *queue, const struct path *path,
                       const struct qp_terms *terms, struct error *err)
{
    struct ibv_qp_attr attr = {
        .qp_state = IBV_QPS_INIT,
        .pkey_index = path->pkey_index,
        .port_num = path->address.port_num,
        .qp_access_flags = terms->access,
    };

    errno = ibv_modify_qp(queue->qp, &attr,
                          IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
    return errno ? verbs_fail(err, "set up a queue pair") : STATUS_OK;
}

static enum status no_way(struct error *err)
{
    if (errno == ENOMEM)
        return verbs_fail(err, "address the peer");
    return FAIL(err, STATUS_UNAVAILABLE,
                "cannot reach the peer's RDMA port: %m; see that both are on one fabric");
}

enum status qp_finish(const struct queue_pair *queue, const struct path *path,
                      const struct qp_end *peer, const struct qp_terms *terms, struct error *err)
{
    struct ibv_qp_attr attr = {
        .qp_state = IBV_QPS_RTR,
        .ah_attr = path->address,
        .path_mtu = (enum ibv_mtu)(__builtin_ctz(path->mtu) - 7),
        .dest_qp_num = peer->qpn,
        .rq_psn = peer->psn,
        .max_dest_rd_atomic = terms->reads_in,
        .min_rnr_timer = RNR_WAIT_5_MS,
        .sq_psn = queue->end.psn,
        .timeout = terms->timeout,
        .retry_cnt = terms->must_give_up ? RETRIES - 1 : RETRIES,
        .rnr_retry = RNR_RETRY_FOR_EVER,
        .max_rd_atomic = terms->reads_out,
    };
    int to_receive = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
    int to_send = IBV_QP_STATE | IBV_QP_SQ_PSN;

    if (queue->qp->qp_type == IBV_QPT_RC) {
        to_receive |= IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
        to_send |= IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
    }
    if ((errno = ibv_modify_qp(queue->qp, &attr, to_receive)))
        return no_way(err);
    attr.qp_state = IBV_QPS_RTS;
    errno = ibv_modify_qp(queue->qp, &attr, to_send);
    return errno ? verbs_fail(err, "start a queue pair") : STATUS_OK;
}

enum status qp_connect(const struct queue_pair *queue, const struct path *path,
                       const struct qp_end *peer, const struct qp_terms *terms, struct error *err)
{
    enum status status = qp_prepare(queue, path, terms, err);

    return status == STATUS_OK ? qp_finish(queue, path, peer, terms, err) : status;
}

enum status qp_open_address(struct ibv_pd *pd, const struct path *path, struct ibv_ah **ah,
                            struct error *err)
{
    struct ibv_ah_attr attr = path->address;

    *ah = ibv_create_ah(pd, &attr);
    return *ah ? STATUS_OK : no_way(err);
}

enum status qp_failure(enum ibv_wc_status status, struct error *err)
{
    if (status == IBV_WC_RETRY_EXC_ERR)
        return FAIL(err, STATUS_UNAVAILABLE, "the peer no longer answers over RDMA");
    return FAIL(err, STATUS_UNAVAILABLE, "an RDMA queue pair failed: %s",
                ibv_wc_status_str(status));
}
