#include "daemon/link/verbs/nic.h"

#include <stdlib.h>
#include <sys/epoll.h>

#include "daemon/base/log.h"
#include "daemon/link/verbs/mover.h"
#include "daemon/link/verbs/replier.h"

enum { EVENTS_AT_A_TIME = 64, PKEY_NUMBER = 0x7fff };

static const char *name_of(const struct nic *nic)
{
    return nic->port->device;
}

/* Its sessions end, and the next client gets the device opened anew. */
static void fail(struct nic *nic, const char *why)
{
    if (nic->failed)
        return;
    nic->failed = true;
    nic->server_link->ports_changed = true;
    counter_add_shared(&nic->server_link->server->counters.rdma_errors, 1);
    log_error("%s port %u: %s; its clients must connect again", name_of(nic), nic->port->number,
              why);
    LIST_EACH (node, &nic->users) {
        struct nic_user *user = CONTAINER_OF(node, struct nic_user, listed);

        if (user->broke)
            user->broke(user, why);
    }
}

static void run_fail_job(struct job *job)
{
    fail(CONTAINER_OF(job, struct nic, fail_job), "a queue pair cannot be brought back");
}

void nic_fail_soon(struct nic *nic)
{
    loop_post(&nic->server_link->loop, &nic->fail_job);
}

static void run_renamed_job(struct job *job)
{
    LIST_EACH (node, &CONTAINER_OF(job, struct nic, renamed_job)->users) {
        struct nic_user *user = CONTAINER_OF(node, struct nic_user, listed);

        if (user->renamed)
            user->renamed(user);
    }
}

void nic_note_renamed(struct nic *nic)
{
    loop_post(&nic->server_link->loop, &nic->renamed_job);
}

enum status nic_find_path(const struct nic *nic, const struct path_ends *ends, struct port *port,
                          struct path *path, struct error *err)
{
    struct port_wish wish = nic->server_link->wish;

    wish.address = ends->local.ss_family != AF_UNSPEC ? &ends->local : NULL;
    if (port_inspect(nic->context, nic->port->number, &wish, port, err) != STATUS_OK)
        return err->status;
    if (ends->path_mtu > 0)
        port->place.mtu = MIN(port->place.mtu, ends->path_mtu);
    *path = port_path(port, &ends->peer, &ends->fabric, nic->pkey_index);
    return STATUS_OK;
}

static void check_partition(struct nic *nic)
{
    struct port port;
    struct error err;
    uint16_t index;
    uint16_t pkey = nic->pkey;

    port_inspect(nic->context, nic->port->number, &nic->server_link->wish, &port, &err);
    if (port_find_pkey(&port, &pkey, &index, &err) != STATUS_OK || index != nic->pkey_index)
        fail(nic, "its partition has changed");
}

static void take_port_event(struct nic *nic, enum ibv_event_type type)
{
    nic->server_link->ports_changed = true;
    if (type == IBV_EVENT_PORT_ERR)
        log_warning("%s port %u is down", name_of(nic), nic->port->number);
    else if (type == IBV_EVENT_PORT_ACTIVE)
        log_info("%s port %u is up", name_of(nic), nic->port->number);
    else if (type == IBV_EVENT_PKEY_CHANGE)
        check_partition(nic);
}

static void take_async_event(struct nic *nic, const struct ibv_async_event *event)
{
    const char *text = ibv_event_type_str(event->event_type);
    struct nic_user *user;

    switch (event->event_type) {
    case IBV_EVENT_DEVICE_FATAL:
    case IBV_EVENT_CQ_ERR:
        fail(nic, text);
        break;
    case IBV_EVENT_QP_FATAL:
    case IBV_EVENT_QP_REQ_ERR:
    case IBV_EVENT_QP_ACCESS_ERR:
        user = event->element.qp->qp_context;
        counter_add_shared(&nic->server_link->server->counters.rdma_errors, 1);
        if (user)
            user->broke(user, text);
        break;
    case IBV_EVENT_PORT_ERR:
    case IBV_EVENT_PORT_ACTIVE:
    case IBV_EVENT_LID_CHANGE:
    case IBV_EVENT_GID_CHANGE:
    case IBV_EVENT_PKEY_CHANGE:
        if (event->element.port_num == nic->port->number)
            take_port_event(nic, event->event_type);
        break;
    default:
        break;
    }
}

/* An event is acknowledged last, since until then a helper cannot destroy what it names. */
static void on_async_events(struct watch *watch, uint32_t ready)
{
    struct nic *nic = CONTAINER_OF(watch, struct nic, async_watch);
    struct ibv_async_event event;

    while (ibv_get_async_event(nic->context, &event) == 0) {
        take_async_event(nic, &event);
        ibv_ack_async_event(&event);
    }
    if (ready & (EPOLLERR | EPOLLHUP))
        fail(nic, "the device is gone");
    if (nic->failed)
        loop_unwatch(&nic->server_link->loop, watch);
}

static void on_completions(struct watch *watch, uint32_t ready)
{
    struct nic *nic = CONTAINER_OF(watch, struct nic, events_watch);
    struct ibv_cq *cq;
    void *context;

    for (int i = 0; i < EVENTS_AT_A_TIME && !ibv_get_cq_event(nic->events, &cq, &context); i++) {
        struct nic_user *user = context;

        user->completed(user);
        ibv_ack_cq_events(cq, 1);
    }
    if (ready & (EPOLLERR | EPOLLHUP))
        loop_unwatch(&nic->server_link->loop, watch);
}

