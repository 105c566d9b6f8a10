/* All that reaches a link other than reply frames. */
#include <sys/epoll.h>

#include "client/lib/link/verbs/private.h"

enum { WATCHED = 3 };

enum status verbs_send_message(struct verbs_link *link, const struct verbs_message *message,
                               struct error *err)
{
    uint8_t buffer[VERBS_MESSAGE_MAX_SIZE];

    return channel_send(&link->channel, verbs_message_encode(buffer, message), err);
}

static enum status take_own_message(struct verbs_link *link, struct bytes bytes, struct error *err)
{
    struct verbs_message message;

    if (!verbs_message_decode(bytes, &message) ||
        (message.type == VERBS_ROUTE && message.worker >= link->workers))
        return FAIL(err, STATUS_PROTOCOL, "the server sent a malformed message of type %u",
                    message.type);
    switch (message.type) {
    case VERBS_STARTED:
        link->started = message;
        return STATUS_OK;
    case VERBS_ROUTE:
        link->lanes[message.worker].worker = (struct destination){link->server, message.mailbox};
        return STATUS_OK;
    case VERBS_BULK_READY:
        return verbs_take_bulk_ready(link, &message, err);
    case VERBS_GOODBYE:
        return FAIL(err, STATUS_UNAVAILABLE, "the server ended the session");
    default:
        return STATUS_OK;
    }
}

static enum status take_messages(struct verbs_link *link, struct error *err)
{
    struct bytes message;
    enum status status;

    while ((status = channel_receive(&link->channel, &message, err)) == STATUS_OK) {
        if (message.data[0] >= CONTROL_FIRST_VERBS)
            status = take_own_message(link, message, err);
        else if (!spool_add_message(&link->inbox, message))
            status = FAIL(err, STATUS_NO_MEMORY, "no room for the server's control messages");
        if (status != STATUS_OK)
            return status;
    }
    return status == STATUS_AGAIN ? STATUS_OK : status;
}

static void take_completion_events(struct verbs_link *link)
{
    struct ibv_cq *cq;
    void *context;

    while (ibv_get_cq_event(link->events, &cq, &context) == 0) {
        ibv_ack_cq_events(cq, 1);
        if (cq == link->channel.cq)
            ibv_req_notify_cq(cq, 0);
        if (cq == link->mailbox.receive_cq)
            link->replies_armed = false;
    }
}

/* A port that goes down for a moment costs only packets, so that is left to the queue pairs. */
static void take_device_events(struct verbs_link *link, uint32_t ready, struct error *err)
{
    struct ibv_async_event event;

    while (ibv_get_async_event(link->context, &event) == 0) {
        enum ibv_event_type type = event.event_type;

        ibv_ack_async_event(&event);
        if (type == IBV_EVENT_DEVICE_FATAL || type == IBV_EVENT_CQ_ERR ||
            type == IBV_EVENT_QP_FATAL || type == IBV_EVENT_QP_REQ_ERR ||
            type == IBV_EVENT_QP_ACCESS_ERR)
            error_set(err, STATUS_UNAVAILABLE, "%s reports: %s", port_device(&link->port),
                      ibv_event_type_str(type));
    }
    if (ready & (EPOLLERR | EPOLLHUP))
        error_set(err, STATUS_UNAVAILABLE, "%s is gone", port_device(&link->port));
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

void verbs_take_events(struct verbs_link *link)
{
    struct epoll_event events[WATCHED];
    int count = epoll_wait(link->link.fd, events, WATCHED, 0);
    struct error *failure = &link->failure;

    if (failure->status != STATUS_OK)
        return;
    for (int i = 0; i < count; i++) {
        if (events[i].data.fd == link->events->fd)
            take_completion_events(link);
        else if (events[i].data.fd == link->context->async_fd)
            take_device_events(link, events[i].events, failure);
        else
            take_manager_events(link, failure);
    }
    /* Even after a failure: the server's last words say more than its leaving does. */
    take_messages(link, failure);
    if (failure->status == STATUS_OK && link->requests.cq)
        requests_reap(&link->requests, failure);
}
