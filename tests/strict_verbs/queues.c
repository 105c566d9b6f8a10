/* Queue pairs whose send slots come free only when a later completion is polled. */
#include "tests/strict_verbs/strict.h"

#include <errno.h>
#include <unistd.h>

struct send {
    const struct ibv_ah *ah;
    bool signalled;
};

struct record {
    struct list listed;
    struct ibv_qp *qp;
    struct ibv_qp_cap cap;
    uint32_t mtu;
    uint32_t receives;
    bool used;
    int unproven; /* the peer's device to which WRITEs have gone since the last READ, or -1 */
    uint64_t posted;
    uint64_t freed;
    struct send sends[];
};

static struct list records = {&records, &records};
static struct ibv_context_ops real;

#define EACH_RECORD(record)                                                                        \
    for (struct record *record = LIST_FIRST_OF(&records, struct record, listed);                   \
         &record->listed != &records;                                                              \
         record = LIST_FIRST_OF(&record->listed, struct record, listed))

static struct record *find(const struct ibv_context *context, uint32_t qpn)
{
    EACH_RECORD(record)
    {
        if (record->qp->context == context && record->qp->qp_num == qpn)
            return record;
    }
    return NULL;
}

static struct send *send_at(struct record *record, uint64_t position)
{
    return &record->sends[position % record->cap.max_send_wr];
}

bool is_in_flight(const struct ibv_ah *ah)
{
    EACH_RECORD(record)
    {
        for (uint64_t i = record->freed; i < record->posted; i++) {
            if (send_at(record, i)->ah == ah)
                return true;
        }
    }
    return false;
}

/* A failure completes every request, signalled or not. The size is what was asked for. */
static void check_room(const struct ibv_cq *cq)
{
    uint64_t entries = 0;

    EACH_RECORD(record)
    {
        entries += record->qp->send_cq == cq ? record->posted - record->freed : 0;
        entries += record->qp->recv_cq == cq ? record->receives : 0;
    }
    REQUIRE(entries <= (uint64_t)cq->cqe, "a CQ of %d entries can overrun", cq->cqe);
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int cqe, void *cq_context,
                             struct ibv_comp_channel *channel, int comp_vector)
{
    REQUIRE(cqe <= MAX_QUEUE, "a CQ of %d entries is beyond the device's limit", cqe);

    REQUIRE(comp_vector < COMPLETION_VECTORS, "there is no completion vector %d", comp_vector);
    if (channel)
        tell("a CQ has vector %d", comp_vector);

    struct ibv_cq *cq = REAL(ibv_create_cq)(context, cqe, cq_context, channel, 0);

    if (cq && !charge_cq(cq, context, cqe)) {
        REAL(ibv_destroy_cq)(cq);
        errno = ENOMEM;
        return NULL;
    }
    if (cq)
        cq->cqe = cqe;
    return cq;
}

int ibv_destroy_cq(struct ibv_cq *cq)
{
    check_may_block("destroy a CQ");
    refund(cq);
    return REAL(ibv_destroy_cq)(cq);
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
    const char *inline_setting = getenv("STRICT_VERBS_INLINE");
    uint32_t most_inline = inline_setting ? strtoul(inline_setting, NULL, 10) : MAX_INLINE;
    struct ibv_qp_cap cap = attr->cap;

    if ((attr->qp_type == IBV_QPT_UC && !getenv("STRICT_VERBS_UC")) ||
        cap.max_inline_data > most_inline || MAX(cap.max_send_sge, cap.max_recv_sge) > MAX_PIECES ||
        MAX(cap.max_send_wr, cap.max_recv_wr) > MAX_QUEUE) {
        errno = EINVAL;
        return NULL;
    }

    struct ibv_qp *qp = REAL(ibv_create_qp)(pd, attr);

    if (!qp)
        return NULL;
    attr->cap = cap;
    if (!charge_qp(qp, pd->context, attr)) {
        REAL(ibv_destroy_qp)(qp);
        errno = ENOMEM;
        return NULL;
    }

    struct record *record = calloc(1, sizeof *record + cap.max_send_wr * sizeof(struct send));

    record->qp = qp;
    record->cap = cap;
    record->unproven = -1;
    record->mtu = active_mtu(pd->context);

    LOCKED;
    list_append(&records, &record->listed);
    return qp;
}

int ibv_destroy_qp(struct ibv_qp *qp)
{
    check_may_block("destroy a queue pair");
    refund(qp);
    {
        LOCKED;
        struct record *record = find(qp->context, qp->qp_num);

        list_remove(&record->listed);
        free(record);
    }
    return REAL(ibv_destroy_qp)(qp);
}

