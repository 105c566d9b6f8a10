/* Turns a rail's moves into work requests, and their completions into finished moves. */
#include "daemon/link/verbs/rail_private.h"
#include "daemon/serve/lane.h"

enum {
    BATCH_SLOTS = MOVER_SLOTS / 8,
    RAIL_SLOTS = MOVER_SLOTS / 2, /* a rail that stalls leaves some to the others */
    /* mlx5 may deliver a READ this short in its completion, for the CPU to copy. */
    SCATTERED_TO_CQE = 64,
    COMPLETIONS = 16
};

#define SHOW_PROGRESS_NS (50 * NS_PER_MS)

static struct work *work_at(struct rail *rail, uint32_t position)
{
    return &rail->works[position % RAIL_MOST_DEPTH];
}

static void finish_first_move(struct rail *rail, enum status status)
{
    struct move *move = LIST_FIRST_OF(&rail->moves, struct move, queued);

    list_remove(&move->queued);
    rail->move_count--;
    rail->old_moves -= rail->old_moves > 0;
    move_finish(move, status);
}

/* Returns whether it was the last of its move. */
static bool retire_one(struct rail *rail)
{
    const struct work *work = work_at(rail, rail->retired++);

    rail->bytes_in_flight -= work->local.size;
    if (work->slot != MOVER_NO_SLOT) {
        mover_give_back_slot(rail->mover, work->slot);
        rail->slots_held--;
    }
    return work->ends_move;
}

void rail_fail_moves(struct rail *rail, enum status status)
{
    while (rail->retired != rail->posted)
        retire_one(rail);
    while (!list_is_empty(&rail->moves))
        finish_first_move(rail, status);
}

/* ---- On the staging thread ---- */

static struct copies *copies_of(struct offload *offload)
{
    return CONTAINER_OF(offload, struct copies, offload);
}

static void fill_slots(struct offload *offload)
{
    struct copies *copies = copies_of(offload);
    struct staging *staging = &copies->rail->mover->staging;

    for (uint32_t i = copies->first; i != copies->end; i++) {
        const struct work *work = work_at(copies->rail, i);
        if (!work->incoming && work->slot != MOVER_NO_SLOT)
            staging_fetch(staging, work->slot, &work->local);
    }
    copies->failed = staging_wait(staging) != STATUS_OK;
}

/* Puts what was read where the store's CPU or GPU will see it. */
static void place_incoming(struct offload *offload)
{
    struct copies *copies = copies_of(offload);
    struct staging *staging = &copies->rail->mover->staging;
    bool wrote_to_gpu = false;

    for (uint32_t i = copies->first; i != copies->end; i++) {
        const struct work *work = work_at(copies->rail, i);

        if (work->incoming && work->slot != MOVER_NO_SLOT)
            staging_store(staging, work->slot, &work->local);
        else if (work->incoming)
            wrote_to_gpu |= work->local.on_device;
    }
    copies->failed = staging_wait(staging) != STATUS_OK ||
                     (wrote_to_gpu && !gpu_flush_nic_writes(staging->copier.gpu));
}

/* ---- Posting ---- */

static void start_copies(struct copies *copies, uint32_t first, uint32_t end,
                         void (*work)(struct offload *offload),
                         void (*done)(struct offload *offload))
{
    struct bulk_thread *thread = copies->rail->thread;

    copies->running = true;
    copies->first = first;
    copies->end = end;
    offload_start(&copies->offload, &thread->loop, &thread->staging, work, done);
}

/* Returns whether the rail should go on with what they have copied. */
static bool end_copies(struct copies *copies)
{
    copies->running = false;
    if (copies->failed && copies->rail->state == RAIL_RUNNING)
        rail_fail(copies->rail, "a copy to or from the GPU failed", false);
    return copies->rail->state == RAIL_RUNNING;
}

static void add_request(struct rail *rail, const struct work *work, struct ibv_sge local,
                        const struct piece *remote)
{
    struct batch *batch = &rail->batch;
    uint32_t i = batch->count++;
    struct ibv_send_wr *request = &batch->requests[i];

    *work_at(rail, rail->posted++) = *work;
    rail->bytes_in_flight += work->local.size;
    batch->bytes += work->local.size;
    batch->pieces[i] = local;
    request->wr_id = rail->posted;
    request->next = request + 1;
    request->sg_list = &batch->pieces[i];
    request->num_sge = 1;
    request->opcode = work->incoming ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE;
    request->send_flags = 0;
    request->wr.rdma.remote_addr = remote->address;
    request->wr.rdma.rkey = remote->key;
}

