#include "client/lib/link/verbs/requests_private.h"

#include <errno.h>

#include "proto/link/verbs/messages.h"

enum { DEPTH = 256, COMPLETIONS = 4 };

enum status requests_open(struct requests *requests, struct ibv_pd *pd, const struct port *port,
                          struct ibv_comp_channel *events, uint8_t kinds, struct error *err)
{
    requests->depth = qp_affordable_sends(port, DEPTH, LINK_QUEUE_SHARE);
    if (cq_open(pd->context, requests->depth, events, NULL, &requests->cq, err) != STATUS_OK)
        return err->status;

    bool unreliable = (kinds & REQUESTS_UC) && port_has_type(pd, IBV_QPT_UC);
    struct qp_shape shape = {
        .type = unreliable ? IBV_QPT_UC : IBV_QPT_RC,
        .send_cq = requests->cq,
        .receive_cq = requests->cq,
        .sends = requests->depth,
        .inlines = true,
    };

    if (!unreliable && !(kinds & REQUESTS_RC))
        return FAIL(err, STATUS_UNSUPPORTED,
                    "the server takes only UC requests, which %s cannot send; set its "
                    "rdma.requests to \"auto\"",
                    port_device(port));
    return qp_open(&requests->queue, pd, &shape, err);
}

void requests_close(struct requests *requests)
{
    qp_close(&requests->queue);
    if (requests->cq)
        ibv_destroy_cq(requests->cq);
    requests->cq = NULL;
    requests->queued = requests->posted = requests->signalled = requests->completed = 0;
}

void requests_queue(struct requests *requests, const struct frame_write *write)
{
    if (requests->queued - requests->posted < REQUESTS_BACKLOG)
        requests->backlog[requests->queued++ % REQUESTS_BACKLOG] = *write;
}

enum status requests_reap(struct requests *requests, struct error *err)
{
    struct ibv_wc completions[COMPLETIONS];
    int count = ibv_poll_cq(requests->cq, COMPLETIONS, completions);

    if (count < 0)
        return FAIL(err, STATUS_UNAVAILABLE, "a completion queue has failed");
    for (int i = 0; i < count; i++) {
        if (completions[i].status != IBV_WC_SUCCESS)
            return qp_failure(completions[i].status, err);
        requests->completed = (uint32_t)completions[i].wr_id;
        requests->counters->completions++;
    }
    return STATUS_OK;
}

/* A device frees send slots only when a later completion is polled: ask for one each half queue. */
static void fill_request(struct requests *requests, struct ibv_send_wr *request)
{
    struct frame_write *write = &requests->backlog[requests->posted++ % REQUESTS_BACKLOG];

    request->wr_id = requests->posted;
    request->next = request + 1;
    request->sg_list = &write->from;
    request->num_sge = 1;
    request->opcode = IBV_WR_RDMA_WRITE;
    request->send_flags = write->from.length <= requests->queue.max_inline ? IBV_SEND_INLINE : 0;
    request->wr.rdma.remote_addr = write->to;
    request->wr.rdma.rkey = write->key;
    if (requests->posted - requests->signalled >= requests->depth / 2) {
        request->send_flags |= IBV_SEND_SIGNALED;
        requests->signalled = requests->posted;
    }
}

enum status requests_flush(struct requests *requests, struct error *err)
{
    while (requests_are_waiting(requests)) {
        if (requests->signalled != requests->completed && requests_reap(requests, err) != STATUS_OK)
            return err->status;

        uint32_t room = requests->depth - (requests->posted - requests->completed);
        uint32_t count =
            MIN(MIN(requests->queued - requests->posted, room), (uint32_t)REQUESTS_CHAIN);
        struct ibv_send_wr *bad;

        if (count == 0)
            break;
        for (uint32_t i = 0; i < count; i++)
            fill_request(requests, &requests->chain[i]);
        requests->chain[count - 1].next = NULL;
        requests->counters->doorbells++;

        int failure = ibv_post_send(requests->queue.qp, requests->chain, &bad);

        if (failure) {
            errno = failure;
            return FAIL(err, STATUS_UNAVAILABLE, "cannot post a request: %m");
        }
    }
    return STATUS_OK;
}
