/*
 * A client's handshake and frames, through the real server: over TCP's own code, or into the rings
 * of a link like shared memory or RDMA. Every reply is well formed, nobody gets a lane without the
 * secret, and the session leaves nothing behind. If the first part has any bytes, the server is in
 * a managed cluster, and the client may speak as another member.
 */
#include <stdlib.h>
#include <unistd.h>

#include "daemon/bulk/copy.h"
#include "daemon/link/in_process.h"
#include "daemon/link/tcp/session.h"
#include "proto/link/stream.h"
#include "tests/fuzz/fuzz.h"
#include "tests/fuzz/still_agent.h"
#include "tests/fuzz/still_server.h"

/* The first part's tag. */
enum {
    OVER_TCP = 1 << 0,
    LOSSY = 1 << 1,
    SMALL_FRAMES = 1 << 2,
    TWO_WORKERS = 1 << 3,
    EVICTS = 1 << 4,
    UNGREETED = 1 << 5,
    GUARDED = 1 << 6,
    DEAF = 1 << 7 /* acknowledges only at a STEP_NUDGE */
};

/* The other parts' tags. STEP_BARE's bytes are a frame's header too. */
enum { STEP_WHOLE, STEP_PART, STEP_CONTROL, STEP_BARE, STEP_NUDGE, STEP_PUSH, STEP_WAIT, STEPS };

enum { BUFFER_SIZE = 64 << 10 };

/* Among the bytes of a STEP_PUSH, a key that sends them to the inbox instead. */
enum { INBOX_KEY = 7 };

static struct client {
    uint8_t options;
    struct server *server;
    struct session session; /* unless over TCP */
    bool ended;
    int fd;
    uint32_t sent;
    uint32_t received;
    uint32_t acked;
    size_t group_size;
    size_t attached; /* the bytes that the last group's replies announce */
} client;

static uint8_t buffer[BUFFER_SIZE];

static void check_reply_frame(struct bytes frame)
{
    static uint8_t group[RING_COLLECT_SIZE];
    struct frame_header header = frame_read_header(frame.data);
    struct wire_reply reply;

    CHECK(header.size == frame.size && header.session == STILL_SESSION_ID);
    CHECK(header.worker > 0 || !seq_after(header.seq, client.received + 1));
    if (header.worker > 0 || header.seq != client.received + 1)
        return;
    client.received++;
    CHECK(client.group_size + frame.size <= sizeof group);
    memcpy(group + client.group_size, frame.data + FRAME_HEADER_SIZE,
           frame.size - FRAME_HEADER_SIZE);
    client.group_size += frame.size - FRAME_HEADER_SIZE;
    if (header.kind == FRAME_PART)
        return;
    client.attached = 0;
    for (size_t at = 0, size; at < client.group_size; at += size) {
        size = reply_decode(bytes_of(group + at, client.group_size - at), &reply);
        CHECK(size > 0 && reply.status == group[at]);
        CHECK(size <= WIRE_MAX_REPLY - WIRE_MAX_INLINE + WIRE_MAX_IN_FRAMES);
        client.attached += reply.fields & REPLY_ATTACHED ? reply.size : 0;
    }
    client.group_size = 0;
    CHECK(client.attached == (client.options & OVER_TCP ? load_u32(frame.data) : 0));
}

static bool check_control(struct session *session, struct bytes bytes)
{
    struct control message;

    (void)session;
    CHECK(control_decode(bytes, &message));
    CHECK(!(client.options & GUARDED) || message.type == CONTROL_CHALLENGE ||
          message.type == CONTROL_REFUSAL);
    return true;
}

/* ---- A link with rings ---- */

static void stop(struct session *session)
{
    (void)session;
    client.ended = true;
}

static void send_reply(struct lane *lane, struct bytes frame)
{
    CHECK(frame.size <= lane->session->frame_size);
    check_reply_frame(frame);
}