/* irdma cannot start a queue pair again once it has been used. */
static bool is_restart(struct ibv_qp *qp, enum ibv_qp_state state)
{
    LOCKED;
    struct record *record = find(qp->context, qp->qp_num);

    record->used |= state == IBV_QPS_RTS;
    return record->used && state == IBV_QPS_INIT;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask)
{
    check_may_block("change a queue pair");
    if (is_restart(qp, attr->qp_state))
        return EINVAL;

    int failure = REAL(ibv_modify_qp)(qp, attr, mask);
    LOCKED;
    struct record *record = find(qp->context, qp->qp_num);

    if (mask & IBV_QP_AV)
        check_address(&attr->ah_attr);
    REQUIRE(!(mask & IBV_QP_QKEY) || attr->qkey <= INT32_MAX, "a qkey needs privileges");
    REQUIRE(!(mask & IBV_QP_MAX_QP_RD_ATOMIC) || attr->max_rd_atomic <= MAX_READS,
            "too many READs");
    REQUIRE(!(mask & IBV_QP_MAX_DEST_RD_ATOMIC) || attr->max_dest_rd_atomic <= MAX_READS,
            "too many READs are allowed in");
    if (mask & IBV_QP_PATH_MTU) {
        REQUIRE(128U << attr->path_mtu <= record->mtu, "a path's MTU is above the port's");
        record->mtu = 128U << attr->path_mtu;
    }
    if (attr->qp_state == IBV_QPS_RESET) {
        record->freed = record->posted;
        record->receives = 0;
    }
    return failure;
}

static uint64_t size_of(const struct ibv_sge *pieces, int count, uint32_t most)
{
    uint64_t size = 0;

    REQUIRE((uint32_t)count <= most, "%d scatter entries are too many", count);
    for (int i = 0; i < count; i++) {
        REQUIRE(pieces[i].length > 0, "an entry of length 0 means 2 GiB");
        size += pieces[i].length;
    }
    return size;
}

/* A READ proves that earlier WRITEs have landed only on its own path over PCIe. */
static void check_proof(struct record *record, const struct ibv_send_wr *request)
{
    bool writes = request->opcode == IBV_WR_RDMA_WRITE;

    if (request->num_sge == 0 || (!writes && request->opcode != IBV_WR_RDMA_READ))
        return;
    int device = device_at(request->wr.rdma.remote_addr);
    REQUIRE(record->unproven < 0 || record->unproven == device,
            "WRITEs to the peer's device %d have no READ behind them", record->unproven);
    record->unproven = writes ? device : -1;
}

static void check_send(struct record *record, const struct ibv_send_wr *request)
{
    uint64_t size = size_of(request->sg_list, request->num_sge, record->cap.max_send_sge);
    bool on_device =
        request->num_sge > 0 && is_device_memory(record->qp->context, request->sg_list[0].lkey);
    enum ibv_qp_type type = record->qp->qp_type;

    REQUIRE(size <= (type == IBV_QPT_RC ? MAX_MESSAGE : record->mtu),
            "a message of %lu bytes is too long", size);
    REQUIRE(!(request->send_flags & IBV_SEND_INLINE) ||
                (size <= record->cap.max_inline_data && !on_device),
            "these %lu bytes cannot be inline", size);
    REQUIRE(request->opcode != IBV_WR_RDMA_READ || !on_device || size > SCATTERED_TO_CQE,
            "the CPU would copy a short READ to GPU memory");
    REQUIRE(record->posted - record->freed < record->cap.max_send_wr,
            "a send queue of %u overflows", record->cap.max_send_wr);
    check_proof(record, request);
    *send_at(record, record->posted++) = (struct send){
        .ah = type == IBV_QPT_UD ? request->wr.ud.ah : NULL,
        .signalled = request->send_flags & IBV_SEND_SIGNALED,
    };
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *first, struct ibv_send_wr **bad)
{
    const char *breaker = getenv("STRICT_VERBS_BREAK_WHILE");
    LOCKED;
    struct record *record = find(qp->context, qp->qp_num);

    for (struct ibv_send_wr *request = first; request; request = request->next)
        check_send(record, request);
    check_room(qp->send_cq);
    if (qp->qp_type == IBV_QPT_UD && breaker && access(breaker, F_OK) == 0)
        REAL(ibv_modify_qp)(qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE);
    return real.post_send(qp, first, bad);
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *first, struct ibv_recv_wr **bad)
{
    LOCKED;
    struct record *record = find(qp->context, qp->qp_num);

    for (struct ibv_recv_wr *request = first; request; request = request->next) {
        uint64_t size = size_of(request->sg_list, request->num_sge, record->cap.max_recv_sge);

        REQUIRE(qp->qp_type != IBV_QPT_UD || size >= record->mtu + GRH_SIZE,
                "a long datagram would break a receive of %lu bytes", size);
        REQUIRE(record->receives++ < record->cap.max_recv_wr, "a receive queue overflows");
    }
    check_room(qp->recv_cq);
    return real.post_recv(qp, first, bad);
}

/* Of a failed completion only the id and the status mean anything. */
static void take_completion(struct record *record, struct ibv_wc *completion)
{
    if (completion->status != IBV_WC_SUCCESS) {
        completion->opcode = (enum ibv_wc_opcode) ~0;
        completion->byte_len = UINT32_MAX;
    } else if (completion->opcode & IBV_WC_RECV) {
        record->receives -= record->receives > 0;
    } else {
        while (record->freed < record->posted && !send_at(record, record->freed++)->signalled)
            continue;
    }
}

static int poll_cq(struct ibv_cq *cq, int most, struct ibv_wc *completions)
{
    int count = real.poll_cq(cq, most, completions);

    for (int i = 0; i < count; i++) {
        LOCKED;
        struct record *record = find(cq->context, completions[i].qp_num);

        if (record)
            take_completion(record, &completions[i]);
    }
    return count;
}

void watch_queues(struct ibv_context *context)
{
    real = context->ops;
    context->ops.post_send = post_send;
    context->ops.post_recv = post_recv;
    context->ops.poll_cq = poll_cq;
}
