#include <stdlib.h>

#include "daemon/base/log.h"
#include "daemon/link/listener.h"
#include "daemon/link/tcp/service.h"
#include "daemon/link/tcp/session.h"
#include "proto/wire/control.h"
#include "proto/wire/frame.h"

struct tcp_port {
    struct listener listener;
    struct tcp_service *service;
};

struct tcp_service {
    struct tls_handshaker handshaker; /* has a context if the node has a secret */
    struct server *server;
    uint32_t next_home;
    struct tcp_port ports[SETTING_MAX_ADDRESSES];
};

static void accepted(struct listener *listener, int fd, const char *peer)
{
    struct tcp_service *service = CONTAINER_OF(listener, struct tcp_port, listener)->service;
    struct server *server = service->server;

    tcp_session_start(server->workers[service->next_home++ % server->config.workers],
                      service->handshaker.context ? &service->handshaker : NULL, fd, peer);
}

static void refuse(struct listener *listener, int fd, const struct error *why)
{
    struct server *server = CONTAINER_OF(listener, struct tcp_port, listener)->service->server;
    struct control refusal = {.type = CONTROL_REFUSAL, .refusal = *why};
    uint8_t frame[FRAME_HEADER_SIZE + WIRE_MAX_CONTROL];
    size_t size = FRAME_HEADER_SIZE + control_encode(frame + FRAME_HEADER_SIZE, &refusal).size;

    counter_add_shared(&server->counters.sessions_refused, 1);
    frame_write_header(frame,
                       &(struct frame_header){.size = (uint16_t)size, .kind = FRAME_CONTROL});
    send(fd, frame, size, MSG_NOSIGNAL);
}

static void stop_listeners(void *state)
{
    struct tcp_service *service = state;

    for (size_t i = 0; i < COUNT_OF(service->ports); i++)
        listener_stop(&service->ports[i].listener);
}

static enum status open_port(struct tcp_service *service, struct tcp_port *port,
                             const struct sockaddr_storage *address, struct error *err)
{
    char name[ENDPOINT_TEXT_SIZE];
    int fd;

    *port =
        (struct tcp_port){.listener = {.accepted = accepted, .refuse = refuse}, .service = service};
    enum status status = listener_bind(address, &fd, err);
    if (status == STATUS_OK)
        status = listener_start(&port->listener, &service->server->control, fd, err);
    if (status == STATUS_OK)
        log_info("listening on %s://%s", service->server->config.tls_required ? "tls" : "tcp",
                 sockaddr_format(name, address));
    return status;
}

static enum status close_service(void *state, struct error *err)
{
    struct tcp_service *service = state;

    (void)err;
    if (service->handshaker.context)
        tls_handshaker_close(&service->handshaker);
    free(service);
    return STATUS_OK;
}

static enum status open_handshaker(struct tcp_service *service, struct error *err)
{
    if (!service->server->config.secrets.first.present)
        return STATUS_OK;
    if (tls_handshaker_open(&service->handshaker, err) != STATUS_OK)
        return err->status;
    return loop_start(&service->handshaker.loop, "kvd-tls", err);
}

static enum status open_service(struct service_host *host, void **state, struct error *err)
{
    const struct socket_addresses *addresses = &host->settings->listen.resolved;
    if (addresses->count == 0)
        return STATUS_OK;

    struct tcp_service *service = aligned_alloc(CACHE_LINE, sizeof *service);
    if (!service)
        return FAIL(err, STATUS_NO_MEMORY, "out of memory for the TCP listeners");
    *service = (struct tcp_service){.server = host->server};
    enum status status = open_handshaker(service, err);
    for (uint32_t i = 0; i < addresses->count && status == STATUS_OK; i++)
        status = open_port(service, &service->ports[i], &addresses->items[i], err);
    if (status != STATUS_OK) {
        stop_listeners(service);
        close_service(service, err);
        return status;
    }
    host->presence.tcp = *addresses;
    *state = service;
    return STATUS_OK;
}

static void do_nothing(void *unused)
{
    (void)unused;
}

static void stop_service(void *state)
{
    struct server *server = ((struct tcp_service *)state)->server;

    loop_call(&server->control, stop_listeners, state);
    /* Jobs run in order, so after this every accepted client has become a session. */
    for (uint32_t i = 0; i < server->config.workers; i++)
        loop_call(&server->workers[i]->loop, do_nothing, NULL);
}

const struct service tcp_service = {
    .open = open_service, .stop = stop_service, .close = close_service};
