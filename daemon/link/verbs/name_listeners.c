#include "daemon/link/verbs/name_listeners.h"

#include <stdio.h>
#include <stdlib.h>

#include "daemon/base/log.h"
#include "daemon/link/verbs/connection.h"
#include "proto/base/clock.h"
#include "proto/link/verbs/gid.h"

enum { SENDS = 128, SEND_BYTES = 32 << 10, RECEIVES = 256, REQUEST_SIZE = 24, MOST_REQUESTS = 256 };

/* A client asks again long before this, so an older request is not worth a wait for memcached. */
#define REQUEST_LIFETIME_NS (2 * NS_PER_S)

struct name_listener {
    struct name_listeners *listeners;
    const struct server_port *port;
    struct nic *nic; /* NULL while the device cannot be opened */
    struct nic_user user;
    struct mailbox mailbox;
    uint32_t users; /* connections that may still need the mailbox */
    bool published;
};

struct name_listeners {
    struct loop loop;
    struct server_link *server_link;
    struct registry *registry;
    bool has_loop;
    atomic_bool stopping;
    struct list requests;
    uint32_t request_count;
    uint32_t count;
    struct name_listener items[MEETING_MAX_LISTENERS];
};

struct meet_request {
    struct offload offload;
    struct list listed;
    struct name_listener *listener;
    uint64_t id;
    uint64_t heard_ns;
    struct offer offer;
    struct error failure;
};

static void reset_if_failed(struct name_listener *listener)
{
    struct error err;

    if (!listener->mailbox.failed)
        return;
    counter_add_shared(&listener->nic->server_link->server->counters.rdma_errors, 1);
    listener->nic->server_link->ports_changed = true;
    if (mailbox_renew(&listener->mailbox, &err) != STATUS_OK)
        nic_fail_soon(listener->nic);
}

static struct destination client_mailbox(const struct connection *connection)
{
    return (struct destination){connection->answer_ah, connection->arrival.offer.mailbox};
}

/* An answer that is lost, or finds no room, is sent again at the client's next request. */
static bool answer(struct connection *connection)
{
    struct name_listener *listener = connection->arrival.listener;
    struct destination to = client_mailbox(connection);
    uint8_t buffer[MEETING_MAX_SIZE];

    if (!to.ah)
        return false;
    mailbox_send(&listener->mailbox, &to, answer_encode(buffer, &connection->answer));
    connection->answer_send = listener->mailbox.queued.sends;
    mailbox_settle(&listener->mailbox, &to, &connection->answer_send);
    return true;
}

static bool leave(struct connection *connection)
{
    struct name_listener *listener = connection->arrival.listener;
    struct destination to = client_mailbox(connection);

    reset_if_failed(listener);
    if (to.ah && !mailbox_settle(&listener->mailbox, &to, &connection->answer_send))
        return false;
    listener->users--;
    return true;
}

static const struct meeting by_name = {answer, leave};

static void read_record(struct offload *offload)
{
    struct meet_request *request = CONTAINER_OF(offload, struct meet_request, offload);
    struct name_listeners *listeners = request->listener->listeners;
    struct error *err = &request->failure;
    struct qp_bytes record;

    if (atomic_load(&listeners->stopping) ||
        clock_now_ns() - request->heard_ns > REQUEST_LIFETIME_NS) {
        err->status = STATUS_CANCELLED;
        return;
    }
    struct secret_pair secrets = keyring_read(&listeners->server_link->server->keyring);
    registry_set_secrets(listeners->registry, &secrets);
    err->status = registry_read_client(listeners->registry, request->id, &record, err);
    if (err->status == STATUS_OK &&
        !offer_decode(bytes_of(record.data, record.size), &request->offer))
        error_set(err, STATUS_PROTOCOL, "its record holds no queue pair");
}

static enum status admit(struct meet_request *request, struct error *err)
{
    struct name_listener *listener = request->listener;
    struct arrival arrival = {
        .meeting = &by_name,
        .listener = listener,
        .request_id = request->id,
        .offer = request->offer,
        .ends = {.peer = request->offer.place, .local = listener->port->local},
    };
    struct connection *connection;

    if (!listener->nic || listener->nic->failed || listener->listeners->server_link->stopping)
        return STATUS_CANCELLED;
    arrival.ends.fabric = nic_fabric(listener->nic, 0, 0);
    gid_format(arrival.peer, request->offer.place.gid);
    if (connection_open(listener->nic, &arrival, &connection, err) != STATUS_OK)
        return err->status;
    connection->answer_send = listener->mailbox.completed.sends;
    listener->users++;
    return STATUS_OK;
}

static void record_read(struct offload *offload)
{
    struct meet_request *request = CONTAINER_OF(offload, struct meet_request, offload);
    struct error *err = &request->failure;
    enum status status = err->status == STATUS_OK ? admit(request, err) : err->status;

    if (status != STATUS_OK && status != STATUS_CANCELLED)
        log_warning("cannot meet a client through the registry: %s", err->text);
    request->listener->listeners->request_count--;
    list_remove(&request->listed);
    free(request);
}

/* Returns whether the request is one that is already being dealt with. */
static bool answer_again(struct name_listeners *listeners, uint64_t id)
{
    LIST_EACH (node, &listeners->requests) {
        if (CONTAINER_OF(node, struct meet_request, listed)->id == id)
            return true;
    }
    LIST_EACH (node, &listeners->server_link->connections) {
        struct connection *connection = CONTAINER_OF(node, struct connection, listed);

        if (connection->arrival.request_id != id)
            continue;
        if (connection->state == CONNECTION_OPEN && !connection->started)
            answer(connection);
        return true;
    }
    return false;
}

