#include "daemon/link/verbs/bulk.h"

#include <stdlib.h>

#include "daemon/base/log.h"
#include "daemon/link/verbs/connection.h"
#include "daemon/serve/lane.h"
#include "daemon/serve/move.h"

enum {
    DEPTH = 128,
    CHAIN = 32,
    MAX_READS = 16,
    MAX_STRETCH = 1 << 20,
    BATCH_BYTES = 1 << 20,  /* a completion is asked for after this much */
    WINDOW_BYTES = 4 << 20, /* in flight for one session */
    BATCH_SLOTS = STAGING_SLOTS / 8,
    SESSION_SLOTS = STAGING_SLOTS / 2, /* a session that stalls leaves some to the others */
    /* mlx5 may deliver a READ this short in its completion, for the CPU to copy. */
    SCATTERED_TO_CQE = 64,
    TIMEOUT = 16
};

/* What one work request does at this end. */
struct work {
    struct run local;
    uint8_t slot; /* or STAGING_NO_SLOT */
    bool incoming;
    bool ends_move;
};

/* Work requests of one move that leave with one doorbell. The last is signalled. */
struct batch {
    uint32_t count;
    uint32_t bytes;
    uint32_t slots;
    uint32_t staged_bytes;
    struct ibv_sge pieces[CHAIN];
    struct ibv_send_wr requests[CHAIN];
};

static struct work *work_at(const struct bulk *bulk, uint32_t position)
{
    return &bulk->works[position % DEPTH];
}

static void finish_first_move(struct bulk *bulk, enum status status)
{
    struct move *move = LIST_FIRST_OF(&bulk->moves, struct move, queued);

    list_remove(&move->queued);
    move_finish(move, status);
}

static void retire_one(struct bulk *bulk)
{
    const struct work *work = work_at(bulk, bulk->retired++);

    bulk->bytes_in_flight -= work->local.size;
    if (work->slot != STAGING_NO_SLOT) {
        staging_give_back(&bulk->mover->staging, work->slot);
        bulk->slots_held--;
    }
}

/*
 * Destroying the queue pair is the one sure way to make the NIC let go of memory. It may discard
 * completions, so what was in flight is told by our own records.
 */
static void halt(struct bulk *bulk)
{
    bulk->running = false;
    qp_close(&bulk->queue);
    while (bulk->retired != bulk->posted)
        retire_one(bulk);
    while (!list_is_empty(&bulk->moves))
        finish_first_move(bulk, STATUS_TRANSFER_FAILED);
    mover_leave(bulk->mover, &bulk->user);
    mover_resume_all(bulk->mover);
}

/* The session's own reference is certain here: bulk_stop() puts one in its place. */
static void fail(struct bulk *bulk, const char *why)
{
    log_debug("a transfer with %s failed: %s", bulk->session->peer, why);
    counter_add_shared(&bulk->nic->server_link->server->counters.rdma_errors, 1);
    halt(bulk);
    session_end_soon(bulk->session);
}

static void add_request(struct bulk *bulk, struct batch *batch, const struct work *work,
                        struct ibv_sge local, const struct piece *remote)
{
    uint32_t i = batch->count++;

    *work_at(bulk, bulk->posted++) = *work;
    bulk->bytes_in_flight += work->local.size;
    batch->bytes += work->local.size;
    batch->pieces[i] = local;
    batch->requests[i] = (struct ibv_send_wr){
        .wr_id = bulk->posted,
        .next = &batch->requests[i + 1],
        .sg_list = &batch->pieces[i],
        .num_sge = 1,
        .opcode = work->incoming ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE,
        .wr.rdma = {.remote_addr = remote->address, .rkey = remote->key},
    };
}

static enum status reach_directly(struct bulk *bulk, const struct work *work, struct ibv_sge *local)
{
    struct chunks *chunks = work->local.on_device ? &bulk->mover->device : &bulk->mover->host;
    enum status status = chunks_find(chunks, local, bulk->session, bulk->helper);

    if (status == STATUS_OK && work->local.on_device && local->length <= SCATTERED_TO_CQE)
        return STATUS_UNSUPPORTED;
    return status;
}

static enum status stage(struct bulk *bulk, struct batch *batch, struct work *work,
                         struct ibv_sge *local)
{
    struct staging *staging = &bulk->mover->staging;

