#include <stdio.h>
#include <stdlib.h>

#include "daemon/bulk/carry.h"
#include "daemon/bulk/copy.h"
#include "daemon/link/in_process.h"
#include "proto/wire/cluster.h"
#include "tests/sim/sim.h"

enum { MOST_SHARES = 8 };

struct wire {
    struct wire *next;
    struct sim_node *node;
    enum wire_kind kind;
    struct route routes[2]; /* down, then up */

    struct session session;
    bool serving; /* the session has started and not ended */
    bool destroyed;
    bool cut;
    struct list moves;
    struct rings server_rings[SIM_WORKERS];
    void *memory[2 * SIM_WORKERS];

    struct link link;
    bool *news; /* set when the client's descriptor would turn readable; NULL once it has closed */
    bool muted; /* its client's node has died */
    bool hung_up;
    bool probed;
    bool revoked;
    struct packet *inbox;
    struct packet *lent;     /* the control message that the library is reading */
    struct packet *attached; /* the frame whose values it is reading */
    bool hesitates;          /* to give more of them, as if they had not arrived */
    struct ring replies[SIM_WORKERS];
    const uint32_t *done[SIM_WORKERS];
    struct region shares[MOST_SHARES];
};

static struct wire *wires;

/* Nodes dial each other many times in a seed, and rings are large. */
static void free_unused_rings(struct wire *wire)
{
    for (size_t i = 0; i < COUNT_OF(wire->memory) && wire->destroyed && !wire->news; i++) {
        free(wire->memory[i]);
        wire->memory[i] = NULL;
    }
}

/* ---- The server's end ---- */

static struct wire *wire_at(struct session *session)
{
    return CONTAINER_OF(session, struct wire, session);
}

static void send_down(struct wire *wire, enum packet_kind kind, struct bytes data)
{
    if (!wire->cut)
        network_send(wire, kind, data);
}

static bool server_send_control(struct session *session, struct bytes message)
{
    send_down(wire_at(session), PACKET_CONTROL_DOWN, message);
    return true;
}

static void server_open_lane(struct session *session, struct lane *lane)
{
    static const struct error refusal = {STATUS_NO_MEMORY, "no memory for a lane"};
    struct wire *wire = wire_at(session);

    wire->memory[lane->index] = rings_allocate(&lane->rings);
    if (wire->kind == WIRE_LOSSY)
        lane->rings.signals = NULL;
    wire->server_rings[lane->index] = lane->rings;
    session_lane_ready(session, lane, wire->memory[lane->index] ? NULL : &refusal);
}

static void end_move(struct move *move, enum status status)
{
    list_remove(&move->queued);
    move_finish(move, status);
}

static void server_stop_session(struct session *session)
{
    struct wire *wire = wire_at(session);

    wire->serving = false;
    LIST_EACH (node, &wire->moves)
        end_move(CONTAINER_OF(node, struct move, queued), STATUS_TRANSFER_FAILED);
    send_down(wire, PACKET_HANG_DOWN, bytes_of(NULL, 0));
}

static void server_destroy(struct session *session)
{
    struct wire *wire = wire_at(session);

    SIM_CHECK(list_is_empty(&wire->moves));
    wire->destroyed = true;
    free_unused_rings(wire);
}

static void server_send_reply(struct lane *lane, struct bytes frame)
{
    struct wire *wire = wire_at(lane->session);

    send_down(wire, wire->kind == WIRE_LOSSY ? PACKET_REPLY : PACKET_FRAME_DOWN, frame);
}

static void gather(void *encoder, struct bytes bytes)
{
    encode_bytes(encoder, bytes.data, bytes.size);
}

static void server_stream_reply(struct lane *lane, struct bytes frame)
{
    static uint8_t packet[WIRE_MAX_FRAME + CARRY_FRAME_ATTACHED + WIRE_MAX_ATTACHED];
    struct encoder out = {.data = packet, .capacity = sizeof packet};
    uint32_t seq = frame_read_header(frame.data).seq;
    uint32_t attached = carry_size_of(&lane->holder, seq);

    gather(&out, frame);
    carry_take(&lane->holder, seq, gather, &out);
    SIM_CHECK(!out.failed && out.size == frame.size + attached);
    server_send_reply(lane, encoded(&out));
    sim.tallies.attached_gets += attached > 0;
    if (carry_give_back(&lane->holder) && wire_at(lane->session)->serving)
        lane_wake(lane);
}

