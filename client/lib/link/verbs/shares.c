/* The caller's buffers, and the queue pair by which the server reaches them. */
#include "client/lib/link/verbs/private.h"
#include "proto/base/clock.h"

enum { MAX_READS = 16, REMOTE_ACCESS = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE };

#define ASK_AGAIN_NS NS_PER_S

static uint8_t reads_allowed(const struct verbs_link *link)
{
    return MIN(link->port.max_reads_in, (uint8_t)MAX_READS);
}

static enum status ask_for_bulk(struct verbs_link *link, struct error *err)
{
    struct verbs_bulk *bulk = &link->bulk;

    if (!bulk->pd && !(bulk->pd = ibv_alloc_pd(link->context)))
        return verbs_fail(err, "make a protection domain");
    if (!bulk->cq && cq_open(link->context, 2, NULL, NULL, &bulk->cq, err) != STATUS_OK)
        return err->status;

    struct qp_shape shape = {.type = IBV_QPT_RC, .send_cq = bulk->cq, .receive_cq = bulk->cq};

    if (!bulk->queue.qp && qp_open(&bulk->queue, bulk->pd, &shape, err) != STATUS_OK)
        return err->status;

    struct verbs_message message = {
        .type = VERBS_BULK,
        .end = bulk->queue.end,
        .max_reads = reads_allowed(link),
        .max_message = link->port.max_message,
    };

    bulk->state = BULK_ASKED;
    return verbs_send_message(link, &message, err);
}

enum status verbs_take_bulk_ready(struct verbs_link *link, const struct verbs_message *message,
                                  struct error *err)
{
    struct verbs_bulk *bulk = &link->bulk;
    struct qp_terms terms = {
        .access = REMOTE_ACCESS, .timeout = QP_PATIENT_TIMEOUT, .reads_in = reads_allowed(link)};

    if (bulk->state != BULK_ASKED)
        return STATUS_OK;
    if (message->refusal.status != STATUS_OK) {
        bulk->state = BULK_REFUSED;
        bulk->refusal = message->refusal;
        bulk->refused_ns = clock_now_ns();
        return STATUS_OK;
    }
    bulk->state = BULK_READY;
    return qp_connect(&bulk->queue, &link->path, &message->end, &terms, err);
}

static enum status need_bulk(struct verbs_link *link, struct error *err)
{
    struct verbs_bulk *bulk = &link->bulk;

    if (bulk->state == BULK_REVOKED)
        return FAIL(err, STATUS_UNAVAILABLE, "the server was cut off from all buffers");
    if (bulk->state == BULK_REFUSED && clock_now_ns() - bulk->refused_ns < ASK_AGAIN_NS)
        return FAIL(err, STATUS_LIMIT, "%s", bulk->refusal.text);
    if (bulk->state == BULK_NONE || bulk->state == BULK_REFUSED)
        return ask_for_bulk(link, err);
    return STATUS_OK;
}

enum status verbs_share(struct link *base, const struct region *region, struct share *share,
                        struct error *err)
{
    struct verbs_link *link = verbs_link_of(base);
    enum status status = need_bulk(link, err);
    struct ibv_mr *mr;
    const char *method;

    if (status != STATUS_OK) {
        verbs_unshare(base, share);
        return status;
    }
    if (!share->state) {
        if (pinned_register(link->bulk.pd, region, REMOTE_ACCESS, &mr, &method, err) != STATUS_OK)
            return err->status;
        *share = (struct share){.address = region->address, .key = mr->rkey, .state = mr};
    }
    return link->bulk.state == BULK_READY ? STATUS_OK : STATUS_PENDING;
}

enum status verbs_unshare(struct link *base, struct share *share)
{
    (void)base;
    if (share->state)
        ibv_dereg_mr(share->state);
    *share = (struct share){0};
    return STATUS_OK;
}

bool verbs_revoke(struct link *base)
{
    struct verbs_bulk *bulk = &verbs_link_of(base)->bulk;

    qp_close(&bulk->queue);
    bulk->state = BULK_REVOKED;
    return true;
}

void verbs_close_bulk(struct verbs_bulk *bulk)
{
    qp_close(&bulk->queue);
    if (bulk->cq)
        ibv_destroy_cq(bulk->cq);
    if (bulk->pd)
        ibv_dealloc_pd(bulk->pd);
}
