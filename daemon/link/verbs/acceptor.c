#include "daemon/link/verbs/acceptor.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/epoll.h>

#include "daemon/base/log.h"
#include "daemon/link/verbs/connection.h"
#include "proto/base/clock.h"
#include "proto/link/verbs/manager.h"

enum { BACKLOG = 1024, EVENTS_AT_A_TIME = 64 };

#define LISTEN_AGAIN_NS (2 * NS_PER_S)

struct acceptor {
    struct server_link *server_link;
    struct rdma_event_channel *events;
    struct watch watch;
    struct rdma_cm_id *listeners[SETTING_MAX_ADDRESSES]; /* as in the settings, or NULL */
    uint64_t listen_again_ns;
};

static bool is_allowed(const struct server_link *server_link, const struct rdma_cm_id *id)
{
    return device_is_listed(server_link->wish.device, id->verbs->device->name) &&
           (!server_link->wish.port || server_link->wish.port == id->port_num);
}

static bool send_answer(struct rdma_cm_id *id, const struct answer *answer)
{
    uint8_t buffer[MEETING_MAX_SIZE];
    struct bytes bytes = answer_encode(buffer, answer);
    struct rdma_conn_param param = manager_param(bytes, answer->control.qpn);

    if (answer->refusal.status != STATUS_OK)
        return rdma_reject(id, bytes.data, (uint8_t)bytes.size) == 0;
    return rdma_accept(id, &param) == 0;
}

static bool answer(struct connection *connection)
{
    return send_answer(connection->arrival.listener, &connection->answer);
}

/* The kernel tells the client, if it was accepted. */
static bool leave(struct connection *connection)
{
    rdma_destroy_id(connection->arrival.listener);
    return true;
}

static const struct meeting through_librdmacm = {answer, leave};

static enum status admit(struct server_link *server_link, const struct rdma_cm_event *event,
                         struct error *err)
{
    struct rdma_cm_id *id = event->id;
    struct arrival arrival = {.meeting = &through_librdmacm, .listener = id};
    struct manager_route route = manager_route(id);
    struct connection *connection;
    struct nic *nic;

    if (!offer_decode(manager_data(event), &arrival.offer))
        return FAIL(err, STATUS_PROTOCOL, "this is a kvd server, and the client is not kvd's");
    if (!is_allowed(server_link, id))
        return FAIL(err, STATUS_UNSUPPORTED,
                    "the address is not on the port that the server's rdma.device and rdma.port "
                    "name");
    if (nic_get(server_link, id->verbs->device->name, id->port_num, route.fabric.pkey, &nic, err))
        return err->status;
    arrival.ends = (struct path_ends){
        .peer = arrival.offer.place,
        .fabric = nic_fabric(nic, route.fabric.traffic_class, route.fabric.service_level),
        .local = id->route.addr.src_storage,
        .path_mtu = route.mtu};
    sockaddr_format(arrival.peer, &id->route.addr.dst_storage);
    if (connection_open(nic, &arrival, &connection, err) != STATUS_OK)
        return err->status;
    id->context = connection;
    return STATUS_OK;
}

/* Returns the id that must be destroyed once the event is acknowledged, or NULL. */
static struct rdma_cm_id *take_event(struct acceptor *acceptor, const struct rdma_cm_event *event)
{
    struct answer refused = {0};

    if (event->event == RDMA_CM_EVENT_CONNECT_REQUEST) {
        if (admit(acceptor->server_link, event, &refused.refusal) == STATUS_OK)
            return NULL;
        log_warning("refused an RDMA client: %s", refused.refusal.text);
        send_answer(event->id, &refused);
        return event->id;
    }
    if (event->event == RDMA_CM_EVENT_ESTABLISHED)
        return NULL;
    if (event->id->context) {
        connection_lost(event->id->context, rdma_event_str(event->event));
        return NULL;
    }
    /* A listener's device has gone, or its address has moved to another. */
    for (size_t i = 0; i < COUNT_OF(acceptor->listeners); i++) {
        if (acceptor->listeners[i] == event->id)
            acceptor->listeners[i] = NULL;
    }
    log_warning("an RDMA listener has lost its device, and waits for it to return");
    return event->id;
}

static void on_events(struct watch *watch, uint32_t ready)
{
    struct acceptor *acceptor = CONTAINER_OF(watch, struct acceptor, watch);
    struct rdma_cm_event *event;

    (void)ready;
    for (int i = 0; i < EVENTS_AT_A_TIME && !rdma_get_cm_event(acceptor->events, &event); i++) {
        struct rdma_cm_id *spent = take_event(acceptor, event);

        rdma_ack_cm_event(event);
        if (spent)
            rdma_destroy_id(spent);
    }
}

static enum status bind_listener(struct server_link *server_link, struct rdma_cm_id *id,
                                 struct sockaddr_storage address, const char *text,
                                 struct error *err)
{
    int only = 1;
    struct nic *nic;

