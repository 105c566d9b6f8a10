#include "daemon/link/verbs/rail.h"

#include <stdlib.h>

#include "daemon/base/log.h"
#include "daemon/bulk/move.h"
#include "daemon/link/verbs/connection.h"
#include "daemon/serve/lane.h"
#include "daemon/serve/worker.h"

enum {
    DEPTH = 128,
    CHAIN = 32,
    MAX_READS = 16,
    MAX_STRETCH = 1 << 20,
    BATCH_SLOTS = MOVER_SLOTS / 8,
    SESSION_SLOTS = MOVER_SLOTS / 2, /* a session that stalls leaves some to the others */
    /* mlx5 may deliver a READ this short in its completion, for the CPU to copy. */
    SCATTERED_TO_CQE = 64,
    TIMEOUT = 16
};

#define SHOW_PROGRESS_NS (50 * NS_PER_MS)

/* What one work request does at this end. */
struct work {
    struct run local;
    uint8_t slot; /* or MOVER_NO_SLOT */
    bool incoming;
    bool ends_move;
    uint32_t in_flight; /* this and the next are set in the last of a batch, for the pace */
    uint64_t posted_ns;
};

/* Work requests of one move that leave with one doorbell. The last is signalled. */
struct batch {
    uint32_t count;
    uint32_t bytes;
    uint32_t slots;
    struct ibv_sge pieces[CHAIN];
    struct ibv_send_wr requests[CHAIN];
};

static struct work *work_at(const struct rail *rail, uint32_t position)
{
    return &rail->works[position % DEPTH];
}

static void finish_first_move(struct rail *rail, enum status status)
{
    struct move *move = LIST_FIRST_OF(&rail->moves, struct move, queued);

    list_remove(&move->queued);
    rail->move_count--;
    rail->old_moves -= rail->old_moves > 0;
    move_finish(move, status);
}

static void retire_one(struct rail *rail)
{
    const struct work *work = work_at(rail, rail->retired++);

    rail->bytes_in_flight -= work->local.size;
    if (work->slot != MOVER_NO_SLOT) {
        mover_give_back_slot(rail->mover, work->slot);
        rail->slots_held--;
    }
}

/*
 * Destroying the queue pair is the one sure way to make the NIC let go of memory. It may discard
 * completions, so what was in flight is told by our own records.
 */
static void halt(struct rail *rail)
{
    rail->running = false;
    qp_close(&rail->queue);
    while (rail->retired != rail->posted)
        retire_one(rail);
    while (!list_is_empty(&rail->moves))
        finish_first_move(rail, STATUS_TRANSFER_FAILED);
    mover_leave(rail->mover, &rail->user);
    mover_resume_all(rail->mover);
}

/* The session's own reference is certain here: rail_stop() puts one in its place. */
static void fail(struct rail *rail, const char *why)
{
    log_debug("a transfer with %s failed: %s", rail->session->peer, why);
    counter_add_shared(&rail->nic->server_link->server->counters.rdma_errors, 1);
    halt(rail);
    session_end_soon(rail->session);
}

static void add_request(struct rail *rail, struct batch *batch, const struct work *work,
                        struct ibv_sge local, const struct piece *remote)
{
    uint32_t i = batch->count++;

    *work_at(rail, rail->posted++) = *work;
    rail->bytes_in_flight += work->local.size;
    batch->bytes += work->local.size;
    batch->pieces[i] = local;
    batch->requests[i] = (struct ibv_send_wr){
        .wr_id = rail->posted,
        .next = &batch->requests[i + 1],
        .sg_list = &batch->pieces[i],
        .num_sge = 1,
        .opcode = work->incoming ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE,
        .wr.rdma = {.remote_addr = remote->address, .rkey = remote->key},
    };
}

static enum status reach_directly(struct rail *rail, const struct work *work, struct ibv_sge *local)
{
    struct chunks *chunks = work->local.on_device ? &rail->mover->device : &rail->mover->host;
    enum status status = chunks_find(chunks, local, rail->session, rail->helper);

    if (status == STATUS_OK && work->local.on_device && local->length <= SCATTERED_TO_CQE)
        return STATUS_UNSUPPORTED;
    return status;
}

static enum status stage(struct rail *rail, struct batch *batch, struct work *work,
                         struct ibv_sge *local)
{
    struct staging *staging = &rail->mover->staging;

    if (rail->slots_held == SESSION_SLOTS ||
        (work->slot = mover_take_slot(rail->mover)) == MOVER_NO_SLOT)
        return STATUS_AGAIN;
    rail->slots_held++;
    batch->slots++;
    work->local.size = MIN(local->length, staging->config.slot_size);
    *local = mover_slot_piece(rail->mover, work->slot, work->local.size);
    if (!work->incoming)
        staging_fetch(staging, work->slot, &work->local);
    return STATUS_OK;
}