static void server_wake_client(struct lane *lane)
{
    send_down(wire_at(lane->session), PACKET_WAKE_DOWN, bytes_of(NULL, 0));
}

static enum status borrow(struct holder *holder, const struct piece *piece, struct region *memory)
{
    struct lane *lane = lane_of(holder);
    struct wire *wire = wire_at(lane->session);

    if (wire->revoked)
        return STATUS_TRANSFER_FAILED;
    if (sim_chance(sim.faults.move)) {
        sim.tallies.failed_moves++;
        return STATUS_TRANSFER_FAILED;
    }
    SIM_CHECK(piece->key < MOST_SHARES &&
              region_holds(&wire->shares[piece->key], piece->address, piece->size));
    *memory = (struct region){.address = piece->address, .size = piece->size, .fd = -1};
    return STATUS_OK;
}

static void server_start_move(struct move *move)
{
    struct wire *wire = wire_at(lane_of_move(move)->session);

    if (!wire->serving) {
        move_finish(move, STATUS_TRANSFER_FAILED);
        return;
    }
    list_append(&wire->moves, &move->queued);
    network_send(wire, PACKET_MOVE, bytes_of(NULL, 0));
}

/* As a NIC would: a little at a time, while the worker goes on. */
static void step_move(struct wire *wire)
{
    struct move *move = LIST_FIRST_OF(&wire->moves, struct move, queued);
    struct stretch next = move_next(move, 1 + (uint32_t)sim_below(move->size));
    struct region theirs;
    enum status status = borrow(move->holder, &next.remote, &theirs);

    if (status == STATUS_OK) {
        uint8_t *ends[] = {pointer_to(next.local.address), pointer_to(theirs.address)};
        memcpy(ends[move->to_client], ends[!move->to_client], next.local.size);
        move_advance(move, next.local.size);
    }
    if (status != STATUS_OK || move->done == move->size)
        end_move(move, status);
    else
        network_send(wire, PACKET_MOVE, bytes_of(NULL, 0));
}

static const struct session_link lossy_server = {
    .transport = TRANSPORT_RDMA,
    .lossy = true,
    .park_ns = 2 * NS_PER_MS,
    .send_control = server_send_control,
    .open_lane = server_open_lane,
    .stop = server_stop_session,
    .destroy = server_destroy,
    .send_reply = server_send_reply,
    .bulk.start_move = server_start_move,
};

static const struct session_link stream_server = {
    .transport = TRANSPORT_TCP,
    .attaches = true,
    .park_ns = 1,
    .send_control = server_send_control,
    .open_lane = server_open_lane,
    .stop = server_stop_session,
    .destroy = server_destroy,
    .send_reply = server_stream_reply,
    .bulk.start_move = server_start_move,
};

static const struct session_link shared_server = {
    .transport = TRANSPORT_SHM,
    .park_ns = 100 * NS_PER_US,
    .send_control = server_send_control,
    .open_lane = server_open_lane,
    .stop = server_stop_session,
    .destroy = server_destroy,
    .wake_client = server_wake_client,
    .bulk.start_move = copy_start,
    .bulk.borrow = borrow,
};

static void land_write(struct wire *wire, const struct packet *packet)
{
    struct frame_header header = frame_read_header(packet->data);
    uint8_t *slot = ring_slot(&wire->server_rings[header.worker].requests, header.seq);

    for (size_t at = 0; at < packet->size; at += 8)
        if (packet->words >> (at / 8 % 64) & 1)
            memcpy(slot + at, packet->data + at, MIN(packet->size - at, 8));
    threads_poke_worker(wire->node, header.worker, false);
}

static void take_streamed_frame(struct wire *wire, const struct packet *packet)
{
    struct frame_header header = frame_read_header(packet->data);
    struct lane *lane = wire->session.lanes[header.worker];

    if (header.kind != FRAME_WAKE)
        memcpy(ring_slot(&lane->rings.requests, header.seq), packet->data, packet->size);
    in_process_acknowledge(lane, header.ack);
}

static void fill_inbox(struct wire *wire, const struct packet *packet)
{
    uint32_t size = (uint32_t)(packet->size - sizeof(uint32_t));
    uint8_t *to = session_inbox_at(&wire->session, load_u32(packet->data), size);

    SIM_CHECK(to != NULL);
    memcpy(to, packet->data + sizeof(uint32_t), size);
    sim.tallies.attached_puts++;
}

