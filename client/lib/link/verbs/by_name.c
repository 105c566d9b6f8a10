/* Meets a server through the registry: publishes our queue pairs, and asks its listener. */
#include <netdb.h>
#include <poll.h>
#include <stdio.h>

#include "client/lib/link/verbs/private.h"
#include "proto/base/clock.h"
#include "proto/link/verbs/gid.h"

enum { SENDS = 32, SEND_BYTES = 4096, RECEIVES = 8 };

#define FIRST_REQUEST_NS (50 * NS_PER_MS)
#define SLOWEST_REQUEST_NS (800 * NS_PER_MS)

/* One of our ports that may lead to one of the server's listeners. */
struct way {
    const struct listener_address *listener;
    struct sockaddr_storage source; /* our address on the kernel's route there, if any */
    int merit;                      /* 0: none was found */
    char device[DEVICE_NAME_SIZE];
    uint8_t port;
    struct error problem; /* of a port that could not be used */
};

struct visit {
    struct verbs_link *link;
    struct registry *registry;
    const struct node_record *node;
    struct dial dial;
    uint64_t id;
    struct qp_bytes record;
    struct mailbox mailbox;
    struct destination listener;
    bool answered;
    struct answer answer;
};

static struct sockaddr_storage source_towards(const struct place *place)
{
    struct sockaddr_storage peer = gid_to_address(place->gid);
    struct sockaddr_storage source = {0};
    struct endpoint endpoint = {.port = WIRE_DEFAULT_PORT};

    if (place->gid_type == IBV_GID_TYPE_IB ||
        getnameinfo((struct sockaddr *)&peer, sockaddr_size(&peer), endpoint.host,
                    sizeof endpoint.host, NULL, 0, NI_NUMERICHOST) != 0 ||
        !endpoint_source(&endpoint, &source))
        source.ss_family = AF_UNSPEC;
    return source;
}

static bool consider(void *state, const char *device, const struct port *port,
                     const struct error *problem)
{
    struct way *way = state;
    const struct place *listener = &way->listener->place;

    if (problem->status != STATUS_OK) {
        way->problem = *problem;
        return true;
    }
    if (port->ethernet == (listener->gid_type == IBV_GID_TYPE_IB))
        return true;

    bool leads_there = port->ethernet
                           ? port->gid_is_address
                           : memcmp(port->place.gid, listener->gid, SUBNET_PREFIX_SIZE) == 0;

    if (1 + leads_there > way->merit) {
        way->merit = 1 + leads_there;
        way->port = port->number;
        snprintf(way->device, sizeof way->device, "%s", device);
    }
    return !leads_there;
}

static enum status find_way(const struct listener_address *listener, const char *device,
                            struct way *way, struct error *err)
{
    *way = (struct way){.listener = listener, .source = source_towards(&listener->place)};

    struct port_wish wish = {.device = device,
                             .address = way->source.ss_family ? &way->source : NULL};

    if (port_visit_all(&wish, consider, way, err) != STATUS_OK)
        return err->status;
    if (way->merit > 0)
        return STATUS_OK;
    if (way->problem.status != STATUS_OK)
        return FAIL(err, STATUS_UNSUPPORTED, "%s", way->problem.text);
    return FAIL(err, STATUS_UNSUPPORTED, "the node is on %s, and no RDMA port of this host is",
                listener->place.gid_type == IBV_GID_TYPE_IB ? "InfiniBand" : "Ethernet");
}

static void take_answer(void *context, struct bytes datagram)
{
    struct visit *visit = context;

    if (!visit->answered)
        visit->answered =
            answer_decode(datagram, &visit->answer) && visit->answer.request_id == visit->id;
}

/* Sets visit->answered. STATUS_OK without it means that the time to ask again has come. */
static enum status await_answer(struct visit *visit, uint64_t patience_ns, struct error *err)
{
    struct ibv_comp_channel *events = visit->link->events;
    struct dial wait = visit->dial;
    struct ibv_cq *cq;
    void *context;

    wait.deadline_ns = MIN(wait.deadline_ns, clock_now_ns() + patience_ns);
    do {
        while (ibv_get_cq_event(events, &cq, &context) == 0)
            ibv_ack_cq_events(cq, 1);
        mailbox_arm(&visit->mailbox);
        mailbox_receive(&visit->mailbox, take_answer, visit);
        if (visit->answered)
            return STATUS_OK;
        if (visit->mailbox.failed)
            return FAIL(err, STATUS_UNAVAILABLE, "cannot send to the node over RDMA");
    } while (dial_wait(&wait, events->fd, POLLIN, err) == STATUS_OK);

    uint64_t now_ns = clock_now_ns();

    if (now_ns >= wait.deadline_ns && now_ns < visit->dial.deadline_ns)
        return STATUS_OK;
    return FAIL(err, STATUS_UNAVAILABLE,
                "the node does not answer over RDMA; it may be down, on another fabric, or unable "
                "to read the registry, which its log would say");
}

