/* Meets a server through librdmacm. */
#include <errno.h>
#include <ifaddrs.h>
#include <poll.h>

#include "client/lib/link/verbs/private.h"
#include "proto/base/text.h"

/* The InfiniBand connection manager's reasons for a rejection. */
enum { REJECTED_NO_SERVICE = 8, REJECTED_STALE = 10 };

enum { RESOLVE_MS = 5000, MOST_ATTEMPTS = 8 };

/* The kernel waits over four seconds before it repeats a lost request, so we start anew sooner. */
#define FIRST_PATIENCE_NS (1500 * NS_PER_MS)

struct cm_attempt {
    struct verbs_link *link;
    struct dial dial; /* with this attempt's deadline */
    struct sockaddr_storage server;
    struct answer answer;
    bool stale;
};

static enum status no_route(int cause, struct error *err)
{
    errno = cause;
    if (cause == ENODEV || cause == EADDRNOTAVAIL)
        return FAIL(err, STATUS_UNSUPPORTED,
                    "the route to it is on no RDMA device; `rdma link` lists the interfaces that "
                    "are, or use tcp://");
    return FAIL(err, STATUS_UNAVAILABLE, "cannot find an RDMA route to it: %m");
}

static enum status judge(struct cm_attempt *attempt, const struct rdma_cm_event *event,
                         struct error *err)
{
    bool answered = event->event == RDMA_CM_EVENT_CONNECT_RESPONSE;
    bool rejected = event->event == RDMA_CM_EVENT_REJECTED;

    if (event->event == RDMA_CM_EVENT_ADDR_RESOLVED || event->event == RDMA_CM_EVENT_ROUTE_RESOLVED)
        return STATUS_OK;
    if (event->event == RDMA_CM_EVENT_ADDR_ERROR || event->event == RDMA_CM_EVENT_ROUTE_ERROR)
        return no_route(-event->status, err);
    if ((answered || rejected) && answer_decode(manager_data(event), &attempt->answer) &&
        rejected == (attempt->answer.refusal.status != STATUS_OK))
        return STATUS_OK;
    if (answered)
        return FAIL(err, STATUS_PROTOCOL, "what listens there for RDMA is not kvd");
    if (rejected && event->status == REJECTED_NO_SERVICE)
        return FAIL(err, STATUS_UNAVAILABLE, "nothing listens there for RDMA; %s",
                    dial_remedy(&attempt->dial, "see kvd's `listen` and `rdma.enable`"));
    attempt->stale = rejected && event->status == REJECTED_STALE;
    return FAIL(err, STATUS_UNAVAILABLE, "cannot connect over RDMA: %s, with status %d",
                rdma_event_str(event->event), event->status);
}

/* Each step of librdmacm ends in one event. */
static enum status finish_step(struct cm_attempt *attempt, struct error *err)
{
    struct rdma_event_channel *manager = attempt->link->manager;
    struct rdma_cm_event *event;

    while (rdma_get_cm_event(manager, &event) != 0) {
        if (errno != EAGAIN && errno != EINTR)
            return verbs_fail(err, "read the connection manager's events");
        if (dial_wait(&attempt->dial, manager->fd, POLLIN, err) != STATUS_OK)
            return FAIL(
                err, STATUS_UNAVAILABLE, "no answer over RDMA; %s",
                dial_remedy(&attempt->dial,
                            "see that the host has an RDMA device on this fabric, or use tcp://"));
    }

    enum status status = judge(attempt, event, err);

    rdma_ack_cm_event(event);
    return status;
}

static enum status resolve_from(struct cm_attempt *attempt, struct sockaddr *source,
                                struct error *err)
{
    struct verbs_link *link = attempt->link;
    const char *device = attempt->dial.rdma_device;

    if (link->id)
        rdma_destroy_id(link->id);
    link->id = NULL;
    if (rdma_create_id(link->manager, &link->id, NULL, RDMA_PS_TCP) != 0)
        return verbs_fail(err, "create a connection id");
    if (source && (rdma_bind_addr(link->id, source) != 0 || !link->id->verbs ||
                   !device_is_listed(device, link->id->verbs->device->name)))
        return STATUS_NOT_FOUND;
    if (rdma_resolve_addr(link->id, NULL, (struct sockaddr *)&attempt->server, RESOLVE_MS) != 0)
        return no_route(errno, err);
    return finish_step(attempt, err);
}

/* The kernel's route goes by another device than those named, so try their addresses. */
static enum status resolve_on_device(struct cm_attempt *attempt, struct error *err)
{
    enum status status = STATUS_NOT_FOUND;
    struct ifaddrs *addresses;

