/* Meets a server through the registry: publishes our queue pairs, and asks its listener. */
#include <poll.h>

#include "client/lib/link/verbs/private.h"
#include "proto/link/verbs/gid.h"

enum { SENDS = 32, SEND_BYTES = 4096, RECEIVES = 8, MOST_ROUNDS = 8 };

#define FIRST_TURN_NS (200 * NS_PER_MS)
#define FIRST_REQUEST_NS (50 * NS_PER_MS)
#define SLOWEST_REQUEST_NS (800 * NS_PER_MS)

struct name_attempt {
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

static void take_answer(void *context, struct bytes datagram)
{
    struct name_attempt *attempt = context;

    if (!attempt->answered)
        attempt->answered =
            answer_decode(datagram, &attempt->answer) && attempt->answer.request_id == attempt->id;
}

/* Sets attempt->answered. STATUS_OK without it means that the time to ask again has come. */
static enum status await_answer(struct name_attempt *attempt, uint64_t patience_ns,
                                struct error *err)
{
    struct ibv_comp_channel *events = attempt->link->way.events;
    struct dial wait = attempt->dial;
    struct ibv_cq *cq;
    void *context;

    wait.deadline_ns = MIN(wait.deadline_ns, clock_now_ns() + patience_ns);
    do {
        while (ibv_get_cq_event(events, &cq, &context) == 0)
            ibv_ack_cq_events(cq, 1);
        mailbox_arm(&attempt->mailbox);
        mailbox_receive(&attempt->mailbox, take_answer, attempt);
        if (attempt->answered)
            return STATUS_OK;
        if (attempt->mailbox.failed)
            return FAIL(err, STATUS_UNAVAILABLE, "cannot send to the node over RDMA");
    } while (dial_wait(&wait, events->fd, POLLIN, err) == STATUS_OK);

    uint64_t now_ns = clock_now_ns();

    if (now_ns >= wait.deadline_ns && now_ns < attempt->dial.deadline_ns)
        return STATUS_OK;
    return FAIL(err, STATUS_UNAVAILABLE,
                "the node does not answer over RDMA; it may be down, on another fabric, or unable "
                "to read the registry, which its log would say");
}

/* The registry may have been emptied meanwhile, or the node restarted behind another listener. */
static enum status look_again(struct name_attempt *attempt, struct error *err)
{
    struct node_record node;
    enum status status = registry_read_node(attempt->registry, attempt->node->name, &node, err);

    if (status == STATUS_OK && node.instance != attempt->node->instance)
        return FAIL(err, STATUS_UNAVAILABLE, "the node has restarted");
    return registry_publish_client(attempt->registry, attempt->id, &attempt->record, err);
}

static enum status ask_to_meet(struct name_attempt *attempt, struct error *err)
{
    enum status status =
        registry_publish_client(attempt->registry, attempt->id, &attempt->record, err);
    uint64_t patience_ns = FIRST_REQUEST_NS;
    uint8_t buffer[MEETING_MAX_SIZE];

    if (status != STATUS_OK)
        return status;
    while (status == STATUS_OK && !attempt->answered) {
        mailbox_send(&attempt->mailbox, &attempt->listener,
                     meet_request_encode(buffer, attempt->id));
        mailbox_flush(&attempt->mailbox);
        status = await_answer(attempt, patience_ns, err);
        if (status == STATUS_OK && !attempt->answered && patience_ns == SLOWEST_REQUEST_NS)
            status = look_again(attempt, err);
        patience_ns = MIN(2 * patience_ns, SLOWEST_REQUEST_NS);
    }
    registry_withdraw_client(attempt->registry, attempt->id);
    return status;
}

static enum status prepare(struct name_attempt *attempt, const struct listener_address *listener,
                           const struct local_port *local, const struct pair *pair,
                           struct error *err)
{
    struct verbs_link *link = attempt->link;
    struct sockaddr_storage source = gid_to_address(local->gids[pair->gid]);
    struct offer offer;

    if (!secret_random(&attempt->id, sizeof attempt->id))
        return FAIL(err, STATUS_SYSTEM, "the kernel gives no random bytes: %m");
    if (verbs_prepare(link, local->device->context->device->name, local->number, &source, &offer,
                      err) != STATUS_OK ||
        port_pair_finish(&link->met, &listener->place, &listener->fabric, err) != STATUS_OK ||
        qp_open_address(link->way.pd, &link->met.path, &attempt->listener.ah, err) != STATUS_OK)
        return err->status;

    struct mailbox_shape shape = {
        .sends = SENDS,
        .send_bytes = SEND_BYTES,
        .receives = RECEIVES,
        .receive_size = MEETING_MAX_SIZE,
        .port = local->number,
        .pkey_index = link->met.path.pkey_index,
        .events = link->way.events,
    };

