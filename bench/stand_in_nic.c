#include "bench/stand_in_nic.h"

#include <sys/eventfd.h>

#include "proto/base/bytes.h"

#undef ibv_reg_mr

enum { ENTRIES = 256 };

struct completions {
    struct ibv_cq cq;
    uint32_t added;
    uint32_t taken;
    uint64_t ids[ENTRIES];
};

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *request, struct ibv_send_wr **bad)
{
    struct completions *queue = CONTAINER_OF(qp->send_cq, struct completions, cq);

    (void)bad;
    for (; request; request = request->next) {
        if (request->send_flags & IBV_SEND_SIGNALED)
            queue->ids[queue->added++ % ENTRIES] = request->wr_id;
    }
    return 0;
}

static int poll_cq(struct ibv_cq *cq, int most, struct ibv_wc *out)
{
    struct completions *queue = CONTAINER_OF(cq, struct completions, cq);
    int count = 0;

    for (; count < most && queue->taken != queue->added; count++)
        out[count] = (struct ibv_wc){.wr_id = queue->ids[queue->taken++ % ENTRIES]};
    return count;
}

/* A completion is there before its poster looks again, so no event is ever needed. */
static int req_notify_cq(struct ibv_cq *cq, int solicited_only)
{
    (void)cq;
    (void)solicited_only;
    return 0;
}

struct ibv_context stand_in_nic = {
    .ops = {.post_send = post_send, .poll_cq = poll_cq, .req_notify_cq = req_notify_cq}};

#pragma GCC diagnostic ignored "-Wunused-parameter"

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
    static struct ibv_comp_channel channel;

    channel.fd = eventfd(0, EFD_CLOEXEC);
    return &channel;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int cqe, void *cq_context,
                             struct ibv_comp_channel *channel, int comp_vector)
{
    static struct completions queue = {.cq.context = &stand_in_nic};

    return &queue.cq;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *qp_init_attr)
{
    static struct ibv_qp qp = {.context = &stand_in_nic};

    qp.send_cq = qp_init_attr->send_cq;
    return &qp;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int attr_mask)
{
    return 0;
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *addr, size_t length, int access)
{
    static struct ibv_mr mr;

    return &mr;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova,
                                unsigned access)
{
    return ibv_reg_mr(pd, addr, length, 0);
}