static void arrive_at_server(struct wire *wire, const struct packet *packet)
{
    struct frame_header header;

    sim.running = wire->node;
    switch (packet->kind) {
    case PACKET_CONTROL_UP:
        session_receive(&wire->session, bytes_of(packet->data, packet->size));
        break;
    case PACKET_HANG_UP:
        session_end(&wire->session, "it hung up");
        break;
    case PACKET_WAKE_UP:
        lane_wake(wire->session.lanes[packet->data[FRAME_AT_WORKER]]);
        break;
    case PACKET_NUDGE:
        header = frame_read_header(packet->data);
        lane_take_nudge(wire->node->server->workers[header.worker], &header);
        threads_poke_worker(wire->node, header.worker, true);
        break;
    case PACKET_FRAME_UP:
        take_streamed_frame(wire, packet);
        break;
    case PACKET_INBOX:
        fill_inbox(wire, packet);
        break;
    case PACKET_WRITE:
        land_write(wire, packet);
        break;
    default:
        if (!list_is_empty(&wire->moves))
            step_move(wire);
    }
}

/* ---- The client's end ---- */

static struct wire *wire_of(struct link *link)
{
    return CONTAINER_OF(link, struct wire, link);
}

static void send_up(struct link *link, enum packet_kind kind, struct bytes data)
{
    if (!wire_of(link)->muted)
        network_send(wire_of(link), kind, data);
}

static enum status client_send_control(struct link *link, struct bytes message, struct error *err)
{
    (void)err;
    send_up(link, PACKET_CONTROL_UP, message);
    return STATUS_OK;
}

static struct packet *take_from_inbox(struct wire *wire, enum packet_kind kind)
{
    for (struct packet **at = &wire->inbox, *packet; (packet = *at); at = &packet->next) {
        if (packet->kind == kind) {
            *at = packet->next;
            return packet;
        }
    }
    return NULL;
}

static enum status client_receive_control(struct link *link, struct bytes *message,
                                          struct error *err)
{
    struct wire *wire = wire_of(link);

    free(wire->lent);
    wire->lent = take_from_inbox(wire, PACKET_CONTROL_DOWN);
    if (wire->lent)
        *message = bytes_of(wire->lent->data, wire->lent->size);
    else if (wire->hung_up || (wire->probed && !wire->serving))
        return FAIL(err, STATUS_UNAVAILABLE, "the connection was lost");
    return wire->lent ? STATUS_OK : STATUS_AGAIN;
}

static enum status client_open_lane(struct link *link, const struct lane_grant *grant,
                                    const uint32_t *done, struct rings *rings, struct error *err)
{
    struct wire *wire = wire_of(link);

    if (wire->kind == WIRE_SHARED)
        *rings = wire->server_rings[grant->worker];
    else if (!(wire->memory[SIM_WORKERS + grant->worker] = rings_allocate(rings)))
        return FAIL(err, STATUS_NO_MEMORY, "no memory for a lane");
    wire->replies[grant->worker] = rings->replies;
    wire->done[grant->worker] = done;
    return STATUS_OK;
}

static void count_doubt(struct bytes frame)
{
    struct wire_op op;
    struct bytes ops = bytes_of(frame.data + FRAME_HEADER_SIZE, frame.size - FRAME_HEADER_SIZE);

    sim.tallies.doubts += op_decode(ops, &op) > 0 && op.code == OP_DOUBT;
}

static void client_send_frame(struct link *link, uint32_t worker, struct bytes frame)
{
    SIM_CHECK(frame.data[FRAME_AT_WORKER] == worker && frame.size <= sim.frame_size);
    count_doubt(frame);
    send_up(link, link->ops->lossy ? PACKET_WRITE : PACKET_FRAME_UP, frame);
}

static void client_send_nudge(struct link *link, const struct frame_header *nudge)
{
    static const enum packet_kind kinds[] = {[WIRE_SHARED] = PACKET_WAKE_UP,
                                             [WIRE_LOSSY] = PACKET_NUDGE,
                                             [WIRE_STREAM] = PACKET_FRAME_UP};
    uint8_t frame[FRAME_HEADER_SIZE];

    frame_write_header(frame, nudge);
    send_up(link, kinds[wire_of(link)->kind], bytes_of(frame, sizeof frame));
}

