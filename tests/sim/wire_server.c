/* The server's end of a simulated link. */
#include "daemon/bulk/carry.h"
#include "daemon/bulk/copy.h"
#include "daemon/link/in_process.h"
#include "tests/sim/wire.h"

static struct wire *wire_at(struct session *session)
{
    return CONTAINER_OF(session, struct wire, session);
}

static bool server_send_control(struct session *session, struct bytes message)
{
    wire_send_down(wire_at(session), PACKET_CONTROL_DOWN, message);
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
    wire_send_down(wire, PACKET_HANG_DOWN, bytes_of(NULL, 0));
}

static void server_destroy(struct session *session)
{
    struct wire *wire = wire_at(session);

    SIM_CHECK(list_is_empty(&wire->moves));
    wire->destroyed = true;
    wire_free_unused_rings(wire);
}

static void server_send_reply(struct lane *lane, struct bytes frame)
{
    struct wire *wire = wire_at(lane->session);

    wire_send_down(wire, wire->kind == WIRE_LOSSY ? PACKET_REPLY : PACKET_FRAME_DOWN, frame);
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
    wire_send_down(wire_at(lane->session), PACKET_WAKE_DOWN, bytes_of(NULL, 0));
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

const struct session_link *wire_server_end(enum wire_kind kind)
{
    static const struct session_link *const ends[] = {[WIRE_SHARED] = &shared_server,
                                                      [WIRE_LOSSY] = &lossy_server,
                                                      [WIRE_STREAM] = &stream_server};

    return ends[kind];
}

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

void wire_arrive_at_server(struct wire *wire, const struct packet *packet)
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
