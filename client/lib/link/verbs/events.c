/* All that reaches a link other than reply frames. */
#include <errno.h>
#include <sys/epoll.h>

#include "client/lib/link/verbs/private.h"

enum { WATCHED = 3 + PAIRS_MOST_LOCAL };

enum status verbs_watch(struct verbs_link *link, int fd, struct error *err)
{
    struct epoll_event event = {.events = EPOLLIN, .data.fd = fd};

    /* The ports of one device share a descriptor. */
    if (epoll_ctl(link->link.fd, EPOLL_CTL_ADD, fd, &event) != 0 && errno != EEXIST)
        return verbs_fail(err, "watch the device's descriptors");
    return STATUS_OK;
}

void verbs_send_message(struct verbs_link *link, const struct verbs_message *message)
{
    uint8_t buffer[VERBS_MESSAGE_MAX_SIZE];

    channel_send(&link->way.channel, verbs_message_encode(buffer, message), &link->failure);
}

static void rate_pairs(struct verbs_link *link)
{
    link->link.reroutes |= pairs_rate(&link->pairs) > 1;
    link->rails.plan_ns = 0;
}

static void take_ports(struct verbs_link *link, const struct offered_ports *ports)
{
    struct pairs *pairs = &link->pairs;

    if (pairs->remote_mask == 0 && link->awaits_start) {
        pair_at(pairs, link->met.index)->merit = PAIR_IMPOSSIBLE;
        link->met.index.remote = link->way.ports.index.remote = ports->met_on;
        pair_at(pairs, link->met.index)->merit = PAIR_MET;
        link->preferred_port = ports->preferred != ports->met_on ? ports->preferred : NO_PORT;
    }
    remote_ports_take(pairs, ports);
    rate_pairs(link);
}

/* One that comes before the STARTED is for the way that we have left. */
static void take_route(struct verbs_link *link, const struct verbs_message *message)
{
    struct verbs_lane *lane = &link->lanes[message->worker];

    if (link->awaits_start || !link->has_queues)
        return;
    lane->worker = (struct destination){link->server, message->mailbox};
    lane->has_key = message->is_extended;
    if (lane->has_key)
        lane->key = message->key;
}

static enum status take_own_message(struct verbs_link *link, struct bytes bytes, struct error *err)
{
    struct verbs_message message;

    if (!verbs_message_decode(bytes, &message) ||
        (message.type == VERBS_ROUTE && message.worker >= link->workers))
        return FAIL(err, STATUS_PROTOCOL, "the server sent a malformed message of type %u",
                    message.type);
    if (message.type == VERBS_GOODBYE)
        return FAIL(err, STATUS_UNAVAILABLE, "the server ended the session");
    if (message.type == VERBS_STARTED)
        return way_take_started(link, &message, err);
    if (message.type == VERBS_ROUTE)
        take_route(link, &message);
    else if (message.type == VERBS_PORTS)
        take_ports(link, &message.ports);
    else if (message.type == VERBS_BULK_READY)
        client_rails_take_answer(link, &message);
    else if (message.type == VERBS_SPARE_READY)
        spare_take_answer(link, &message);
    return STATUS_OK;
}

static void take_messages(struct verbs_link *link)
{
    struct bytes message;
    struct error err;

    for (;;) {
        enum status status = channel_receive(&link->way.channel, &message, &err);
        if (status == STATUS_AGAIN)
            return;
        if (status == STATUS_UNAVAILABLE && spare_rescue(link))
            continue;
        if (status == STATUS_OK && message.data[0] >= CONTROL_FIRST_VERBS)
            status = take_own_message(link, message, &err);
        else if (status == STATUS_OK && !spool_add_message(&link->inbox, message))
            status = FAIL(&err, STATUS_NO_MEMORY, "no room for the server's control messages");
        if (status != STATUS_OK) {
            link->failure = err;
            return;
        }
    }
}

static void take_completion_events(struct verbs_link *link, const struct way *way)
{
    struct ibv_cq *cq;
    void *context;

    while (ibv_get_cq_event(way->events, &cq, &context) == 0) {
        ibv_ack_cq_events(cq, 1);
        if (cq == way->channel.cq)
            ibv_req_notify_cq(cq, 0);
        if (cq == link->mailbox.receive_cq)
            link->replies_armed = false;
    }
}

static void take_manager_events(struct verbs_link *link, struct error *err)
{
    struct rdma_cm_event *event;

    while (rdma_get_cm_event(link->manager, &event) == 0) {
        if (event->event == RDMA_CM_EVENT_DISCONNECTED)
            error_set(err, STATUS_UNAVAILABLE, "the server closed the connection");
        else if (event->event != RDMA_CM_EVENT_ESTABLISHED)
            error_set(err, STATUS_UNAVAILABLE, "the connection broke: %s",
                      rdma_event_str(event->event));
        rdma_ack_cm_event(event);
    }
}

static void take_event(struct verbs_link *link, const struct epoll_event *event)
{
    int fd = event->data.fd;

    if (fd == link->way.events->fd)
        take_completion_events(link, &link->way);
    else if (link->spare.way.events && fd == link->spare.way.events->fd)
        take_completion_events(link, &link->spare.way);
    else if (link->manager && fd == link->manager->fd)
        take_manager_events(link, &link->failure);
    for (uint32_t i = 0; i < link->pairs.local_count; i++) {
        if (fd == link->pairs.locals[i].device->context->async_fd)
            host_device_take_events(link->pairs.locals[i].device, event->events);
    }
    /* The descriptors of a device that has gone would be ready for ever. */
    if (event->events & (EPOLLERR | EPOLLHUP))
        epoll_ctl(link->link.fd, EPOLL_CTL_DEL, fd, NULL);
}

/* A port that goes down for a moment costs only packets, so that is left to the queue pairs. */
static enum status check_way(struct verbs_link *link, struct error *err)
{
    if (link->way.ports.device->failed)
        return FAIL(err, STATUS_UNAVAILABLE, "%s has failed", port_device(&link->way.ports.port));
    return link->has_queues ? requests_reap(&link->requests, err) : STATUS_OK;
}

void verbs_take_events(struct verbs_link *link)
{
    struct epoll_event events[WATCHED];
    struct error err;

    if (link->failure.status != STATUS_OK)
        return;
    for (int i = 0, count = epoll_wait(link->link.fd, events, WATCHED, 0); i < count; i++)
        take_event(link, &events[i]);
    /* Even after a failure: the server's last words say more than its leaving does. */
    take_messages(link);
    if (link->failure.status == STATUS_OK && check_way(link, &err) && !spare_rescue(link))
        link->failure = err;
    if (link->failure.status != STATUS_OK)
        return;
    if (local_ports_refresh(&link->pairs))
        rate_pairs(link);
    if (link->link.reroutes) {
        uint64_t now_ns = clock_now_ns();
        uint64_t moves = link->link.counters.reroutes;

        client_rails_tend(link, now_ns);
        spare_tend(link, now_ns);
        client_rails_tell_closed(link);
        /* Messages that waited on the spare have had their event already. */
        if (link->link.counters.reroutes != moves && link->failure.status == STATUS_OK)
            take_messages(link);
    }
}