static enum status client_flush(struct link *link, struct error *err)
{
    (void)link;
    (void)err;
    return STATUS_OK;
}

static enum status client_receive(struct link *link, bool thorough, struct error *err)
{
    struct wire *wire = wire_of(link);

    enum packet_kind kind = link->ops->lossy ? PACKET_REPLY : PACKET_FRAME_DOWN;

    (void)err;
    for (struct packet *packet;
         link->attached.size == 0 && (packet = take_from_inbox(wire, kind));) {
        struct frame_header header = frame_read_header(packet->data);

        ring_deliver(&wire->replies[header.worker], *wire->done[header.worker],
                     bytes_of(packet->data, header.size));
        link->attached = (struct link_attached){header.worker, header.seq,
                                                (uint32_t)(packet->size - header.size), 0};
        free(wire->attached);
        wire->attached = packet;
    }
    if (thorough)
        *wire->news = false;
    return STATUS_OK;
}

static uint64_t client_attach(struct link *link, uint32_t offset, struct bytes bytes)
{
    static uint8_t packet[sizeof offset + WIRE_MAX_ATTACHED];
    struct encoder out = {.data = packet, .capacity = sizeof packet};

    encode_u32(&out, offset);
    gather(&out, bytes);
    SIM_CHECK(!out.failed);
    send_up(link, PACKET_INBOX, encoded(&out));
    return 0;
}

/* A little at a time, as from a socket. */
static size_t client_read_attached(struct link *link, const struct iovec *parts, size_t count)
{
    struct wire *wire = wire_of(link);
    size_t left = link->attached.size - link->attached.read;
    size_t size = sim_below(2) ? parts[0].iov_len : 1 + sim_below(parts[0].iov_len);

    SIM_CHECK(count > 0 && parts[0].iov_len <= left);
    wire->hesitates = !wire->hesitates && !wire->hung_up && sim_below(4) == 0;
    if (wire->hesitates) {
        send_down(wire, PACKET_WAKE_DOWN, bytes_of(NULL, 0));
        return 0;
    }
    memcpy(parts[0].iov_base, wire->attached->data + wire->attached->size - left, size);
    return size;
}

static void client_probe(struct link *link)
{
    wire_of(link)->probed = true;
}

static enum status client_share(struct link *link, const struct region *region, struct share *share,
                                struct error *err)
{
    struct wire *wire = wire_of(link);

    if (sim_chance(sim.faults.move))
        return FAIL(err, STATUS_LIMIT, "cannot lock the memory");
    for (uint32_t key = 0; key < MOST_SHARES; key++) {
        if (wire->shares[key].size == 0) {
            wire->shares[key] = *region;
            *share = (struct share){.address = region->address, .key = key};
            return STATUS_OK;
        }
    }
    sim_fail("shares have leaked");
}

static enum status client_unshare(struct link *link, struct share *share)
{
    wire_of(link)->shares[share->key].size = 0;
    return STATUS_OK;
}

static bool client_revoke(struct link *link)
{
    wire_of(link)->revoked = true;
    return true;
}

static void client_close(struct link *link, bool forked)
{
    struct wire *wire = wire_of(link);

    SIM_CHECK(!forked && wire->news);
    for (int key = 0; key < MOST_SHARES; key++)
        SIM_CHECK(wire->shares[key].size == 0);
    wire->news = NULL;
    wire->revoked = true;
    network_send(wire, PACKET_HANG_UP, bytes_of(NULL, 0));
    free_unused_rings(wire);
}

#define CLIENT_OPS                                                                                 \
    .send_control = client_send_control, .receive_control = client_receive_control,                \
    .open_lane = client_open_lane, .send_nudge = client_send_nudge, .flush = client_flush,         \
    .receive = client_receive, .share = client_share, .unshare = client_unshare,                   \
    .revoke = client_revoke, .close = client_close

static const struct link_ops lossy_client = {CLIENT_OPS, .transport = TRANSPORT_RDMA, .lossy = true,
                                             .send_frame = client_send_frame,
                                             .probe = client_probe};
static const struct link_ops stream_client = {CLIENT_OPS,
                                              .transport = TRANSPORT_TCP,
                                              .send_frame = client_send_frame,
                                              .probe = client_probe,
                                              .attach = client_attach,
                                              .read_attached = client_read_attached};
static const struct link_ops shared_client = {CLIENT_OPS, .transport = TRANSPORT_SHM};

