/* Opens a front's listeners and its part on each worker, and gives each new client to a worker. */
#include <stdlib.h>
#include <unistd.h>

#include "daemon/base/log.h"
#include "daemon/front/engine/connection_private.h"
#include "daemon/front/engine/walker_private.h"
#include "daemon/link/listener.h"
#include "daemon/settings/settings.h"

struct front_port {
    struct listener listener;
    struct front *front;
    char address[ENDPOINT_TEXT_SIZE];
};

static struct front_worker *least_busy_worker(const struct front *front)
{
    struct front_worker *best = &front->workers[0];

    for (uint32_t i = 1; i < front->worker_count; i++)
        if (front->workers[i].connection_count < best->connection_count)
            best = &front->workers[i];
    return best;
}

static void send_refusal(struct front *front, int fd)
{
    front->refusals++;
    counter_add_shared(&front->server->counters.sessions_refused, 1);
    send(fd, front->config.refusal, strlen(front->config.refusal), MSG_NOSIGNAL);
}

void front_adopt(struct front *front, int fd, const char *peer, const char *listen_address)
{
    struct error why;

    if (front_connection_open(least_busy_worker(front), fd, peer, listen_address))
        return;
    server_explain_refusal(front->server, &why);
    log_warning("refused the %s client %s: %s", front->config.name, peer, why.text);
    send_refusal(front, fd);
    close(fd);
}

static void refuse_client(struct listener *listener, int fd, const struct error *why)
{
    (void)why; /* clients know their protocol's own words, and the log has these */
    send_refusal(CONTAINER_OF(listener, struct front_port, listener)->front, fd);
}

static void take_client(struct listener *listener, int fd, const char *peer)
{
    struct front_port *port = CONTAINER_OF(listener, struct front_port, listener);

    front_adopt(port->front, fd, peer, port->address);
}

bool front_is_routed(const struct front *front)
{
    return front->routed;
}

uint64_t front_refusals(const struct front *front)
{
    return front->refusals;
}

void front_set_budget(struct front *front, size_t bytes)
{
    front->budget.limit = bytes;
}

struct front_context *front_context(struct front *front, uint32_t worker)
{
    ASSERT(worker < front->worker_count);
    return &front->workers[worker].context;
}

static void stop_listeners(void *argument)
{
    struct front *front = argument;

    while (front->port_count > 0)
        listener_stop(&front->ports[--front->port_count].listener);
}

const struct rule *front_rule(const struct front *front)
{
    return front->user->rule;
}

void front_stop(struct front *front, bool running)
{
    if (running)
        loop_call(&front->server->control, stop_listeners, front);
    else
        stop_listeners(front);
}

void front_close(struct front *front)
{
    /* Jobs that are still posted lie in the memory that is about to be freed, so run them first. */
    front->closing = true;
    front_walker_stop(front->walker);
    for (uint32_t i = 0; i < front->worker_count; i++)
        while (loop_run_jobs(&front->workers[i].host->loop))
            continue;

    /* A router's operations lie in the connections of any worker. */
    for (uint32_t i = 0; i < front->worker_count; i++)
        front_routing_close(&front->workers[i]);
    for (uint32_t i = 0; i < front->worker_count; i++) {
        struct front_worker *worker = &front->workers[i];

        LIST_EACH (node, &worker->connections)
            front_connection_close(CONTAINER_OF(node, struct front_connection, listed));
        loop_cancel_timer(&worker->sweep);
        loop_cancel_timer(&worker->retry);
        loop_cancel_timer(&worker->clear_timer);
        front_lanes_close(worker);
        worker->host->lister = NULL;
    }
    front_walker_close(front->walker);
    ASSERT(front->port_count == 0 && front->budget.used == 0);
    user_release(front->user);
    free(front->ports);
    free(front->workers);
    free(front);
}

static enum status open_workers(struct front *front, struct error *err)
{
    uint32_t count = front->server->config.workers;

    front->workers = aligned_alloc(CACHE_LINE, count * sizeof *front->workers);
    if (!front->workers)
        return FAIL(err, STATUS_NO_MEMORY, "out of memory");
    for (; front->worker_count < count; front->worker_count++) {
        enum status status = front_worker_open(&front->workers[front->worker_count], front,
                                               front->worker_count, err);
        if (status != STATUS_OK)
            return status;
    }
    return STATUS_OK;
}

static enum status open_ports(struct front *front, const struct socket_addresses *addresses,
                              struct error *err)
{
    front->ports = calloc(COUNT_OF(addresses->items), sizeof *front->ports);
    if (!front->ports)
        return FAIL(err, STATUS_NO_MEMORY, "out of memory");
    for (; front->port_count < addresses->count; front->port_count++) {
        const struct sockaddr_storage *address = &addresses->items[front->port_count];
        struct front_port *port = &front->ports[front->port_count];
        int fd;

        port->front = front;
        port->listener.accepted = take_client;
        port->listener.refuse = refuse_client;
        sockaddr_format(port->address, address);

        enum status status = listener_bind(address, &fd, err);
        if (status == STATUS_OK)
            status = listener_start(&port->listener, &front->server->control, fd, err);
        if (status != STATUS_OK)
            return status;
        log_info("serving the %s protocol on %s", front->config.name, port->address);
    }
    return STATUS_OK;
}

enum status front_open(struct server *server, const struct front_config *config,
                       const struct socket_addresses *addresses, struct front **result,
                       struct error *err)
{
    struct front *front = calloc(1, sizeof *front);

    if (!front)
        return FAIL(err, STATUS_NO_MEMORY, "out of memory");
    front->config = *config;
    front->server = front->budget.server = server;
    front->routed = server->config.managed || server->config.members.count > 1;
    front->share_count = front->routed ? 1 : server->config.workers;

    front->user = users_find(server, config->user ? config->user : "", NULL);
    ASSERT(front->user);

    enum status status = open_ports(front, addresses, err);
    if (status == STATUS_OK)
        status = open_workers(front, err);
    if (status == STATUS_OK && front->routed)
        status = front_walker_open(front, &front->walker, err);
    if (status != STATUS_OK) {
        stop_listeners(front);
        front_close(front);
        return status;
    }
    *result = front;
    return STATUS_OK;
}