    if (address.ss_family == AF_INET6)
        rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, &only, sizeof only);
    if (rdma_bind_addr(id, (struct sockaddr *)&address) != 0) {
        if (errno == ENODEV || errno == EADDRNOTAVAIL)
            return FAIL(err, STATUS_UNAVAILABLE,
                        "%s is on no RDMA device; `rdma link` lists the interfaces that are", text);
        return FAIL(err, STATUS_SYSTEM, "cannot listen for RDMA on %s: %m", text);
    }
    /* A wildcard has no device: each request brings its own. */
    if (id->verbs && !is_allowed(server_link, id))
        return FAIL(err, STATUS_UNAVAILABLE,
                    "%s is on %s port %u, which rdma.device or rdma.port rules out", text,
                    id->verbs->device->name, id->port_num);
    if (id->verbs && id->verbs->device->transport_type != IBV_TRANSPORT_IB)
        return FAIL(err, STATUS_UNAVAILABLE, "%s is on %s, which is neither InfiniBand nor RoCE",
                    text, id->verbs->device->name);
    if (id->verbs && nic_get(server_link, id->verbs->device->name, id->port_num,
                             manager_route(id).fabric.pkey, &nic, err) != STATUS_OK)
        return err->status;
    if (rdma_listen(id, BACKLOG) != 0)
        return FAIL(err, STATUS_SYSTEM, "cannot listen for RDMA on %s: %m", text);
    return STATUS_OK;
}

static enum status listen_on(struct acceptor *acceptor, uint32_t index, struct error *err)
{
    const struct sockaddr_storage *address =
        &acceptor->server_link->settings->listen.resolved.items[index];
    char text[ENDPOINT_TEXT_SIZE];
    struct rdma_cm_id *id;

    sockaddr_format(text, address);
    if (sockaddr_is_loopback(address))
        return FAIL(err, STATUS_UNAVAILABLE, "RDMA does not work on %s, which is loopback", text);
    if (rdma_create_id(acceptor->events, &id, NULL, RDMA_PS_TCP) != 0)
        return FAIL(err, STATUS_SYSTEM, "cannot listen for RDMA on %s: %m", text);
    if (bind_listener(acceptor->server_link, id, *address, text, err) != STATUS_OK) {
        rdma_destroy_id(id);
        return err->status;
    }
    acceptor->listeners[index] = id;
    log_info("listening on rdma://%s (%s)", text,
             id->verbs ? id->verbs->device->name : "every device");
    return STATUS_OK;
}

void acceptor_tick(struct acceptor *acceptor, uint64_t now_ns)
{
    struct error err;

    if (now_ns < acceptor->listen_again_ns)
        return;
    acceptor->listen_again_ns = now_ns + LISTEN_AGAIN_NS;
    for (uint32_t i = 0; i < acceptor->server_link->settings->listen.resolved.count; i++) {
        if (!acceptor->listeners[i])
            listen_on(acceptor, i, &err);
    }
}

enum status acceptor_open(struct server_link *server_link, struct error *err)
{
    struct acceptor *acceptor = calloc(1, sizeof *acceptor);
    bool listening = false;

    if (!acceptor)
        return FAIL(err, STATUS_NO_MEMORY, "out of memory");
    if (manager_open(&acceptor->events, err) != STATUS_OK) {
        free(acceptor);
        return err->status;
    }
    server_link->acceptor = acceptor;
    acceptor->server_link = server_link;
    acceptor->watch = (struct watch){.ready = on_events, .fd = acceptor->events->fd};
    if (loop_watch(&server_link->loop, &acceptor->watch, EPOLLIN, err) != STATUS_OK)
        return err->status;
    for (uint32_t i = 0; i < server_link->settings->listen.resolved.count; i++) {
        enum status status = listen_on(acceptor, i, err);

        /* Our caller takes STATUS_UNSUPPORTED to mean no connection manager, and would go on. */
        if (status == STATUS_UNSUPPORTED)
            status = err->status = STATUS_INVALID;
        if (status != STATUS_OK && status != STATUS_UNAVAILABLE)
            return status;
        listening |= status == STATUS_OK;
    }
    return listening ? STATUS_OK : STATUS_UNAVAILABLE;
}

void acceptor_stop(struct acceptor *acceptor)
{
    for (size_t i = 0; acceptor && i < COUNT_OF(acceptor->listeners); i++) {
        if (acceptor->listeners[i])
            rdma_destroy_id(acceptor->listeners[i]);
        acceptor->listeners[i] = NULL;
    }
}

void acceptor_close(struct acceptor *acceptor)
{
    if (!acceptor)
        return;
    acceptor_stop(acceptor);
    loop_unwatch(&acceptor->server_link->loop, &acceptor->watch);
    rdma_destroy_event_channel(acceptor->events);
    free(acceptor);
}
