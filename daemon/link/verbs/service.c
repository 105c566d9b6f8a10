#include "daemon/link/verbs/service.h"

#include <stdlib.h>

#include "daemon/base/log.h"
#include "daemon/link/verbs/acceptor.h"
#include "daemon/link/verbs/connection.h"
#include "daemon/link/verbs/name_listeners.h"
#include "proto/base/clock.h"

enum { LOOPS = 1 + SERVER_LINK_HELPERS };

#define TICK_NS (500 * NS_PER_MS)
#define IDLE_CHECK_NS (5 * NS_PER_MS)

static struct loop *loop_at(struct server_link *server_link, uint32_t index)
{
    return index == 0 ? &server_link->loop : &server_link->helpers[index - 1];
}

static void tick_connections(struct server_link *server_link)
{
    uint64_t now_ns = clock_now_ns();

    LIST_EACH (node, &server_link->connections)
        connection_tick(CONTAINER_OF(node, struct connection, listed), now_ns);
}

/* Brings `known` up to date, where a port that is not offered has zeros. */
static bool ports_differ(const struct server_link *server_link, struct place *known)
{
    bool differ = false;

    for (uint32_t i = 0; i < server_link->port_count; i++) {
        const struct server_port *port = server_link->ports[i];
        struct place now = port->offered ? port->place : (struct place){0};

        differ |= !place_equal(&now, &known[i]);
        known[i] = now;
    }
    return differ;
}

static void follow_ports(struct server_link *server_link)
{
    server_link->ports_changed = !ports_refresh(server_link);
    if (server_link->listeners && !name_listeners_refresh(server_link->listeners))
        server_link->ports_changed = true;
    if (!ports_differ(server_link, server_link->told_places))
        return;
    LIST_EACH (node, &server_link->connections) {
        struct connection *connection = CONTAINER_OF(node, struct connection, listed);

        /* A message on a port that is down could end a session that would have outlasted that. */
        if (connection->state == CONNECTION_OPEN && connection->started &&
            connection->way->nic->port->offered)
            connection_offer_ports(connection);
    }
}

static void tick(struct timer *timer)
{
    struct server_link *server_link = CONTAINER_OF(timer, struct server_link, tick);

    tick_connections(server_link);
    if (server_link->ports_changed && !server_link->stopping)
        follow_ports(server_link);
    if (server_link->acceptor && !server_link->stopping)
        acceptor_tick(server_link->acceptor, clock_now_ns());
    nic_close_unused(server_link, false);
    loop_set_timer(&server_link->loop, timer, clock_now_ns() + TICK_NS);
}

static void stop_meeting(void *state)
{
    struct server_link *server_link = state;

    server_link->stopping = true;
    acceptor_stop(server_link->acceptor);
    name_listeners_stop(server_link->listeners);
}

static void stop(void *state)
{
    struct server_link *server_link = state;

    if (server_link->started)
        loop_call(&server_link->loop, stop_meeting, server_link);
}

struct idle_check {
    struct server_link *server_link;
    bool idle;
};

static void check_idle(void *context)
{
    struct idle_check *check = context;

    tick_connections(check->server_link);
    check->idle = list_is_empty(&check->server_link->connections) &&
                  name_listeners_are_idle(check->server_link->listeners);
}

/* The sessions have ended, but their last messages may linger and their helpers be at work. */
static void wait_until_idle(struct server_link *server_link)
{
    struct idle_check check = {.server_link = server_link};

    for (loop_call(&server_link->loop, check_idle, &check); !check.idle;
         loop_call(&server_link->loop, check_idle, &check))
        nanosleep(&(struct timespec){.tv_nsec = IDLE_CHECK_NS}, NULL);
}