static enum status borrow(struct holder *holder, const struct piece *piece, struct region *memory)
{
    (void)holder;
    CHECK(piece->size > 0 && piece->size <= WIRE_MAX_MOVE);
    if (piece->address > BUFFER_SIZE || piece->size > BUFFER_SIZE - piece->address)
        return STATUS_TRANSFER_FAILED;
    *memory = (struct region){.address = address_of(buffer + piece->address), .size = piece->size};
    return STATUS_OK;
}

#define RING_LINK                                                                                  \
    .park_ns = IN_PROCESS_PARK_NS, .send_control = check_control,                                  \
    .open_lane = in_process_open_lane, .stop = stop, .destroy = in_process_free_lanes,             \
    .send_reply = send_reply, .bulk.start_move = copy_start, .bulk.borrow = borrow

static const struct session_link shared_link = {RING_LINK, .transport = TRANSPORT_SHM};
static const struct session_link lossy_link = {RING_LINK, .transport = TRANSPORT_RDMA,
                                               .lossy = true};

static void write_into_ring(struct lane *lane, struct bytes frame)
{
    const struct ring *ring = &lane->rings.requests;
    uint8_t *slot = ring_slot(ring, client.sent);

    copy_small(slot, frame.data, MIN(frame.size, ring->frame_size));
    ring_publish(ring, client.sent);
    size_t size = load_u16(slot + FRAME_AT_SIZE);
    if (size >= FRAME_HEADER_SIZE && size <= ring->frame_size)
        store_u32(slot + FRAME_AT_CHECKSUM, frame_checksum(slot, size));
    in_process_acknowledge(lane, client.acked);
}

/* ---- TCP ---- */

static struct stream stream;
static size_t pushed; /* the bytes that still follow a frame */

static enum status read_frame(void)
{
    struct bytes frame;
    struct error err;
    size_t got;
    struct iovec part = {buffer, MIN(pushed, sizeof buffer)};
    enum status status = pushed > 0 ? stream_read(&stream, &part, 1, &got, &err)
                                    : stream_next(&stream, &frame, &err);

    if (status != STATUS_OK)
        return status;
    if (pushed > 0) {
        pushed -= got;
        return STATUS_OK;
    }
    struct bytes payload = bytes_of(frame.data + FRAME_HEADER_SIZE, frame.size - FRAME_HEADER_SIZE);
    uint8_t kind = frame.data[FRAME_AT_KIND];
    if (kind == FRAME_CONTROL)
        check_control(NULL, payload);
    else if (kind == FRAME_PUSH)
        pushed = piece_decode(payload.data).size;
    else if (kind != FRAME_PULL)
        check_reply_frame(frame);
    pushed += load_u32(frame.data + FRAME_AT_ATTACHED);
    return STATUS_OK;
}

static void drain(void)
{
    enum status status;

    stream.drained = false;
    while ((status = read_frame()) == STATUS_OK)
        continue;
    CHECK(status == STATUS_AGAIN || status == STATUS_UNAVAILABLE);
}

/* ---- Both ---- */

static void deliver(uint8_t kind, struct bytes frame)
{
    if (client.options & OVER_TCP) {
        still_send(client.server, client.fd, frame, drain);
        return;
    }
    struct lane *lane = client.ended ? NULL : client.session.lanes[0];
    if (kind == FRAME_CONTROL && !client.ended) {
        session_receive(&client.session,
                        bytes_of(frame.data + FRAME_HEADER_SIZE, frame.size - FRAME_HEADER_SIZE));
    } else if (lane && kind <= FRAME_PART) {
        write_into_ring(lane, frame);
    } else if (lane && kind < FRAME_PUSH) {
        struct frame_header nudge = frame_read_header(frame.data);
        in_process_acknowledge(lane, client.acked);
        lane_take_nudge(lane->worker, &nudge);
    }
    still_run(client.server);
}