    if (mailbox_open(&attempt->mailbox, link->way.pd, &shape, err) != STATUS_OK)
        return err->status;
    offer.mailbox = attempt->mailbox.name;
    attempt->record.size = (uint16_t)offer_encode(attempt->record.data, &offer).size;
    attempt->listener.name = listener->mailbox;
    return STATUS_OK;
}

/* The node's listeners, and the pairs that they make with our ports. */
struct search {
    struct listener_addresses listeners;
    struct pairs pairs;
};

static enum status try_pair(struct name_attempt *attempt, struct search *search,
                            struct pair_index index, struct error *err)
{
    enum status status = verbs_create(&attempt->link, err);

    if (status != STATUS_OK)
        return status;
    status = prepare(attempt, &search->listeners.items[index.remote],
                     &search->pairs.locals[index.local], pair_at(&search->pairs, index), err);
    if (status == STATUS_OK)
        status = ask_to_meet(attempt, err);
    mailbox_close(&attempt->mailbox, false);
    if (attempt->listener.ah)
        ibv_destroy_ah(attempt->listener.ah);
    if (status == STATUS_OK)
        status = verbs_connect(attempt->link, &attempt->answer, err);
    if (status != STATUS_OK)
        verbs_close(&attempt->link->link, false);
    return status;
}

static enum status find_pairs(struct search *search, const char *devices, uint32_t *count,
                              struct error *err)
{
    const struct listener_addresses *listeners = &search->listeners;
    struct offered_ports offered = {.count = listeners->count};
    struct error problem = {.status = STATUS_OK};

    if (listeners->count == 0)
        return FAIL(err, STATUS_UNSUPPORTED, "the node publishes no RDMA device");
    if (local_ports_survey(&search->pairs, devices, &problem, err) != STATUS_OK)
        return err->status;
    for (uint8_t i = 0; i < listeners->count; i++)
        offered.items[i] = (struct offered_port){.index = i, .place = listeners->items[i].place};
    remote_ports_take(&search->pairs, &offered);
    *count = pairs_rate(&search->pairs);
    if (*count > 0)
        return STATUS_OK;
    if (problem.status != STATUS_OK)
        return FAIL(err, STATUS_UNSUPPORTED, "%s", problem.text);
    return FAIL(err, STATUS_UNSUPPORTED,
                "the node is on %s, and no RDMA port of this host is, with its kind of address",
                listeners->items[0].place.gid_type == IBV_GID_TYPE_IB ? "InfiniBand" : "Ethernet");
}

/*
 * Gives each pair a turn, beginning at a listener that is chosen by chance. Those that were only
 * silent get twice the time in each later round. A pair's retry_ns holds its next round.
 */
static enum status try_pairs(const struct name_attempt *plan, struct search *search, uint32_t left,
                             struct link **link, struct error *err)
{
    uint32_t favoured = search->pairs.seed / PAIRS_MOST_LOCAL % search->listeners.count;
    struct pair_index index;
    uint64_t round = 0;

    do {
        while (!pairs_next(&search->pairs, (struct pair_cover){0}, favoured, round, &index))
            round++;
        struct name_attempt attempt = *plan;
        if (left > 1)
            attempt.dial.deadline_ns =
                MIN(attempt.dial.deadline_ns,
                    clock_now_ns() + (FIRST_TURN_NS << MIN(round, MOST_ROUNDS)));
        if (try_pair(&attempt, search, index, err) == STATUS_OK) {
            *link = &attempt.link->link;
            gid_format((*link)->address, attempt.answer.place.gid);
            return STATUS_OK;
        }
        bool silent = clock_now_ns() >= attempt.dial.deadline_ns;
        pair_at(&search->pairs, index)->retry_ns = silent ? round + 1 : NEVER;
        left = attempt.answered ? 0 : left - !silent;
    } while (left > 0 && clock_now_ns() < plan->dial.deadline_ns);
    return err->status;
}

enum status verbs_dial_record(struct registry *registry, const struct node_record *record,
                              const struct dial *dial, struct link **link, struct error *err)
{
    struct name_attempt plan = {.registry = registry, .node = record, .dial = *dial};
    struct search search = {0};
    uint32_t count = 0;

    if (record->rdma.size > 0 && !listener_addresses_decode(&record->rdma, &search.listeners))
        return FAIL(err, STATUS_UNSUPPORTED,
                    "the node's RDMA record is of a kind that this library does not know");

    enum status status = find_pairs(&search, dial->rdma_device, &count, err);
    if (status == STATUS_OK)
        status = try_pairs(&plan, &search, count, link, err);
    if (status == STATUS_OK)
        local_ports_hand_over(&search.pairs, &verbs_link_of(*link)->pairs);
    local_ports_release(&search.pairs);
    return status;
}
