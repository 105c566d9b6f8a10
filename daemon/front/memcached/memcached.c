/* Opens the homes and the listeners, and gives each new client to a home. */
#include "daemon/front/memcached/memcached.h"

#include <stdlib.h>
#include <unistd.h>

#include "daemon/base/log.h"
#include "daemon/front/memcached/connection.h"
#include "daemon/link/listener.h"

struct mc_port {
    struct listener listener;
    struct mc_front *front;
    char address[ENDPOINT_TEXT_SIZE];
};

struct memcached {
    struct mc_front front;
    const struct service_host *host;
    uint32_t port_count;
    struct mc_port ports[SETTING_MAX_ADDRESSES];
};

static struct mc_home *least_busy_home(const struct mc_front *front)
{
    struct mc_home *best = &front->homes[0];

    for (uint32_t i = 1; i < front->home_count; i++)
        if (front->homes[i].connection_count < best->connection_count)
            best = &front->homes[i];
    return best;
}

static void take_client(struct listener *listener, int fd, const char *peer)
{
    static const char refusal[] = "ERROR Too many open connections\r\n";
    struct mc_port *port = CONTAINER_OF(listener, struct mc_port, listener);
    struct mc_front *front = port->front;

    if (mc_connection_open(least_busy_home(front), fd, peer, port->address))
        return;
    log_warning("refused the memcached client %s: there is no room for another session; raise "
                "sessions.max or sessions.memory",
                peer);
    front->rejected_connections++;
    counter_add_shared(&front->server->counters.sessions_refused, 1);
    send(fd, refusal, sizeof refusal - 1, MSG_NOSIGNAL);
    close(fd);
}

static void reload(void *state, const struct settings *settings)
{
    struct mc_front *front = &((struct memcached *)state)->front;

    /* The other half stays free for new sessions, whatever this protocol's clients do. */
    front->budget.limit = settings->sessions_memory / 2;
    front->max_connections = settings->sessions_max;
    front->evicts = settings->when_full == WHEN_FULL_EVICT;
    if (front->max_value >= front->budget.limit)
        log_warning("the memcached protocol cannot store values as large as memcached.max_value, "
                    "because its buffers may take only half of sessions.memory; raise that");
}

static void stop_listeners(void *state)
{
    struct memcached *memcached = state;

    while (memcached->port_count > 0)
        listener_stop(&memcached->ports[--memcached->port_count].listener);
}

static void stop(void *state)
{
    struct memcached *memcached = state;

    if (memcached->host->running)
        loop_call(&memcached->front.server->control, stop_listeners, memcached);
    else
        stop_listeners(memcached);
}

static enum status close_front(void *state, struct error *err)
{
    struct mc_front *front = &((struct memcached *)state)->front;

    (void)err;
    /* Jobs that are still posted lie in the memory that is about to be freed. */
    front->closing = true;
    for (uint32_t i = 0; i < front->home_count; i++)
        while (loop_run_jobs(&front->homes[i].worker->loop))
            continue;

    for (uint32_t i = 0; i < front->home_count; i++) {
        struct mc_home *home = &front->homes[i];

        LIST_EACH (node, &home->connections)
            mc_connection_close(CONTAINER_OF(node, struct mc_connection, listed));
        loop_cancel_timer(&home->sweep);
        loop_cancel_timer(&home->flush_timer);
        local_close(home->local);
    }
    free(front->homes);
    free(state);
    return STATUS_OK;
}

static enum status open_homes(struct mc_front *front, struct error *err)
{
    uint32_t workers = front->server->config.workers;

    front->homes = aligned_alloc(CACHE_LINE, workers * sizeof *front->homes);
    if (!front->homes)
        return FAIL(err, STATUS_NO_MEMORY, "out of memory");
    for (; front->home_count < workers; front->home_count++) {
        enum status status = mc_home_open(&front->homes[front->home_count], front,
                                          front->server->workers[front->home_count], err);
        if (status == STATUS_LIMIT)
            return FAIL(err, status,
                        "sessions.memory is too small for the lanes between %u workers; raise it, "
                        "or lower workers",
                        workers);
        if (status != STATUS_OK)
            return status;
    }
    return STATUS_OK;
}

static enum status open_ports(struct memcached *memcached, struct error *err)
{
    const struct socket_addresses *addresses =
        &memcached->front.settings->memcached_listen.resolved;

    for (; memcached->port_count < addresses->count; memcached->port_count++) {
        const struct sockaddr_storage *address = &addresses->items[memcached->port_count];
        struct mc_port *port = &memcached->ports[memcached->port_count];
        int fd;

        port->front = &memcached->front;
        port->listener.accepted = take_client;
        sockaddr_format(port->address, address);

        enum status status = listener_bind(address, &fd, err);
        if (status == STATUS_OK)
            status = listener_start(&port->listener, &port->front->server->control, fd, err);
        if (status != STATUS_OK)
            return status;
        log_info("serving the memcached protocol on %s", port->address);
    }
    return STATUS_OK;
}

static enum status open_front(struct service_host *host, void **state, struct error *err)
{
    if (host->settings->memcached_listen.count == 0)
        return STATUS_OK;

    struct memcached *memcached = calloc(1, sizeof *memcached);
    if (!memcached)
        return FAIL(err, STATUS_NO_MEMORY, "memcached.listen: out of memory");
    memcached->host = host;
    memcached->front.server = memcached->front.budget.server = host->server;
    memcached->front.settings = host->settings;
    memcached->front.max_value = host->settings->memcached_max_value;
    reload(memcached, host->settings);

    enum status status = open_ports(memcached, err);
    if (status == STATUS_OK)
        status = open_homes(&memcached->front, err);
    if (status != STATUS_OK) {
        error_prefix(err, "memcached.listen");
        stop_listeners(memcached);
        close_front(memcached, err);
        return status;
    }
    *state = memcached;
    return STATUS_OK;
}

const struct service memcached_service = {
    .open = open_front, .reload = reload, .stop = stop, .close = close_front};
