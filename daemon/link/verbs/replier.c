#include "daemon/link/verbs/replier.h"

#include <stdlib.h>
#include <sys/epoll.h>

#include "daemon/base/log.h"
#include "daemon/serve/lane.h"
#include "proto/base/clock.h"

enum {
    SENDS = 512,
    WAKEUPS = 256,
    LEAST_SEND_BYTES = 8 * WIRE_MAX_FRAME,
    MOST_SEND_BYTES = 256 << 10,
    /* All workers on all ports take at most this part of the limit for each of ring and queues. */
    MEMLOCK_SHARE = 8
};

#define ROOM_PATIENCE_NS (10 * NS_PER_MS)
#define SETTLE_INTERVAL_NS NS_PER_MS
#define SETTLE_PATIENCE_NS (5 * NS_PER_S)

struct replier {
    _Alignas(CACHE_LINE) struct poller poller;
    struct worker *worker;
    bool armed;
    bool jammed; /* waiting for room was in vain, so do not wait again until some comes */
    struct mailbox mailbox;

    struct nic *nic;
    _Atomic uint32_t qpn; /* the mailbox's, for other threads */
    struct ibv_comp_channel *events;
    struct watch watch;
    uint32_t routes;
    struct list leaving;
    uint64_t settled_ns;
    struct timer settle_timer;
};

static void take_nudge(void *context, struct bytes datagram)
{
    struct replier *replier = context;

    if (datagram.size < FRAME_HEADER_SIZE)
        return;
    struct frame_header nudge = frame_read_header(datagram.data);

    if ((nudge.kind == FRAME_WAKE || nudge.kind == FRAME_RESEND) &&
        nudge.worker == replier->worker->index)
        lane_take_nudge(replier->worker, &nudge);
}

static void recover(struct replier *replier)
{
    struct error err;

    counter_add(&replier->worker->counters.rdma_errors, 1);
    replier->armed = false;
    if (mailbox_renew(&replier->mailbox, &err) == STATUS_OK) {
        log_debug("worker %u has replaced its reply queue pair", replier->worker->index);
        replier->qpn = replier->mailbox.name.qpn;
        nic_note_renamed(replier->nic);
        return;
    }
    log_warning("worker %u: %s", replier->worker->index, err.text);
    nic_fail_soon(replier->nic);
}

static bool poll_replier(struct poller *poller)
{
    struct replier *replier = CONTAINER_OF(poller, struct replier, poller);
    struct mailbox *mailbox = &replier->mailbox;
    struct counters *counters = &replier->worker->counters;

    /* The turn's replies go first. Those that a nudge asks for leave in the next turn. */
    bool sent = mailbox_has_queued(mailbox);

    if (sent)
        mailbox_flush(mailbox);
    bool worked = mailbox_receive(mailbox, take_nudge, replier) > 0 || sent;

    if (worked) {
        counter_add(&counters->rdma_doorbells, mailbox->doorbells);
        counter_add(&counters->rdma_completions, mailbox->completions);
        mailbox->doorbells = mailbox->completions = 0;
    }
    if (UNLIKELY(mailbox->failed))
        recover(replier);
    return worked;
}

static bool arm_replier(struct poller *poller)
{
    struct replier *replier = CONTAINER_OF(poller, struct replier, poller);

    if (!replier->armed)
        mailbox_arm(&replier->mailbox);
    replier->armed = true;
    return !poll_replier(poller) && (replier->armed || replier->mailbox.failed);
}

static void on_wakeup(struct watch *watch, uint32_t ready)
{
    struct replier *replier = CONTAINER_OF(watch, struct replier, watch);
    struct ibv_cq *cq;
    void *context;

    (void)ready;
    if (ibv_get_cq_event(replier->events, &cq, &context) == 0)
        ibv_ack_cq_events(cq, 1);
    replier->armed = false;
    poll_replier(&replier->poller);
}

/* The NIC empties the queue in microseconds, unless the fabric has paused it. */
static __attribute__((noinline)) bool
send_when_room(struct replier *replier, const struct reply_route *route, struct bytes frame)
{
    uint64_t until_ns = clock_now_ns() + ROOM_PATIENCE_NS;

    while (!replier->jammed && !replier->mailbox.failed && clock_now_ns() < until_ns) {
        if (mailbox_send(&replier->mailbox, &route->to, frame))
            return true;
        cpu_relax();
    }
    return false;
}

void replier_send(struct reply_route *route, struct bytes frame)
{
    struct replier *replier = route->replier;

    replier->jammed = !mailbox_send(&replier->mailbox, &route->to, frame) &&
                      !send_when_room(replier, route, frame);
    route->last_send = replier->mailbox.queued.sends;
}