static void close_server_link(struct server_link *server_link)
{
    if (server_link->started)
        wait_until_idle(server_link);
    for (uint32_t i = 0; i < server_link->loops_open; i++)
        loop_stop(loop_at(server_link, i));
    if (server_link->loops_open > 0)
        loop_run_jobs(&server_link->loop);
    name_listeners_close(server_link->listeners);
    acceptor_close(server_link->acceptor);
    nic_close_unused(server_link, true);
    ports_close(server_link);
    for (uint32_t i = 0; i < server_link->loops_open; i++)
        loop_close(loop_at(server_link, i));
    free(server_link);
}

static enum status close_service(void *state, struct error *err)
{
    (void)err;
    close_server_link(state);
    return STATUS_OK;
}

/* The link's main loop starts last: it is the one that gives the others work. */
static enum status start(void *state, struct error *err)
{
    struct server_link *server_link = state;

    if (server_link->listeners && name_listeners_start(server_link->listeners, err) != STATUS_OK)
        return err->status;
    loop_set_timer(&server_link->loop, &server_link->tick, clock_now_ns() + TICK_NS);
    for (uint32_t i = LOOPS; i-- > 0;) {
        const char *name = i == 0 ? "kvd-rdma" : "kvd-rdma-setup";

        if (loop_start(loop_at(server_link, i), name, err) != STATUS_OK)
            return err->status;
    }
    server_link->started = true;
    return STATUS_OK;
}

static struct port_wish wish_of(const struct settings *settings)
{
    return (struct port_wish){
        .device = settings->rdma_device[0] ? settings->rdma_device : NULL,
        .port = settings->rdma_port == SETTING_AUTO ? 0 : (uint8_t)settings->rdma_port,
        .has_gid_index = settings->rdma_gid_index != SETTING_AUTO,
        .gid_index = (uint32_t)settings->rdma_gid_index,
    };
}

static bool is_required(const struct settings *settings)
{
    return settings->rdma_enable == RDMA_ENABLE_TRUE || settings->rdma_device[0] != '\0';
}

static bool listens_beyond_loopback(const struct settings *settings)
{
    const struct socket_addresses *listen = &settings->listen.resolved;

    for (uint32_t i = 0; i < listen->count; i++) {
        if (!sockaddr_is_loopback(&listen->items[i]))
            return true;
    }
    return false;
}

/* A node that listens only on loopback is not opened to the fabric, unless RDMA is required. */
static bool meets_by_name(const struct settings *settings)
{
    return settings->registry_servers.count > 0 &&
           (settings->listen.count == 0 || listens_beyond_loopback(settings) ||
            is_required(settings));
}

struct ports {
    size_t count;
    struct port_report items[DEVICE_MAX_PORTS];
};

/* Keeps the ports that work, and those that will once they are up. */
static enum status find_ports(const struct settings *settings, struct ports *ports,
                              struct error *err)
{
    struct port_wish wish = wish_of(settings);
    size_t found;

    ports->count = 0;
    if (device_survey(&wish, ports->items, &found, err) != STATUS_OK)
        return err->status;
    *err = ports->items[0].problem;
    for (size_t i = 0; i < found; i++) {
        const struct port_report *port = &ports->items[i];

        if (port->problem.status == STATUS_OK ||
            (port->problem.status == STATUS_UNAVAILABLE && !port->active))
            memmove(&ports->items[ports->count++], port, sizeof *port);
    }
    for (size_t i = 0; i < ports->count; i++) {
        if (!ports->items[i].active)
            log_info("%s", ports->items[i].problem.text);
    }
    return ports->count > 0 ? STATUS_OK : err->status;
}

static enum status open_acceptor(struct server_link *server_link, struct error *err)
{
    enum status status = acceptor_open(server_link, err);

    if (status != STATUS_UNAVAILABLE && status != STATUS_UNSUPPORTED)
        return status;
    if (is_required(server_link->settings) && !meets_by_name(server_link->settings))
        return status;
    log_info("not listening for RDMA: %s", err->text);
    return STATUS_OK;
}