static void send_frame(uint8_t kind, struct bytes payload)
{
    uint8_t frame[WIRE_MAX_FRAME];
    size_t size = MIN(FRAME_HEADER_SIZE + payload.size, sizeof frame);

    client.sent += kind <= FRAME_PART;
    frame_write_header(frame, &(struct frame_header){client.sent, client.acked, (uint16_t)size,
                                                     kind, 0, STILL_SESSION_ID});
    copy_small(frame + FRAME_HEADER_SIZE, payload.data, size - FRAME_HEADER_SIZE);
    deliver(kind, bytes_of(frame, size));
}

static void check_operations(struct bytes rest)
{
    struct wire_op op;

    for (size_t size; (size = op_decode(rest, &op)) > 0;
         rest = bytes_of(rest.data + size, rest.size - size)) {
        CHECK(size <= rest.size && size == op_size(&op));
        uint8_t *again = malloc(size);
        op_encode(again, &op);
        CHECK(memcmp(again, rest.data, size) == 0);
        free(again);
    }
}

static void take_step(int step, struct bytes bytes)
{
    if (!(client.options & DEAF) || step == STEP_NUDGE)
        client.acked = client.received;
    if (step == STEP_WHOLE || step == STEP_PART) {
        check_operations(bytes);
        send_frame(step == STEP_WHOLE ? FRAME_WHOLE : FRAME_PART, bytes);
    } else if (step == STEP_CONTROL) {
        send_frame(FRAME_CONTROL, bytes);
    } else if (step == STEP_BARE) {
        client.sent++;
        deliver(FRAME_WHOLE, bytes);
    } else if (step == STEP_NUDGE) {
        send_frame(bytes.size > 0 ? FRAME_RESEND : FRAME_WAKE, bytes_of(NULL, 0));
    } else if (step == STEP_PUSH) {
        bool to_inbox = bytes.size == PIECE_SIZE && piece_decode(bytes.data).key == INBOX_KEY;

        send_frame(to_inbox ? FRAME_INBOX : FRAME_PUSH, bytes);
        if (bytes.size == PIECE_SIZE)
            deliver(FRAME_PUSH, bytes_of(buffer, MIN(piece_decode(bytes.data).size, BUFFER_SIZE)));
    } else {
        still_pass(bytes.size > 0 ? (uint64_t)bytes.data[0] * bytes.data[0] : 1);
        still_run(client.server);
    }
}

static void greet(void (*say)(uint8_t tag, struct bytes message), uint8_t tag, bool carries)
{
    const struct control messages[] = {
        {.type = CONTROL_HELLO,
         .hello = {.least_version = 1,
                   .most_version = WIRE_VERSION,
                   .features = FEATURE_MANAGED | (carries ? FEATURE_CARRY : 0)}},
        {.type = CONTROL_PROOF},
        {.type = CONTROL_OPEN_LANE,
         .open_lane = {0, carries ? WIRE_ROOMY_REPLY_RING : WIRE_MIN_REPLY_RING}}};
    uint8_t out[WIRE_MAX_CONTROL];

    for (size_t i = 0; i < COUNT_OF(messages); i++)
        say(tag, control_encode(out, &messages[i]));
}

static void connect_client(void)
{
    struct session_config config = {.link = client.options & LOSSY ? &lossy_link : &shared_link,
                                    .owner = &client.server->control,
                                    .frame_size = client.options & SMALL_FRAMES ? WIRE_MIN_FRAME
                                                                                : WIRE_MAX_FRAME,
                                    .peer = "the fuzzer"};
    struct error err;
    int ends[2];

    if (!(client.options & OVER_TCP)) {
        CHECK(session_start(&client.session, client.server, &config, &err) == STATUS_OK);
        return;
    }
    CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0);
    client.fd = ends[0];
    stream = (struct stream){.fd = client.fd};
    pushed = 0;
    tcp_session_start(client.server->workers[0], NULL, ends[1], config.peer);
    still_run(client.server);
}