/*
 * A WRITE's completion says that the client's NIC has the bytes, not that they are in memory,
 * and the move's reply takes another queue pair. A READ is answered only once they are.
 */
static void add_proof(struct rail *rail, struct batch *batch, const struct stretch *last)
{
    struct work work = {.slot = MOVER_NO_SLOT, .incoming = true};

    add_request(rail, batch, &work, mover_slot_piece(rail->mover, MOVER_SLOTS, 1), &last->remote);
}

/* Adds the move's next stretch. False if that must wait for a registration or a slot. */
static bool add_stretch(struct rail *rail, struct batch *batch, struct move *move)
{
    struct stretch stretch = move_next(move, MIN(rail->max_stretch, pace_batch(&rail->pace)));
    struct work work = {stretch.local, MOVER_NO_SLOT, .incoming = !move->to_client};
    struct ibv_sge local = {.addr = stretch.local.address, .length = stretch.local.size};
    enum status status = reach_directly(rail, &work, &local);

    if (status == STATUS_UNSUPPORTED)
        status = stage(rail, batch, &work, &local);
    if (status != STATUS_OK) {
        mover_wait(rail->mover, &rail->user);
        return false;
    }
    work.local.size = local.length;
    add_request(rail, batch, &work, local, &stretch.remote);
    move_advance(move, local.length);
    if (move->done < move->size)
        return true;
    if (move->to_client)
        add_proof(rail, batch, &stretch);
    work_at(rail, rail->posted - 1)->ends_move = true;
    rail->next = move->queued.next;
    return true;
}

/* A stretch may need a second request, for its proof. */
static bool has_room(const struct rail *rail, const struct batch *batch)
{
    return batch->count + 2 <= CHAIN && rail->posted - rail->retired + 2 <= DEPTH &&
           batch->bytes < pace_batch(&rail->pace) && batch->slots < BATCH_SLOTS &&
           rail->bytes_in_flight < rail->pace.window;
}

static bool post_batch(struct rail *rail, struct move *move)
{
    struct ibv_send_wr *bad;
    struct batch batch;

    batch.count = batch.bytes = batch.slots = 0;
    while (move->done < move->size && has_room(rail, &batch) && add_stretch(rail, &batch, move))
        continue;
    if (batch.count == 0)
        return false;
    batch.requests[batch.count - 1].next = NULL;
    batch.requests[batch.count - 1].send_flags = IBV_SEND_SIGNALED;
    work_at(rail, rail->posted - 1)->in_flight = rail->bytes_in_flight;
    work_at(rail, rail->posted - 1)->posted_ns = clock_now_ns();
    /* Earlier batches keep the NIC busy while this one's copies run. */
    if (staging_wait(&rail->mover->staging) != STATUS_OK)
        fail(rail, "a copy from the GPU failed");
    else if (ibv_post_send(rail->queue.qp, batch.requests, &bad) != 0)
        fail(rail, "the device refused a work request");
    return rail->running;
}

static void pump(struct mover_user *user)
{
    struct rail *rail = CONTAINER_OF(user, struct rail, user);

    while (rail->running && rail->next != &rail->moves &&
           post_batch(rail, CONTAINER_OF(rail->next, struct move, queued)))
        continue;
}

/* Puts what was read, up to a position, where the store's CPU or GPU will see it. */
static bool place_incoming(struct rail *rail, uint32_t position)
{
    struct staging *staging = &rail->mover->staging;
    bool wrote_to_gpu = false;

    for (uint32_t i = rail->retired; i != position; i++) {
        const struct work *work = work_at(rail, i);

        if (work->incoming && work->slot != MOVER_NO_SLOT)
            staging_store(staging, work->slot, &work->local);
        else if (work->incoming)
            wrote_to_gpu |= work->local.on_device;
    }
    return staging_wait(staging) == STATUS_OK &&
           (!wrote_to_gpu || gpu_flush_nic_writes(staging->copier.gpu));
}

static void show_at_worker(struct job *job)
{
    lane_show_progress(lane_of_move(CONTAINER_OF(job, struct move, job)));
}

/*
 * A client sees nothing of its moves until they end, and would time out on a slow link. The worker
 * runs this job before the one that later hands the move back, so the move is still there.
 */
static void show_progress(struct rail *rail, uint64_t now_ns)
{
    struct list *node = rail->moves.next;

    if (now_ns - rail->shown_ns < SHOW_PROGRESS_NS)
        return;
    for (uint32_t i = 0; i < rail->old_moves; i++, node = node->next) {
        struct move *move = CONTAINER_OF(node, struct move, queued);
        move_note_progress(move, now_ns);
        loop_post(&lane_of_move(move)->worker->loop, &move->job);
    }
    rail->old_moves = rail->move_count;
    rail->shown_ns = now_ns;
}