static enum status reach_directly(struct rail *rail, const struct work *work, struct ibv_sge *local)
{
    struct chunks *chunks = work->local.on_device ? &rail->mover->device : &rail->mover->host;
    enum status status = chunks_find(chunks, local, &rail->asker);

    if (status == STATUS_OK && work->local.on_device && local->length <= SCATTERED_TO_CQE)
        return STATUS_UNSUPPORTED;
    return status;
}

static enum status stage(struct rail *rail, struct work *work, struct ibv_sge *local)
{
    if (rail->slots_held == RAIL_SLOTS ||
        (work->slot = mover_take_slot(rail->mover)) == MOVER_NO_SLOT)
        return STATUS_AGAIN;
    rail->slots_held++;
    rail->batch.slots++;
    rail->batch.fetches |= !work->incoming;
    *local = mover_slot_piece(rail->mover, work->slot,
                              MIN(local->length, rail->mover->staging.config.slot_size));
    return STATUS_OK;
}

/*
 * A WRITE's completion says that the client's NIC has the bytes, not that they are in memory,
 * and the move's reply takes another queue pair. A READ is answered only once they are, but only
 * for the device that it reads. Where a move may span several, each of its buffers gets one.
 */
static bool needs_proof(const struct rail *rail, const struct move *move, const struct piece *last)
{
    return move->to_client && (move->done == move->size ||
                               (rail->mixes_devices && move->pieces[move->piece].key != last->key));
}

/* Adds the move's next stretch. False if that must wait for a registration or a slot. */
static bool add_stretch(struct rail *rail, struct move *move)
{
    struct stretch stretch = move_next(move, MIN(rail->max_stretch, pace_batch(&rail->pace)));
    struct work work = {stretch.local, MOVER_NO_SLOT, .incoming = !move->to_client};
    struct ibv_sge local = {.addr = stretch.local.address, .length = stretch.local.size};
    enum status status = reach_directly(rail, &work, &local);

    if (status == STATUS_UNSUPPORTED)
        status = stage(rail, &work, &local);
    if (status != STATUS_OK)
        return false;
    work.local.size = local.length;
    add_request(rail, &work, local, &stretch.remote);
    move_advance(move, local.length);
    if (needs_proof(rail, move, &stretch.remote))
        add_request(rail, &(struct work){.slot = MOVER_NO_SLOT, .incoming = true},
                    mover_slot_piece(rail->mover, MOVER_SLOTS, 1), &stretch.remote);
    if (move->done == move->size) {
        work_at(rail, rail->posted - 1)->ends_move = true;
        rail->next = move->queued.next;
    }
    return true;
}

/* A stretch may need a second request, for its proof. */
static bool has_room(const struct rail *rail)
{
    const struct batch *batch = &rail->batch;

    return batch->count + 2 <= RAIL_CHAIN && rail->posted - rail->retired + 2 <= rail->depth &&
           batch->bytes < pace_batch(&rail->pace) && batch->slots < BATCH_SLOTS &&
           rail->bytes_in_flight < rail->pace.window;
}

static void post_batch(struct rail *rail)
{
    struct ibv_send_wr *last = &rail->batch.requests[rail->batch.count - 1];
    struct ibv_send_wr *bad;

    last->next = NULL;
    last->send_flags = IBV_SEND_SIGNALED;
    work_at(rail, rail->posted - 1)->in_flight = rail->bytes_in_flight;
    work_at(rail, rail->posted - 1)->posted_ns = clock_now_ns();
    if (ibv_post_send(rail->queue.qp, rail->batch.requests, &bad) != 0)
        rail_fail(rail, "the device refused a work request", true);
}

static void slots_filled(struct offload *offload)
{
    if (end_copies(copies_of(offload)))
        post_batch(copies_of(offload)->rail);
}