    if (getifaddrs(&addresses) != 0)
        return verbs_fail(err, "list this host's addresses");
    for (struct ifaddrs *at = addresses; at && status != STATUS_OK; at = at->ifa_next) {
        if (at->ifa_addr && at->ifa_addr->sa_family == attempt->server.ss_family)
            status = resolve_from(attempt, at->ifa_addr, err);
    }
    freeifaddrs(addresses);
    if (status == STATUS_OK)
        return status;
    return FAIL(err, STATUS_UNSUPPORTED, "no address of %s leads there; check $KVD_RDMA_DEVICE",
                ESCAPED(attempt->dial.rdma_device));
}

static enum status resolve(struct cm_attempt *attempt, struct error *err)
{
    const char *device = attempt->dial.rdma_device;
    struct device_names names;

    if (device && port_list_devices(device, &names, err) != STATUS_OK)
        return err->status;
    enum status status = resolve_from(attempt, NULL, err);

    if (device && (status == STATUS_UNSUPPORTED ||
                   (status == STATUS_OK &&
                    !device_is_listed(device, attempt->link->id->verbs->device->name))))
        status = resolve_on_device(attempt, err);
    if (status != STATUS_OK)
        return status;
    if (rdma_resolve_route(attempt->link->id, RESOLVE_MS) != 0)
        return no_route(errno, err);
    return finish_step(attempt, err);
}

static enum status meet(struct cm_attempt *attempt, struct error *err)
{
    struct verbs_link *link = attempt->link;
    uint8_t buffer[MEETING_MAX_SIZE];
    struct offer offer;

    if (manager_open(&link->manager, err) != STATUS_OK || resolve(attempt, err) != STATUS_OK ||
        verbs_prepare(link, link->id->verbs->device->name, link->id->port_num,
                      &link->id->route.addr.src_storage, &offer, err) != STATUS_OK)
        return err->status;

    struct rdma_conn_param param = manager_param(offer_encode(buffer, &offer), offer.control.qpn);

    if (rdma_connect(link->id, &param) != 0)
        return FAIL(err, STATUS_UNAVAILABLE, "cannot connect over RDMA: %m");
    return STATUS_OK;
}

/* Only the wait for the answer is cut short: the steps before it resend by themselves. */
static enum status try_once(struct cm_attempt *attempt, uint64_t patience_ns, struct error *err)
{
    enum status status = meet(attempt, err);

    if (status != STATUS_OK)
        return status;
    attempt->dial.deadline_ns = MIN(attempt->dial.deadline_ns, clock_now_ns() + patience_ns);
    if (finish_step(attempt, err) != STATUS_OK ||
        verbs_connect(attempt->link, &attempt->answer, err) != STATUS_OK)
        return err->status;
    if (rdma_establish(attempt->link->id) != 0)
        return FAIL(err, STATUS_UNAVAILABLE, "cannot complete the RDMA connection: %m");
    return STATUS_OK;
}

static enum status dial_address(const struct sockaddr_storage *server, const struct dial *dial,
                                struct link **link, struct error *err)
{
    if (sockaddr_is_loopback(server))
        return FAIL(err, STATUS_UNSUPPORTED,
                    "RDMA does not work on loopback; use an address of the RDMA device, kvd's "
                    "socket, or tcp://");
    for (int i = 0;; i++) {
        struct cm_attempt attempt = {.dial = *dial, .server = *server};
        enum status status = verbs_create(&attempt.link, err);

        if (status != STATUS_OK)
            return status;
        status = try_once(&attempt, FIRST_PATIENCE_NS << i, err);
        if (status == STATUS_OK) {
            *link = &attempt.link->link;
            return status;
        }
        verbs_close(&attempt.link->link, false);

        uint64_t now_ns = clock_now_ns();
        bool unanswered = status == STATUS_UNAVAILABLE && now_ns >= attempt.dial.deadline_ns;

        if ((!unanswered && !attempt.stale) || now_ns >= dial->deadline_ns ||
            i + 1 == MOST_ATTEMPTS)
            return status;
    }
}

enum status verbs_dial(const struct endpoint *endpoint, const struct dial *dial, struct link **link,
                       struct error *err)
{
    struct resolved resolved;
    struct error failure;
    enum status status = device_check_host(err);

    if (status != STATUS_OK || (status = endpoint_resolve(endpoint, &resolved, err)) != STATUS_OK)
        return status;
    err->status = STATUS_UNSUPPORTED;
    for (uint32_t i = 0; i < resolved.count; i++) {
        struct dial share = dial_part(dial, resolved.count - i);

        if (dial_address(&resolved.addresses[i], &share, link, &failure) == STATUS_OK) {
            endpoint_format((*link)->address, endpoint);
            return STATUS_OK;
        }
        /* An address that RDMA could have reached tells more than one that it could not. */
        if (err->status == STATUS_UNSUPPORTED)
            *err = failure;
    }
    return err->status;
}