void fuzz_one(struct bytes input)
{
    static const struct secret secret = {.present = true};
    struct part part;

    fuzz_next_part(&input, &part);
    client = (struct client){.options = part.tag};
    client.server = still_open(part.tag & TWO_WORKERS ? 2 : 1, part.tag & EVICTS,
                               part.bytes.size > 0, part.tag & GUARDED ? &secret : NULL);
    memset(buffer, '1', sizeof buffer);
    connect_client();
    if (!(client.options & UNGREETED))
        greet(send_frame, FRAME_CONTROL, false);
    while (fuzz_next_part(&input, &part))
        take_step(part.tag % STEPS, part.bytes);
    still_close(client.server);
    if (client.options & OVER_TCP)
        stream_close(&stream);
}

static void seed_op(struct wire_op op)
{
    uint8_t out[WIRE_MAX_OP];

    if (op.code <= OP_INCR)
        op.key = bytes_of_text("key");
    op_encode(out, &op);
    seed_part(STEP_WHOLE, bytes_of(out, op_size(&op)));
}

static void seed_small(void)
{
    seed_op((struct wire_op){OP_PUT, OP_VALUE | OP_TTL | OP_FLAGS, .value = bytes_of_text("41"),
                             .ttl_ms = 5000});
    seed_op((struct wire_op){OP_GET, .options = 0});
    seed_op((struct wire_op){OP_INCR, OP_NUMBER, .number = 1});
    seed_op((struct wire_op){OP_GET, OP_RANGE | OP_DETAILS, .length = 1});
    seed_op((struct wire_op){OP_TOUCH, OP_EXPIRES_AT, .expires_at_ms = STILL_UNIX_MS + 9});
    seed_op((struct wire_op){OP_STAT, .options = OP_DETAILS | OP_LOOKUP, .ttl_ms = 9});
    seed_op((struct wire_op){OP_SCAN, .options = OP_NUMBER});
    seed_op((struct wire_op){OP_STATS, .options = OP_NUMBER});
    seed_part(STEP_NUDGE, bytes_of_text("r"));
    seed_part(STEP_WAIT, bytes_of_text("z"));
    seed_op((struct wire_op){OP_DELETE, .options = OP_IF_VERSION});
    seed_op((struct wire_op){OP_CLEAR, .options = OP_NUMBER});
}

static void seed_large(void)
{
    enum { SIZE = 5000 };
    uint8_t piece[PIECE_SIZE];
    struct wire_op move = {OP_MOVE, OP_HOLD | OP_RANGE | OP_NUMBER | OP_VALUE,
                           .value = bytes_of(piece, sizeof piece), .length = SIZE};

    piece_encode(piece, &(struct piece){.size = SIZE});
    seed_op((struct wire_op){OP_RESERVE, OP_HOLD | OP_NUMBER, .number = SIZE});
    seed_op(move);
    seed_part(STEP_PUSH, move.value);
    seed_op((struct wire_op){OP_PUT, .options = OP_HOLD});
    seed_op((struct wire_op){OP_GET, OP_HOLD | OP_NUMBER, .number = SIZE});
    seed_op(move);
    seed_op((struct wire_op){OP_RELEASE, .options = OP_HOLD});
}

static void seed_carried(bool over_tcp)
{
    enum { SIZE = 5000, FIRST = WIRE_MAX_FRAME - FRAME_HEADER_SIZE };
    struct wire_op put = {OP_PUT, OP_CARRY | OP_VALUE, .key = bytes_of_text("key"),
                          .value = bytes_of(buffer, SIZE)};
    uint8_t out[WIRE_MAX_OP];

    greet(seed_part, STEP_CONTROL, true);
    op_encode(out, &put);
    seed_part(STEP_PART, bytes_of(out, FIRST));
    seed_part(STEP_WHOLE, bytes_of(out + FIRST, op_size(&put) - FIRST));
    seed_op((struct wire_op){OP_GET, OP_CARRY | OP_NUMBER, .number = SIZE});
    if (!over_tcp)
        return;
    seed_part(STEP_CONTROL, control_encode(out, &(struct control){.type = CONTROL_INBOX,
                                                                  .inbox_size = BUFFER_SIZE}));
    piece_encode(out, &(struct piece){8, 2 * SIZE, INBOX_KEY});
    seed_part(STEP_PUSH, bytes_of(out, PIECE_SIZE));
    seed_op((struct wire_op){OP_PUT, OP_CARRY | OP_RANGE, .offset = 8, .length = 2 * SIZE});
    seed_op((struct wire_op){OP_GET, OP_CARRY | OP_NUMBER | OP_HOLD, .number = BUFFER_SIZE});
}