/* Earlier batches keep the NIC busy while one waits for its slots to be filled. */
static bool post_moves(struct rail *rail)
{
    struct batch *batch = &rail->batch;
    bool worked = false;

    while (rail->state == RAIL_RUNNING && rail->next != &rail->moves && !rail->fetch.running) {
        batch->count = batch->bytes = batch->slots = 0;
        batch->fetches = false;
        while (rail->next != &rail->moves && has_room(rail) &&
               add_stretch(rail, CONTAINER_OF(rail->next, struct move, queued)))
            continue;
        if (batch->count == 0)
            break;
        worked = true;
        if (batch->fetches)
            start_copies(&rail->fetch, rail->posted - batch->count, rail->posted, fill_slots,
                         slots_filled);
        else
            post_batch(rail);
    }
    return worked;
}

/* ---- Completing ---- */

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

static bool needs_placing(const struct rail *rail, const struct work *work)
{
    return work->incoming &&
           (work->slot != MOVER_NO_SLOT ||
            (work->local.on_device && !gpu_orders_nic_writes(rail->mover->staging.config.gpu)));
}

static void retire_next(struct rail *rail)
{
    if (retire_one(rail))
        finish_first_move(rail, STATUS_OK);
}

static void placed(struct offload *offload);

static void retire_completed(struct rail *rail)
{
    while (!rail->place.running && rail->retired != rail->completed) {
        if (needs_placing(rail, work_at(rail, rail->retired)))
            start_copies(&rail->place, rail->retired, rail->completed, place_incoming, placed);
        else
            retire_next(rail);
    }
}

static void placed(struct offload *offload)
{
    struct rail *rail = copies_of(offload)->rail;

    if (!end_copies(&rail->place))
        return;
    while (rail->retired != rail->place.end)
        retire_next(rail);
    retire_completed(rail);
}

static bool is_fault_of_network(enum ibv_wc_status status)
{
    return status == IBV_WC_RETRY_EXC_ERR || status == IBV_WC_RESP_TIMEOUT_ERR ||
           status == IBV_WC_WR_FLUSH_ERR || status == IBV_WC_FATAL_ERR;
}

static bool take_completions(struct rail *rail)
{
    struct ibv_wc completions[COMPLETIONS];
    int count = ibv_poll_cq(rail->cq, COMPLETIONS, completions);

    if (count < 0)
        rail_fail(rail, "its completion queue failed", true);
    if (count <= 0)
        return count < 0;

    uint64_t now_ns = clock_now_ns();
    for (const struct ibv_wc *at = completions; at < completions + count; at++) {
        if (at->wr_id == RAIL_PROBE_ID)
            continue;
        if (at->status != IBV_WC_SUCCESS) {
            rail_fail(rail, ibv_wc_status_str(at->status), is_fault_of_network(at->status));
            return true;
        }
        rail->completed = (uint32_t)at->wr_id;
        const struct work *last = work_at(rail, rail->completed - 1);
        pace_complete(&rail->pace, last->in_flight, last->posted_ns, now_ns);
    }
    retire_completed(rail);
    show_progress(rail, now_ns);
    return true;
}

bool rail_poll(struct poller *poller)
{
    struct rail *rail = CONTAINER_OF(poller, struct rail, poller);
    bool worked = take_completions(rail);

    /* Slots that it has given back go to the rails after it, which may be waiting for them. */
    bool gives_way = rail->slots_held < rail->slots_at_last_poll;
    worked |= gives_way || post_moves(rail);
    rail->slots_at_last_poll = rail->slots_held;
    if (list_is_empty(&rail->moves))
        list_remove(&poller->listed);
    return worked;
}

bool rail_arm(struct poller *poller)
{
    struct rail *rail = CONTAINER_OF(poller, struct rail, poller);

    if (!rail->armed && ibv_req_notify_cq(rail->cq, 0) != 0) {
        rail_fail(rail, "its completion queue failed", true);
        return false;
    }
    rail->armed = true;
    return !rail_poll(poller);
}

void rail_take_move(struct rail *rail, struct move *move)
{
    if (rail->move_count++ == 0)
        pace_resume(&rail->pace, clock_now_ns());
    if (list_is_empty(&rail->poller.listed))
        list_append(&rail->thread->pollers, &rail->poller.listed);
    move->job.run = show_at_worker;
    list_append(&rail->moves, &move->queued);
    if (rail->next == &rail->moves)
        rail->next = &move->queued;
}