static enum status open_ports(struct server_link *server_link, const struct ports *ports,
                              struct error *err)
{
    struct server_port *port;

    for (const struct port_report *at = ports->items; at < ports->items + ports->count; at++) {
        if (ports_get(server_link, at->device, at->port, &port, err) != STATUS_OK)
            return err->status;
    }
    follow_ports(server_link);
    for (uint32_t i = 0; i < server_link->port_count; i++)
        server_link->memlock_ports += server_link->ports[i]->offered;
    server_link->memlock_ports = MAX(server_link->memlock_ports, 1U);
    return STATUS_OK;
}

/* With `prefault` no request should wait for memory, so the store is registered at the start. */
static enum status register_store(struct server_link *server_link, struct error *err)
{
    enum status status = STATUS_OK;

    for (uint32_t i = 0; i < server_link->port_count && status == STATUS_OK; i++) {
        const struct server_port *port = server_link->ports[i];
        struct mover *mover;
        struct nic *nic;

        if (!port->offered)
            continue;
        if (nic_get(server_link, port->device, port->number, 0, &nic, err) == STATUS_OK &&
            mover_get(nic, &mover, err) == STATUS_OK)
            status = mover_register_store(mover);
        else
            log_warning("cannot register the store with %s now: %s", port->device, err->text);
    }
    return status;
}

static enum status open_server_link(struct server_link *server_link, const struct ports *ports,
                                    struct error *err)
{
    const struct settings *settings = server_link->settings;

    for (; server_link->loops_open < LOOPS; server_link->loops_open++) {
        if (loop_open(loop_at(server_link, server_link->loops_open), err) != STATUS_OK)
            return err->status;
    }
    if (open_ports(server_link, ports, err) != STATUS_OK)
        return err->status;
    if (settings->prefault && register_store(server_link, err) != STATUS_OK)
        return STATUS_CANCELLED;
    if (listens_beyond_loopback(settings) && open_acceptor(server_link, err) != STATUS_OK)
        return err->status;
    if (!meets_by_name(settings))
        return STATUS_OK;
    /* Even a port that is down now would be published later. */
    if (settings_check_published(settings, true, err) != STATUS_OK)
        return err->status;
    return name_listeners_open(server_link, err);
}

static enum status open_on(struct service_host *host, const struct ports *ports, void **state,
                           struct error *err)
{
    struct server_link *server_link = aligned_alloc(CACHE_LINE, sizeof *server_link);

    if (!server_link)
        return FAIL(err, STATUS_NO_MEMORY, "out of memory");
    *server_link = (struct server_link){
        .host = host,
        .server = host->server,
        .settings = host->settings,
        .wish = wish_of(host->settings),
        .tick.fire = tick,
    };
    list_init(&server_link->nics);
    list_init(&server_link->connections);

    enum status status = open_server_link(server_link, ports, err);

    if (status == STATUS_OK)
        *state = server_link;
    else
        close_server_link(server_link);
    return status;
}

static enum status open_service(struct service_host *host, void **state, struct error *err)
{
    const struct settings *settings = host->settings;
    bool wanted = listens_beyond_loopback(settings) || meets_by_name(settings);
    struct ports ports;

    if (settings->rdma_enable == RDMA_ENABLE_FALSE || (!wanted && !is_required(settings)))
        return STATUS_OK;
    if (find_ports(settings, &ports, err) != STATUS_OK) {
        if (is_required(settings)) {
            error_prefix(err, "%s", settings->rdma_device[0] ? "rdma.device" : "rdma.enable");
            return err->status;
        }
        log_info("serving without RDMA: %s", err->text);
        return STATUS_OK;
    }
    if (wanted)
        return open_on(host, &ports, state, err);
    log_warning("no RDMA client can reach this node; set listen to an address of the device, or "
                "set registry.servers");
    return STATUS_OK;
}

const struct service verbs_service = {
    .open = open_service,
    .start = start,
    .stop = stop,
    .close = close_service,
};