/* The registry may have been emptied meanwhile, or the node restarted behind another listener. */
static enum status look_again(struct visit *visit, struct error *err)
{
    struct node_record node;
    enum status status = registry_read_node(visit->registry, visit->node->name, &node, err);

    if (status == STATUS_OK && node.instance != visit->node->instance)
        return FAIL(err, STATUS_UNAVAILABLE, "the node has restarted");
    return registry_publish_client(visit->registry, visit->id, &visit->record, err);
}

static enum status ask_to_meet(struct visit *visit, struct error *err)
{
    enum status status = registry_publish_client(visit->registry, visit->id, &visit->record, err);
    uint64_t patience_ns = FIRST_REQUEST_NS;
    uint8_t buffer[MEETING_MAX_SIZE];

    if (status != STATUS_OK)
        return status;
    while (status == STATUS_OK && !visit->answered) {
        mailbox_send(&visit->mailbox, &visit->listener, meet_request_encode(buffer, visit->id));
        mailbox_flush(&visit->mailbox);
        status = await_answer(visit, patience_ns, err);
        if (status == STATUS_OK && !visit->answered && patience_ns == SLOWEST_REQUEST_NS)
            status = look_again(visit, err);
        patience_ns = MIN(2 * patience_ns, SLOWEST_REQUEST_NS);
    }
    registry_withdraw_client(visit->registry, visit->id);
    return status;
}

static enum status prepare(struct visit *visit, const struct way *way, struct error *err)
{
    struct verbs_link *link = visit->link;
    struct offer offer;

    if (!secret_random(&visit->id, sizeof visit->id))
        return FAIL(err, STATUS_SYSTEM, "the kernel gives no random bytes: %m");
    if (verbs_prepare(link, way->device, way->port, way->source.ss_family ? &way->source : NULL,
                      &offer, err) != STATUS_OK ||
        verbs_find_path(link, &way->listener->place, &way->listener->fabric, err) != STATUS_OK ||
        qp_open_address(link->pd, &link->path, &visit->listener.ah, err) != STATUS_OK)
        return err->status;

    struct mailbox_shape shape = {
        .sends = SENDS,
        .send_bytes = SEND_BYTES,
        .receives = RECEIVES,
        .receive_size = MEETING_MAX_SIZE,
        .port = way->port,
        .pkey_index = link->path.pkey_index,
        .events = link->events,
    };

    if (mailbox_open(&visit->mailbox, link->pd, &shape, err) != STATUS_OK)
        return err->status;
    offer.mailbox = visit->mailbox.name;
    visit->record.size = (uint16_t)offer_encode(visit->record.data, &offer).size;
    visit->listener.name = way->listener->mailbox;
    return STATUS_OK;
}

static enum status go(struct visit *visit, const struct way *way, struct error *err)
{
    enum status status = verbs_create(&visit->link, err);

    if (status != STATUS_OK)
        return status;
    status = prepare(visit, way, err);
    if (status == STATUS_OK)
        status = ask_to_meet(visit, err);
    mailbox_close(&visit->mailbox, false);
    if (visit->listener.ah)
        ibv_destroy_ah(visit->listener.ah);
    if (status == STATUS_OK)
        status = verbs_connect(visit->link, &visit->answer, err);
    if (status != STATUS_OK)
        verbs_close(&visit->link->link, false);
    return status;
}

/* Lists the ways, those that a route or a subnet vouches for if there are any. */
static enum status find_ways(const struct listener_addresses *listeners, const char *device,
                             struct way *ways, uint32_t *count, struct error *err)
{
    struct way way;

    *count = 0;
    error_set(err, STATUS_UNSUPPORTED, "the node publishes no RDMA device");
    for (uint32_t i = 0; i < listeners->count; i++) {
        if (find_way(&listeners->items[i], device, &way, err) != STATUS_OK)
            continue;
        if (*count > 0 && way.merit > ways[0].merit)
            *count = 0;
        if (*count == 0 || way.merit == ways[0].merit)
            ways[(*count)++] = way;
    }
    return *count > 0 ? STATUS_OK : err->status;
}

enum status verbs_dial_record(struct registry *registry, const struct node_record *record,
                              const struct dial *dial, struct link **link, struct error *err)
{
    struct way ways[MEETING_MAX_LISTENERS];
    struct listener_addresses listeners = {0};
    uint32_t count;

    if (record->rdma.size > 0 && !listener_addresses_decode(&record->rdma, &listeners))
        return FAIL(err, STATUS_UNSUPPORTED,
                    "the node's RDMA record is of a kind that this library does not know");

    enum status status = find_ways(&listeners, dial->rdma_device, ways, &count, err);

    for (uint32_t i = 0; i < count; i++) {
        struct visit visit = {
            .registry = registry, .node = record, .dial = dial_part(dial, count - i)};

        status = go(&visit, &ways[i], err);
        if (status == STATUS_OK) {
            *link = &visit.link->link;
            gid_format((*link)->address, visit.answer.place.gid);
        }
        if (status == STATUS_OK || visit.answered)
            break;
    }
    return status;
}