    if (bulk->slots_held == SESSION_SLOTS ||
        (work->slot = staging_take(staging)) == STAGING_NO_SLOT)
        return STATUS_AGAIN;
    bulk->slots_held++;
    batch->slots++;
    work->local.size = MIN(local->length, staging->slot_size);
    batch->staged_bytes += work->local.size;
    *local = staging_piece(staging, work->slot, work->local.size);
    if (!work->incoming)
        staging_copy(staging, work->slot, &work->local, true);
    return STATUS_OK;
}

/*
 * A WRITE's completion says that the client's NIC has the bytes, not that they are in memory,
 * and the move's reply takes another queue pair. A READ is answered only once they are.
 */
static void add_proof(struct bulk *bulk, struct batch *batch, const struct stretch *last)
{
    struct work work = {.slot = STAGING_NO_SLOT, .incoming = true};

    add_request(bulk, batch, &work, staging_scratch(&bulk->mover->staging), &last->remote);
}

/* Adds the move's next stretch. False if that must wait for a registration or a slot. */
static bool add_stretch(struct bulk *bulk, struct batch *batch, struct move *move)
{
    struct stretch stretch = move_next(move, bulk->max_stretch);
    struct work work = {stretch.local, STAGING_NO_SLOT, .incoming = !move->to_client};
    struct ibv_sge local = {.addr = stretch.local.address, .length = stretch.local.size};
    enum status status = reach_directly(bulk, &work, &local);

    if (status == STATUS_UNSUPPORTED)
        status = stage(bulk, batch, &work, &local);
    if (status != STATUS_OK) {
        mover_wait(bulk->mover, &bulk->user);
        return false;
    }
    work.local.size = local.length;
    add_request(bulk, batch, &work, local, &stretch.remote);
    move_advance(move, local.length);
    if (move->done < move->size)
        return true;
    if (move->to_client)
        add_proof(bulk, batch, &stretch);
    work_at(bulk, bulk->posted - 1)->ends_move = true;
    bulk->next = move->queued.next;
    return true;
}

/* A stretch may need a second request, for its proof. */
static bool has_room(const struct bulk *bulk, const struct batch *batch)
{
    return batch->count + 2 <= CHAIN && bulk->posted - bulk->retired + 2 <= DEPTH &&
           batch->bytes < BATCH_BYTES && batch->slots < BATCH_SLOTS &&
           bulk->bytes_in_flight < WINDOW_BYTES;
}

static bool post_batch(struct bulk *bulk, struct move *move)
{
    struct ibv_send_wr *bad;
    struct batch batch;

    batch.count = batch.bytes = batch.slots = batch.staged_bytes = 0;
    while (move->done < move->size && has_room(bulk, &batch) && add_stretch(bulk, &batch, move))
        continue;
    if (batch.count == 0)
        return false;
    if (batch.staged_bytes > 0)
        counter_add_shared(&bulk->nic->server_link->server->counters.bulk_bytes_staged,
                           batch.staged_bytes);
    batch.requests[batch.count - 1].next = NULL;
    batch.requests[batch.count - 1].send_flags = IBV_SEND_SIGNALED;
    /* Earlier batches keep the NIC busy while this one's copies run. */
    if (!staging_wait(&bulk->mover->staging))
        fail(bulk, "a copy from the GPU failed");
    else if (ibv_post_send(bulk->queue.qp, batch.requests, &bad) != 0)
        fail(bulk, "the device refused a work request");
    return bulk->running;
}

static void pump(struct mover_user *user)
{
    struct bulk *bulk = CONTAINER_OF(user, struct bulk, user);

    while (bulk->running && bulk->next != &bulk->moves &&
           post_batch(bulk, CONTAINER_OF(bulk->next, struct move, queued)))
        continue;
}

/* Puts what was read, up to a position, where the store's CPU or GPU will see it. */
static bool place_incoming(struct bulk *bulk, uint32_t position)
{
    struct staging *staging = &bulk->mover->staging;
    bool wrote_to_gpu = false;

    for (uint32_t i = bulk->retired; i != position; i++) {
        const struct work *work = work_at(bulk, i);

        if (work->incoming && work->slot != STAGING_NO_SLOT)
            staging_copy(staging, work->slot, &work->local, false);
        else if (work->incoming)
            wrote_to_gpu |= work->local.on_device;
    }
    return staging_wait(staging) && (!wrote_to_gpu || gpu_flush_nic_writes(staging->gpu));
}

