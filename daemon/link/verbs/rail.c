/* A rail's life: opening it, finding it for a move, and stopping it. */
#include <stdlib.h>

#include "daemon/link/verbs/rail_private.h"

enum {
    MAX_READS = 16,
    MAX_STRETCH = 1 << 20,
    TIMEOUT = 16,
    MEMLOCK_SHARE = 128 /* its queues take at most this part of the limit */
};

void rail_table_init(struct rail_table *table, struct server_link *server_link, uint8_t first_port)
{
    table->server_link = server_link;
    table->first_name = rail_name(first_port, 0);
    for (size_t i = 0; i < COUNT_OF(table->by_port); i++)
        list_init(&table->by_port[i]);
}

static uint32_t name_for(const struct rail_table *table, const struct move *move)
{
    return move->rail ? move->rail : table->first_name;
}

static void run_move(struct job *job)
{
    struct move *move = CONTAINER_OF(job, struct move, job);
    struct rail_table *table = move->link_state;
    uint32_t name = name_for(table, move);

    LIST_EACH (node, &table->by_port[rail_name_port(name)]) {
        struct rail *rail = CONTAINER_OF(node, struct rail, listed);
        if (rail->name == name) {
            rail_take_move(rail, move);
            return;
        }
    }
    move_finish(move, move->rail ? STATUS_UNAVAILABLE : STATUS_TRANSFER_FAILED);
}

void rail_submit(struct rail_table *table, struct move *move)
{
    uint32_t index = rail_name_port(name_for(table, move));
    struct server_port *port = index < DEVICE_MAX_PORTS ? table->server_link->ports[index] : NULL;

    move->link_state = table;
    move->job.run = run_move;
    if (port)
        loop_post(&port->bulk.loop, &move->job);
    else
        move_finish(move, STATUS_INVALID);
}

static void tell_if_stopped(struct rail *rail)
{
    if (rail->state == RAIL_HALTED && rail->told_to_stop && rail->asker.waits == 0)
        loop_post(rail->owner->loop, &rail->owner->stopped);
}

static void on_registered(struct chunk_asker *asker)
{
    tell_if_stopped(CONTAINER_OF(asker, struct rail, asker));
}

/*
 * Destroying the queue pair is the one sure way to make the NIC let go of memory. It may discard
 * completions, so what was in flight is told by our own records.
 */
static void destroy_queue(struct offload *offload)
{
    qp_close(&CONTAINER_OF(offload, struct rail, halt)->queue);
}

/* The staging thread works in order, so the rail's copies have ended too. */
static void halted(struct offload *offload)
{
    struct rail *rail = CONTAINER_OF(offload, struct rail, halt);

    rail->state = RAIL_HALTED;
    rail_fail_moves(rail, rail->dispensable ? STATUS_UNAVAILABLE : STATUS_TRANSFER_FAILED);
    mover_leave(rail->mover);
    tell_if_stopped(rail);
}

static void halt(struct rail *rail)
{
    rail->state = RAIL_HALTING;
    list_remove(&rail->listed);
    list_remove(&rail->poller.listed);
    offload_start(&rail->halt, &rail->thread->loop, &rail->thread->staging, destroy_queue, halted);
}

void rail_fail(struct rail *rail, const char *why, bool lost)
{
    struct rail_owner *owner = rail->owner;

    counter_add_shared(&owner->nic->server_link->server->counters.rdma_errors, 1);
    rail->dispensable &= lost;
    owner->failure = why;
    owner->ends_session = !rail->dispensable;
    loop_post(owner->loop, &owner->broke);
    halt(rail);
}

static void run_stop(struct job *job)
{
    struct rail *rail = CONTAINER_OF(job, struct rail, stop_job);

    rail->told_to_stop = true;
    if (rail->state == RAIL_RUNNING)
        halt(rail);
    tell_if_stopped(rail);
}

void rail_stop(struct rail *rail)
{
    loop_post(&rail->thread->loop, &rail->stop_job);
}

void rail_adopt(struct rail *rail)
{
    struct error err;

    list_append(&rail->owner->table->by_port[rail_name_port(rail->name)], &rail->listed);
    if (mover_join(rail->mover, &err) != STATUS_OK)
        rail_fail(rail, "its completions cannot be watched", false);
}

static enum status connect_queue(struct rail *rail, const struct port *port,
                                 const struct path *path, const struct verbs_message *request,
                                 struct error *err)
{
    struct qp_terms terms = {
        .timeout = TIMEOUT,
        .reads_out = MIN(MIN(port->max_reads_out, request->max_reads), (uint8_t)MAX_READS),
        .must_give_up = rail->dispensable,
    };
    struct ibv_recv_wr probe = {.wr_id = RAIL_PROBE_ID};
    struct ibv_recv_wr *bad;

    if (cq_open(port->context, rail->depth + 1, rail->mover->events, &rail->armed, &rail->cq, err))
        return err->status;

    struct qp_shape shape = {
        .type = IBV_QPT_RC, .send_cq = rail->cq, .receive_cq = rail->cq, .sends = rail->depth};

    if (qp_open(&rail->queue, rail->owner->nic->pd, &shape, err) != STATUS_OK ||
        qp_connect(&rail->queue, path, &request->end, &terms, err) != STATUS_OK)
        return err->status;
    if ((request->rail_flags & RAIL_PROBED) && ibv_post_recv(rail->queue.qp, &probe, &bad) != 0)
        return qp_failure(IBV_WC_GENERAL_ERR, err);
    return STATUS_OK;
}

enum status rail_open(struct rail_owner *owner, const struct port *port, const struct path *path,
                      const struct verbs_message *request, struct rail **out, struct qp_end *end,
                      struct error *err)
{
    struct rail *rail = malloc(sizeof *rail);

    if (!rail)
        return FAIL(err, STATUS_NO_MEMORY, "out of memory");
    *rail = (struct rail){
        .owner = owner,
        .thread = &owner->nic->port->bulk,
        .name = rail_name(owner->nic->port->index, request->rail),
        .depth = qp_affordable_sends(port, RAIL_MOST_DEPTH, MEMLOCK_SHARE),
        .max_stretch = MIN(MIN(port->max_message, request->max_message), (uint32_t)MAX_STRETCH),
        .mixes_devices = !request->is_extended,
        .dispensable = request->rail_flags & RAIL_DISPENSABLE,
        .armed = true,
        .poller = {.poll = rail_poll, .arm = rail_arm},
        .asker.answered = on_registered,
        .stop_job.run = run_stop,
        .next = &rail->moves,
        .fetch.rail = rail,
        .place.rail = rail,
    };
    list_init(&rail->poller.listed);
    list_init(&rail->moves);
    if (mover_get(owner->nic, &rail->mover, err) != STATUS_OK ||
        connect_queue(rail, port, path, request, err) != STATUS_OK) {
        rail_close(rail);
        return err->status;
    }
    *out = rail;
    *end = rail->queue.end;
    return STATUS_OK;
}

void rail_close(struct rail *rail)
{
    if (!rail)
        return;
    qp_close(&rail->queue);
    if (rail->cq)
        ibv_destroy_cq(rail->cq);
    free(rail);
}