static void run_attach(struct job *job)
{
    struct reply_route *route = CONTAINER_OF(job, struct reply_route, attach_job);
    struct replier *replier = route->replier;
    struct error err;

    *route->in_use = route;
    route->last_send = replier->mailbox.completed.sends;
    if (replier->routes++ == 0)
        worker_add_poller(replier->worker, &replier->poller);
    if (replier->watch.events == 0 &&
        loop_watch(&replier->worker->loop, &replier->watch, EPOLLIN, &err) != STATUS_OK) {
        log_warning("%s", err.text);
        session_end_soon(route->session);
    }
}

void replier_attach(struct reply_route *route)
{
    route->attach_job.run = run_attach;
    loop_post(&route->replier->worker->loop, &route->attach_job);
}

static void settle(struct timer *timer)
{
    struct replier *replier = CONTAINER_OF(timer, struct replier, settle_timer);
    uint64_t now_ns = clock_now_ns();
    struct list settled;

    list_init(&settled);
    if (replier->mailbox.failed || now_ns - replier->settled_ns > SETTLE_PATIENCE_NS)
        recover(replier);
    LIST_EACH (node, &replier->leaving) {
        struct reply_route *route = CONTAINER_OF(node, struct reply_route, leaving);

        if (!mailbox_settle(&replier->mailbox, &route->to, &route->last_send))
            continue;
        list_remove(node);
        list_append(&settled, node);
        replier->routes--;
        replier->settled_ns = now_ns;
    }
    if (list_is_empty(&replier->leaving))
        loop_cancel_timer(timer);
    else
        loop_set_timer(&replier->worker->loop, timer, now_ns + SETTLE_INTERVAL_NS);
    if (replier->routes == 0) {
        list_remove(&replier->poller.listed);
        loop_unwatch(&replier->worker->loop, &replier->watch);
    }
    /* Last, because the replier may be closed as soon as the routes are gone. */
    LIST_EACH (node, &settled) {
        struct reply_route *route = CONTAINER_OF(node, struct reply_route, leaving);
        loop_post(route->session->owner, &route->settled);
    }
}

static void run_retire(struct job *job)
{
    struct reply_route *route = CONTAINER_OF(job, struct reply_route, retire_job);
    struct replier *replier = route->replier;
    bool first = list_is_empty(&replier->leaving);

    *route->in_use = NULL;
    list_append(&replier->leaving, &route->leaving);
    if (first) {
        replier->settled_ns = clock_now_ns();
        settle(&replier->settle_timer);
    }
}

void replier_retire(struct reply_route *route)
{
    route->retire_job.run = run_retire;
    loop_post(&route->replier->worker->loop, &route->retire_job);
}

static enum status open_replier(struct nic *nic, const struct port *port, struct worker *worker,
                                struct replier **out, struct error *err)
{
    struct replier *replier = aligned_alloc(CACHE_LINE, sizeof *replier);

    if (!replier)
        return FAIL(err, STATUS_NO_MEMORY, "out of memory for a worker's reply queue");
    *replier = (struct replier){
        .poller = {.poll = poll_replier, .arm = arm_replier},
        .worker = worker,
        .nic = nic,
        .settle_timer.fire = settle,
    };
    list_init(&replier->leaving);

    enum status status = cq_open_events(nic->context, &replier->events, err);
    size_t share =
        (size_t)MEMLOCK_SHARE * worker->server->config.workers * nic->server_link->memlock_ports;
    struct mailbox_shape shape = {
        .sends = qp_affordable_sends(port, SENDS, share),
        .send_bytes = device_affordable_bytes(MOST_SEND_BYTES, LEAST_SEND_BYTES, share),
        .receives = qp_affordable_sends(port, WAKEUPS, share),
        .receive_size = FRAME_HEADER_SIZE,
        .port = nic->port->number,
        .pkey_index = nic->pkey_index,
        .own_doorbell = true,
        .events = replier->events,
    };

    if (status == STATUS_OK)
        status = mailbox_open(&replier->mailbox, nic->pd, &shape, err);
    if (status != STATUS_OK) {
        replier_close(replier);
        return status;
    }
    replier->qpn = replier->mailbox.name.qpn;
    replier->watch = (struct watch){.ready = on_wakeup, .fd = replier->events->fd};
    *out = replier;
    return STATUS_OK;
}

enum status replier_get(struct nic *nic, const struct port *port, struct worker *worker,
                        struct replier **replier, struct error *err)
{
    enum status status = STATUS_OK;

    pthread_mutex_lock(&nic->lock);
    if (!nic->repliers[worker->index])
        status = open_replier(nic, port, worker, &nic->repliers[worker->index], err);
    *replier = nic->repliers[worker->index];
    pthread_mutex_unlock(&nic->lock);
    return status;
}

void replier_close(struct replier *replier)
{
    if (!replier)
        return;
    mailbox_close(&replier->mailbox, false);
    if (replier->events)
        ibv_destroy_comp_channel(replier->events);
    free(replier);
}

struct mailbox_name replier_name(const struct replier *replier)
{
    return (struct mailbox_name){replier->qpn, replier->mailbox.name.qkey};
}