static void take_completion(struct bulk *bulk, const struct ibv_wc *completion)
{
    uint32_t position = (uint32_t)completion->wr_id;

    if (completion->status != IBV_WC_SUCCESS) {
        fail(bulk, ibv_wc_status_str(completion->status));
        return;
    }
    if (!place_incoming(bulk, position)) {
        fail(bulk, "a copy to the GPU failed");
        return;
    }
    while (bulk->retired != position) {
        bool ends_move = work_at(bulk, bulk->retired)->ends_move;

        retire_one(bulk);
        if (ends_move)
            finish_first_move(bulk, STATUS_OK);
    }
    /* Those that waited for a slot have it before this session takes it again. */
    list_remove(&bulk->user.waiting);
    mover_resume_all(bulk->mover);
    pump(&bulk->user);
}

/* Takes no more than the queue held at the start: later completions raise another event. */
static void on_completed(struct mover_user *user)
{
    struct bulk *bulk = CONTAINER_OF(user, struct bulk, user);
    struct ibv_wc completions[DEPTH];

    if (!bulk->running)
        return;

    int count = ibv_req_notify_cq(bulk->cq, 0) ? -1 : ibv_poll_cq(bulk->cq, DEPTH, completions);

    if (count < 0)
        fail(bulk, "its completion queue failed");
    for (int i = 0; i < count && bulk->running; i++)
        take_completion(bulk, &completions[i]);
}

static void run_move(struct job *job)
{
    struct move *move = CONTAINER_OF(job, struct move, job);
    struct bulk *bulk = &connection_of(move->lane->session)->bulk;

    if (!bulk->running) {
        move_finish(move, STATUS_TRANSFER_FAILED);
        return;
    }
    list_append(&bulk->moves, &move->queued);
    if (bulk->next == &bulk->moves)
        bulk->next = &move->queued;
    pump(&bulk->user);
}

void bulk_submit(struct bulk *bulk, struct move *move)
{
    move->job.run = run_move;
    loop_post(&bulk->nic->server_link->bulk_loop, &move->job);
}

static void run_stop(struct job *job)
{
    struct bulk *bulk = CONTAINER_OF(job, struct bulk, stop_job);

    if (bulk->running)
        halt(bulk);
    session_release(bulk->session);
}

void bulk_stop(struct bulk *bulk)
{
    session_retain(bulk->session);
    loop_post(&bulk->nic->server_link->bulk_loop, &bulk->stop_job);
}

void bulk_adopt(struct bulk *bulk)
{
    struct error err;

    bulk->running = true;
    if (mover_join(bulk->mover, &bulk->user, &err) != STATUS_OK)
        fail(bulk, err.text);
}

void bulk_init(struct bulk *bulk, struct nic *nic, struct session *session, struct loop *helper)
{
    *bulk = (struct bulk){
        .nic = nic,
        .session = session,
        .helper = helper,
        .user = {.completed = on_completed, .resume = pump},
        .next = &bulk->moves,
        .stop_job.run = run_stop,
    };
    list_init(&bulk->moves);
}

enum status bulk_open(struct bulk *bulk, const struct port *port, const struct path *path,
                      const struct verbs_message *request, struct error *err)
{
    struct qp_terms terms = {
        .timeout = TIMEOUT,
        .reads_out = MIN(MIN(port->max_reads_out, request->max_reads), (uint8_t)MAX_READS),
    };
    enum status status = mover_get(bulk->nic, &bulk->mover, err);

    bulk->max_stretch = MIN(MIN(port->max_message, request->max_message), (uint32_t)MAX_STRETCH);
    bulk->works = calloc(DEPTH, sizeof *bulk->works);
    if (status == STATUS_OK && !bulk->works)
        status = FAIL(err, STATUS_NO_MEMORY, "out of memory");
    if (status == STATUS_OK)
        status = cq_open(port->context, DEPTH, bulk->mover->events, &bulk->user, &bulk->cq, err);

    struct qp_shape shape = {
        .type = IBV_QPT_RC, .send_cq = bulk->cq, .receive_cq = bulk->cq, .sends = DEPTH};

    if (status == STATUS_OK)
        status = qp_open(&bulk->queue, bulk->nic->pd, &shape, err);
    if (status == STATUS_OK)
        status = qp_connect(&bulk->queue, path, &request->end, &terms, err);
    if (status != STATUS_OK)
        bulk_close(bulk);
    return status;
}

void bulk_close(struct bulk *bulk)
{
    qp_close(&bulk->queue);
    if (bulk->cq)
        ibv_destroy_cq(bulk->cq);
    bulk->cq = NULL;
    free(bulk->works);
    bulk->works = NULL;
}