static void take_completion(struct rail *rail, const struct ibv_wc *completion)
{
    uint32_t position = (uint32_t)completion->wr_id;

    if (completion->status != IBV_WC_SUCCESS) {
        fail(rail, ibv_wc_status_str(completion->status));
        return;
    }
    if (!place_incoming(rail, position)) {
        fail(rail, "a copy to the GPU failed");
        return;
    }
    uint64_t now_ns = clock_now_ns();
    const struct work *last = work_at(rail, position - 1);
    pace_complete(&rail->pace, last->in_flight, last->posted_ns, now_ns);
    while (rail->retired != position) {
        bool ends_move = work_at(rail, rail->retired)->ends_move;

        retire_one(rail);
        if (ends_move)
            finish_first_move(rail, STATUS_OK);
    }
    show_progress(rail, now_ns);
    /* Those that waited for a slot have it before this session takes it again. */
    list_remove(&rail->user.waiting);
    mover_resume_all(rail->mover);
    pump(&rail->user);
}

/* Takes no more than the queue held at the start: later completions raise another event. */
static void on_completed(struct mover_user *user)
{
    struct rail *rail = CONTAINER_OF(user, struct rail, user);
    struct ibv_wc completions[DEPTH];

    if (!rail->running)
        return;

    int count = ibv_req_notify_cq(rail->cq, 0) ? -1 : ibv_poll_cq(rail->cq, DEPTH, completions);

    if (count < 0)
        fail(rail, "its completion queue failed");
    for (int i = 0; i < count && rail->running; i++)
        take_completion(rail, &completions[i]);
}

static void run_move(struct job *job)
{
    struct move *move = CONTAINER_OF(job, struct move, job);
    struct rail *rail = &connection_of(lane_of_move(move)->session)->rail;

    if (!rail->running) {
        move_finish(move, STATUS_TRANSFER_FAILED);
        return;
    }
    if (rail->move_count++ == 0)
        pace_resume(&rail->pace, clock_now_ns());
    move->job.run = show_at_worker;
    list_append(&rail->moves, &move->queued);
    if (rail->next == &rail->moves)
        rail->next = &move->queued;
    pump(&rail->user);
}

void rail_submit(struct rail *rail, struct move *move)
{
    move->job.run = run_move;
    loop_post(&rail->nic->server_link->bulk_loop, &move->job);
}

static void run_stop(struct job *job)
{
    struct rail *rail = CONTAINER_OF(job, struct rail, stop_job);

    if (rail->running)
        halt(rail);
    session_release(rail->session);
}

void rail_stop(struct rail *rail)
{
    session_retain(rail->session);
    loop_post(&rail->nic->server_link->bulk_loop, &rail->stop_job);
}

void rail_adopt(struct rail *rail)
{
    struct error err;

    rail->running = true;
    if (mover_join(rail->mover, &rail->user, &err) != STATUS_OK)
        fail(rail, err.text);
}

void rail_init(struct rail *rail, struct nic *nic, struct session *session, struct loop *helper)
{
    *rail = (struct rail){
        .nic = nic,
        .session = session,
        .helper = helper,
        .user = {.completed = on_completed, .resume = pump},
        .next = &rail->moves,
        .stop_job.run = run_stop,
    };
    list_init(&rail->moves);
}

enum status rail_open(struct rail *rail, const struct port *port, const struct path *path,
                      const struct verbs_message *request, struct error *err)
{
    struct qp_terms terms = {
        .timeout = TIMEOUT,
        .reads_out = MIN(MIN(port->max_reads_out, request->max_reads), (uint8_t)MAX_READS),
    };
    enum status status = mover_get(rail->nic, &rail->mover, err);

    rail->max_stretch = MIN(MIN(port->max_message, request->max_message), (uint32_t)MAX_STRETCH);
    rail->works = calloc(DEPTH, sizeof *rail->works);
    if (status == STATUS_OK && !rail->works)
        status = FAIL(err, STATUS_NO_MEMORY, "out of memory");
    if (status == STATUS_OK)
        status = cq_open(port->context, DEPTH, rail->mover->events, &rail->user, &rail->cq, err);

    struct qp_shape shape = {
        .type = IBV_QPT_RC, .send_cq = rail->cq, .receive_cq = rail->cq, .sends = DEPTH};

    if (status == STATUS_OK)
        status = qp_open(&rail->queue, rail->nic->pd, &shape, err);
    if (status == STATUS_OK)
        status = qp_connect(&rail->queue, path, &request->end, &terms, err);
    if (status != STATUS_OK)
        rail_close(rail);
    return status;
}

void rail_close(struct rail *rail)
{
    qp_close(&rail->queue);
    if (rail->cq)
        ibv_destroy_cq(rail->cq);
    rail->cq = NULL;
    free(rail->works);
    rail->works = NULL;
}