static void take_request(void *context, struct bytes datagram)
{
    struct name_listener *listener = context;
    struct name_listeners *listeners = listener->listeners;
    struct meet_request *request;
    uint64_t id;

    if (!listener->published || listeners->server_link->stopping ||
        !meet_request_decode(datagram, &id) || answer_again(listeners, id) ||
        listeners->request_count == MOST_REQUESTS || !(request = malloc(sizeof *request)))
        return;
    *request = (struct meet_request){.listener = listener, .id = id, .heard_ns = clock_now_ns()};
    list_append(&listeners->requests, &request->listed);
    listeners->request_count++;
    offload_start(&request->offload, &listeners->server_link->loop, &listeners->loop, read_record,
                  record_read);
}

/* Takes no more than the queue held at the start: later requests raise another event. */
static void on_requests(struct nic_user *user)
{
    struct name_listener *listener = CONTAINER_OF(user, struct name_listener, user);

    mailbox_arm(&listener->mailbox);
    for (uint32_t taken = 0; taken < RECEIVES; taken += MAILBOX_CHAIN) {
        if (mailbox_receive(&listener->mailbox, take_request, listener) < MAILBOX_CHAIN)
            break;
    }
    reset_if_failed(listener);
}

static void close_listener(struct name_listener *listener)
{
    if (!listener->nic)
        return;
    mailbox_close(&listener->mailbox, false);
    list_remove(&listener->user.listed);
    listener->nic = NULL;
}

static enum status open_listener(struct name_listener *listener, struct error *err)
{
    struct nic *nic;
    enum status status = nic_get(listener->listeners->server_link, listener->port->device,
                                 listener->port->number, 0, &nic, err);

    if (status != STATUS_OK)
        return status;
    listener->nic = nic;

    struct mailbox_shape shape = {
        .sends = SENDS,
        .send_bytes = SEND_BYTES,
        .receives = RECEIVES,
        .receive_size = REQUEST_SIZE,
        .port = listener->port->number,
        .pkey_index = listener->nic->pkey_index,
        .events = listener->nic->events,
        .context = &listener->user,
    };

    status = mailbox_open(&listener->mailbox, listener->nic->pd, &shape, err);
    nic_join(listener->nic, &listener->user);
    if (status != STATUS_OK)
        close_listener(listener);
    return status;
}

static void publish_if_usable(struct name_listener *listener, struct listener_addresses *addresses)
{
    bool was_published = listener->published;
    char gid[DEVICE_TEXT_SIZE];
    const struct server_port *port = listener->port;

    listener->published = listener->nic && !listener->nic->failed && port->offered;
    if (!listener->published)
        return;
    addresses->items[addresses->count++] = (struct listener_address){
        port->place, nic_fabric(listener->nic, 0, 0), listener->mailbox.name};
    if (!was_published)
        log_info("meeting RDMA clients by name on %s port %u, with GID %s: %s", port->device,
                 port->number, gid_format(gid, port->place.gid), port->gid_reason);
}

bool name_listeners_refresh(struct name_listeners *listeners)
{
    struct presence *presence = &listeners->server_link->host->presence;
    struct listener_addresses addresses = {0};
    bool whole = true;
    struct error err;

    for (uint32_t i = 0; i < listeners->count; i++) {
        struct name_listener *listener = &listeners->items[i];

        if (listener->nic && listener->nic->failed && listener->users == 0)
            close_listener(listener);
        if (!listener->nic)
            open_listener(listener, &err);
        whole &= listener->nic && !listener->nic->failed;
        publish_if_usable(listener, &addresses);
    }
    pthread_mutex_lock(&presence->lock);
    presence->rdma.size = 0;
    if (addresses.count > 0)
        listener_addresses_encode(&presence->rdma, &addresses);
    pthread_mutex_unlock(&presence->lock);
    return whole;
}

enum status name_listeners_open(struct server_link *server_link, struct error *err)
{
    const struct settings *settings = server_link->settings;
    struct name_listeners *listeners = aligned_alloc(CACHE_LINE, sizeof *listeners);

    if (!listeners)
        return FAIL(err, STATUS_NO_MEMORY, "out of memory");
    memset(listeners, 0, sizeof *listeners);
    server_link->listeners = listeners;
    listeners->server_link = server_link;
    list_init(&listeners->requests);
    if (registry_open(settings->registry_servers.items, settings->registry_servers.count,
                      settings->cluster_name, NULL, &listeners->registry, err) ||
        loop_open(&listeners->loop, err))
        return err->status;
    listeners->has_loop = true;
    if (settings->auth_allow_anonymous)
        registry_allow_anonymous(listeners->registry);
    for (size_t i = 0; i < server_link->port_count && listeners->count < MEETING_MAX_LISTENERS;
         i++) {
        struct name_listener *listener = &listeners->items[listeners->count++];

        listener->listeners = listeners;
        listener->port = server_link->ports[i];
        listener->user.completed = on_requests;
        if (open_listener(listener, err) != STATUS_OK)
            return err->status;
    }
    name_listeners_refresh(listeners);
    return STATUS_OK;
}

enum status name_listeners_start(struct name_listeners *listeners, struct error *err)
{
    return loop_start(&listeners->loop, "kvd-rdma-names", err);
}

void name_listeners_stop(struct name_listeners *listeners)
{
    if (listeners)
        atomic_store(&listeners->stopping, true);
}

bool name_listeners_are_idle(const struct name_listeners *listeners)
{
    return !listeners || listeners->request_count == 0;
}

void name_listeners_close(struct name_listeners *listeners)
{
    if (!listeners)
        return;
    if (listeners->has_loop)
        loop_close(&listeners->loop);
    for (uint32_t i = 0; i < listeners->count; i++)
        close_listener(&listeners->items[i]);
    registry_close(listeners->registry);
    free(listeners);
}