/* ---- Both ---- */

void wire_take_packet(struct packet *packet)
{
    struct wire *wire = packet->wire;
    enum packet_kind kind = packet->kind;
    bool down = packet_goes_down(kind);

    threads_stir(wire->routes[!down].to);
    if (!down && wire->serving)
        arrive_at_server(wire, packet);
    if (down && wire->news) {
        *wire->news = true;
        wire->hung_up |= kind == PACKET_HANG_DOWN;
    }
    if (!wire->news || !down || kind == PACKET_HANG_DOWN || kind == PACKET_WAKE_DOWN) {
        free(packet);
        return;
    }
    struct packet **last = &wire->inbox;
    while (*last)
        last = &(*last)->next;
    packet->next = NULL;
    *last = packet;
}

struct route *wire_route(struct wire *wire, bool up)
{
    return &wire->routes[up];
}

enum status wire_dial(struct sim_node *node, enum wire_kind kind, struct caller *caller,
                      struct link **link, struct error *err)
{
    static const struct session_link *const servers[] = {&shared_server, &lossy_server,
                                                         &stream_server};
    static const struct link_ops *const clients[] = {&shared_client, &lossy_client, &stream_client};
    struct sim_node *running = sim.running;

    if (!node->server)
        return FAIL(err, STATUS_UNAVAILABLE, "nothing listens");

    struct wire *wire = sim_alloc(sizeof *wire);
    struct session_config config = {.link = servers[kind],
                                    .owner = &node->server->control,
                                    .frame_size = sim.frame_size,
                                    .peer = "a client"};
    *wire = (struct wire){.next = wires};
    wires = wire;
    wire->node = sim.running = node;
    wire->kind = kind;
    threads_stir(node_index(node));
    wire->routes[0] = (struct route){
        .from = node_index(node), .to = caller->party, .blockable = kind != WIRE_SHARED};
    wire->routes[1] = (struct route){
        .from = caller->party, .to = node_index(node), .blockable = kind != WIRE_SHARED};
    list_init(&wire->moves);
    enum status status = session_start(&wire->session, node->server, &config, err);
    sim.running = running;
    if (status != STATUS_OK)
        return status;
    wire->serving = true;
    wire->news = &caller->news;
    wire->link = (struct link){
        .ops = clients[kind], .fd = -1, .reply_bytes = WIRE_MIN_REPLY_RING << sim_below(3)};
    *link = &wire->link;
    return STATUS_OK;
}

void wires_hold(uint32_t party, bool all, uint64_t until_ns)
{
    sim_trace("wires from %u are held for %lu ms", party, (until_ns - sim.now_ns) / NS_PER_MS);
    sim.troubled_until_ns = MAX(sim.troubled_until_ns, until_ns);
    for (struct wire *wire = wires; wire; wire = wire->next) {
        struct route *up = &wire->routes[1];

        if (wire->news && up->from == party && up->blockable && (all || sim_below(2)))
            up->held_until_ns = MAX(up->held_until_ns, until_ns);
    }
}

void wires_reset_held(void)
{
    sim_trace("the held wires are reset");
    for (struct wire *wire = wires; wire; wire = wire->next) {
        if (wire->news && wire->routes[1].held_until_ns > sim.now_ns) {
            send_down(wire, PACKET_HANG_DOWN, bytes_of(NULL, 0));
            wire->cut = true;
        }
    }
}

void wires_cut(const struct sim_node *node)
{
    for (struct wire *wire = wires; wire; wire = wire->next) {
        wire->muted |= wire->routes[1].from == node_index(node);
        if (wire->node != node)
            continue;
        /* A host on a fabric can vanish without a word. */
        if (wire->serving && (wire->kind == WIRE_SHARED || sim_below(2)))
            send_down(wire, PACKET_HANG_DOWN, bytes_of(NULL, 0));
        wire->cut = true;
    }
}

void wires_free(void)
{
    for (struct wire *wire; (wire = wires); free(wire)) {
        wires = wire->next;
        SIM_CHECK(!wire->serving && !wire->news);
        for (struct packet *packet; (packet = wire->inbox); free(packet))
            wire->inbox = packet->next;
        for (size_t i = 0; i < COUNT_OF(wire->memory); i++)
            free(wire->memory[i]);
        free(wire->lent);
        free(wire->attached);
    }
}