/* Each slot gets one of the keys. */
static void seed_member(void)
{
    static const struct wire_op changes[] = {
        {OP_COPY_PUT, OP_VALUE | OP_IF_VERSION, .value = {(const uint8_t *)"41", 2},
         .if_version = 5},
        {OP_COPY_TOUCH, OP_IF_VERSION | OP_EXPIRES_AT, .if_version = 5, .expires_at_ms = 1},
        {OP_COPY_DELETE, .options = OP_ANSWERS},
        {OP_DOUBT, .options = 0},
        {OP_COPY_END, OP_IF_VERSION, .if_version = 9}};
    struct stamp stamp = {.member = STILL_PEER, .epoch = STILL_EPOCH, .session = 1, .doubtful = 1};
    uint8_t beat[HEARTBEAT_SIZE];
    struct encoder out = {.data = beat, .capacity = sizeof beat};

    heartbeat_encode(&out, &(struct heartbeat){.cluster_id = STILL_SESSION_ID | 1,
                                               .incarnation = STILL_PEER_INCARNATION,
                                               .member = STILL_PEER,
                                               .epoch = STILL_EPOCH});
    seed_op((struct wire_op){OP_HEARTBEAT, OP_VALUE, .value = encoded(&out)});
    out.size = 0;
    amendment_encode(&out, &(struct amendment){1, AMEND_REMOVE, 0, "node"});
    seed_op((struct wire_op){OP_AMEND, OP_VALUE, .value = encoded(&out)});
    seed_op((struct wire_op){OP_MAP, .options = OP_NUMBER | OP_IF_VERSION});
    for (uint32_t slot = 0; slot < STILL_SLOTS; slot++) {
        uint8_t key = 0;

        while (placement_hash(bytes_of(&key, 1)) % STILL_SLOTS != slot)
            key++;
        for (size_t i = 0; i < COUNT_OF(changes); i++) {
            struct wire_op op = changes[i];

            op.key = bytes_of(&key, op.code != OP_COPY_END);
            stamp.serial++;
            stamp_put(&op, &stamp);
            seed_op(op);
        }
    }
    seed_part(STEP_WAIT, bytes_of_text("\xc0"));
}

static void seed_follower(void)
{
    seed_op((struct wire_op){OP_EPOCH, OP_NUMBER | OP_IF_VERSION | OP_RANGE, .number = STILL_EPOCH,
                             .if_version = 3, .offset = 1});
    seed_small();
}

void fuzz_make_seeds(void)
{
    static const uint8_t setups[] = {0, OVER_TCP, LOSSY | SMALL_FRAMES | EVICTS, DEAF | UNGREETED};

    for (size_t i = 0; i < 2 * COUNT_OF(setups); i++) {
        seed_part(setups[i / 2], bytes_of(NULL, 0));
        if (setups[i / 2] & UNGREETED)
            greet(seed_part, STEP_CONTROL, false);
        (i % 2 ? seed_large : seed_small)();
        seed_end();
    }
    for (int i = 0; i < 4; i++) {
        seed_part(UNGREETED | (i / 2 ? OVER_TCP : 0) | (i % 2 ? EVICTS | DEAF : 0),
                  bytes_of(NULL, 0));
        seed_carried(i / 2);
        seed_end();
    }
    for (int i = 0; i < 4; i++) {
        seed_part(i / 2 ? OVER_TCP | EVICTS : 0, bytes_of_text("managed"));
        (i % 2 ? seed_follower : seed_member)();
        seed_end();
    }
}