static void close_nic(struct nic *nic)
{
    list_remove(&nic->listed);
    loop_unwatch(&nic->server_link->loop, &nic->events_watch);
    loop_unwatch(&nic->server_link->loop, &nic->async_watch);
    for (uint32_t i = 0; nic->repliers && i < nic->server_link->server->config.workers; i++)
        replier_close(nic->repliers[i]);
    mover_close(nic->mover);
    if (nic->events)
        ibv_destroy_comp_channel(nic->events);
    if (nic->pd)
        ibv_dealloc_pd(nic->pd);
    if (nic->context)
        ibv_close_device(nic->context);
    pthread_mutex_destroy(&nic->lock);
    free(nic->repliers);
    free(nic);
}

void nic_close_unused(struct server_link *server_link, bool all)
{
    LIST_EACH (node, &server_link->nics) {
        struct nic *nic = CONTAINER_OF(node, struct nic, listed);

        if ((all || nic->failed) && list_is_empty(&nic->users))
            close_nic(nic);
    }
}

static enum status choose_request_kinds(struct nic *nic, struct error *err)
{
    choice_value setting = nic->server_link->settings->rdma_requests;

    if (!port_has_type(nic->pd, IBV_QPT_UD) || !port_has_type(nic->pd, IBV_QPT_RC))
        return FAIL(err, STATUS_UNSUPPORTED, "%s makes no RC or no UD queue pair; use tcp://",
                    name_of(nic));
    if (setting != RDMA_REQUESTS_UC)
        nic->request_kinds |= REQUESTS_RC;
    if (setting != RDMA_REQUESTS_RC && port_has_type(nic->pd, IBV_QPT_UC))
        nic->request_kinds |= REQUESTS_UC;
    if (nic->request_kinds == 0)
        return FAIL(err, STATUS_UNSUPPORTED,
                    "%s has no UC queue pairs; set rdma.requests to \"auto\" or \"rc\"",
                    name_of(nic));
    return STATUS_OK;
}

static enum status open_nic(struct nic *nic, const char *device, struct error *err)
{
    struct loop *loop = &nic->server_link->loop;
    struct port port;

    nic->repliers = calloc(nic->server_link->server->config.workers, sizeof(struct replier *));
    if (!nic->repliers)
        return FAIL(err, STATUS_NO_MEMORY, "out of memory for an RDMA device");
    if (port_open_device(device, &nic->context, err) != STATUS_OK)
        return err->status;

    /* A port that is down may come up, and the device will say when. */
    enum status status =
        port_inspect(nic->context, nic->port->number, &nic->server_link->wish, &port, err);

    if (status != STATUS_OK && status != STATUS_UNAVAILABLE)
        return status;
    nic->pd = ibv_alloc_pd(nic->context);
    if (!nic->pd)
        return verbs_fail(err, "make a protection domain");
    if (port_find_pkey(&port, &nic->pkey, &nic->pkey_index, err) != STATUS_OK ||
        choose_request_kinds(nic, err) != STATUS_OK ||
        cq_open_events(nic->context, &nic->events, err) != STATUS_OK)
        return err->status;
    nic->events_watch = (struct watch){.ready = on_completions, .fd = nic->events->fd};
    nic->async_watch = (struct watch){.ready = on_async_events, .fd = nic->context->async_fd};
    status = loop_watch(loop, &nic->events_watch, EPOLLIN, err);
    return status == STATUS_OK ? loop_watch(loop, &nic->async_watch, EPOLLIN, err) : status;
}

static bool fits(const struct nic *nic, const struct server_port *port, uint16_t pkey)
{
    return !nic->failed && nic->port == port &&
           (pkey == 0 ? nic->pkey_index == 0 : ((pkey ^ nic->pkey) & PKEY_NUMBER) == 0);
}

enum status nic_get(struct server_link *server_link, const char *device, uint8_t number,
                    uint16_t pkey, struct nic **nic, struct error *err)
{
    struct server_port *port;

    if (ports_get(server_link, device, number, &port, err) != STATUS_OK)
        return err->status;
    if (server_link->settings->rdma_pkey != SETTING_AUTO)
        pkey = (uint16_t)server_link->settings->rdma_pkey;
    LIST_EACH (node, &server_link->nics) {
        *nic = CONTAINER_OF(node, struct nic, listed);
        if (fits(*nic, port, pkey))
            return STATUS_OK;
    }

    *nic = malloc(sizeof **nic);
    if (!*nic)
        return FAIL(err, STATUS_NO_MEMORY, "out of memory for an RDMA device");
    **nic = (struct nic){.server_link = server_link,
                         .port = port,
                         .pkey = pkey,
                         .fail_job.run = run_fail_job,
                         .renamed_job.run = run_renamed_job};
    pthread_mutex_init(&(*nic)->lock, NULL);
    list_init(&(*nic)->users);
    list_append(&server_link->nics, &(*nic)->listed);

    enum status status = open_nic(*nic, device, err);

    if (status != STATUS_OK) {
        close_nic(*nic);
        *nic = NULL;
    }
    return status;
}

void nic_join(struct nic *nic, struct nic_user *user)
{
    list_append(&nic->users, &user->listed);
}

struct fabric nic_fabric(const struct nic *nic, uint8_t traffic_class, uint8_t service_level)
{
    const struct settings *settings = nic->server_link->settings;

    if (settings->rdma_traffic_class != SETTING_AUTO)
        traffic_class = (uint8_t)settings->rdma_traffic_class;
    if (settings->rdma_service_level != SETTING_AUTO)
        service_level = (uint8_t)settings->rdma_service_level;
    return (struct fabric){traffic_class, service_level, nic->pkey};
}
