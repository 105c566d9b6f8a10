/* The client's end of a simulated link. */
#include <stdlib.h>

#include "proto/wire/cluster.h"
#include "tests/sim/wire.h"

#define STILL_ARRIVING_NS (50 * NS_PER_MS)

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
    encode_bytes(&out, bytes.data, bytes.size);
    SIM_CHECK(!out.failed);
    send_up(link, PACKET_INBOX, encoded(&out));
    return 0;
}

/*
 * A little at a time, as from a socket. Bytes that arrived long ago are never held back, or a
 * client that had not polled for longer than its timeout would take that for a silent node.
 */
static size_t client_read_attached(struct link *link, const struct iovec *parts, size_t count)
{
    struct wire *wire = wire_of(link);
    size_t left = link->attached.size - link->attached.read;
    size_t size = sim_below(2) ? parts[0].iov_len : 1 + sim_below(parts[0].iov_len);

    SIM_CHECK(count > 0 && parts[0].iov_len <= left);
    wire->hesitates = !wire->hesitates && !wire->hung_up && sim_below(4) == 0 &&
                      sim.now_ns < wire->attached->due_ns + STILL_ARRIVING_NS;
    if (wire->hesitates) {
        wire_send_down(wire, PACKET_WAKE_DOWN, bytes_of(NULL, 0));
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
    wire_free_unused_rings(wire);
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

const struct link_ops *wire_client_end(enum wire_kind kind)
{
    static const struct link_ops *const ends[] = {[WIRE_SHARED] = &shared_client,
                                                  [WIRE_LOSSY] = &lossy_client,
                                                  [WIRE_STREAM] = &stream_client};

    return ends[kind];
}
