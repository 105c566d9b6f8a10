/*
 * Whatever a server may say, as the real library reads it. Every call returns, with a status that
 * exists, and writes nothing beyond the buffer that it was given.
 */
#include <stdlib.h>

#include "client/lib/api/connect.h"
#include "proto/placement/slots.h"
#include "proto/wire/cluster.h"
#include "tests/fuzz/fuzz.h"

/* The first part's tag. Its bytes choose the calls. */
enum { UNGREETED = 1 << 0, SMALL_FRAMES = 1 << 1, MANAGED = 1 << 2, CARRIES = 1 << 3 };

/* The other parts' tags: what the server says next, whenever the client waits. */
enum { SAY_WHOLE, SAY_PART, SAY_CONTROL, SAY_BARE, SAY_NOTHING, SAYINGS };

enum {
    CALL_GET,
    CALL_GET_LARGE,
    CALL_GET_ALLOC,
    CALL_PUT_LARGE,
    CALL_BATCH,
    CALL_SCAN,
    CALL_STATS,
    CALL_CLEAR,
    CALLS
};

enum { SESSION = 77, MOST_CALLS = 16, SMALL = 10, LARGE = 5000 };

static struct server {
    struct link link;
    uint8_t options;
    struct bytes script;
    uint64_t now_ns;
    bool dialled;
    bool closed;
    uint8_t buffer[WIRE_MAX_CONTROL];
    struct bytes control; /* that waits for the client */
    void *lanes[WIRE_MAX_WORKERS];
    struct ring replies; /* of the lane that opened last */
    uint8_t worker;
    const uint32_t *done;
    uint32_t sent;
    uint32_t received;
} server;

static struct bytes answer_to(const struct control *message)
{
    struct control answer = {.type = CONTROL_CHALLENGE, .challenge.version = WIRE_VERSION};
    struct error err;

    answer.challenge.features = server.options & MANAGED ? FEATURE_MANAGED : 0;
    if (message->type == CONTROL_PROOF) {
        answer = (struct control){.type = CONTROL_WELCOME,
                                  .welcome = {.session = SESSION,
                                              .workers = 1,
                                              .frame_size = server.options & SMALL_FRAMES
                                                                ? WIRE_MIN_FRAME
                                                                : WIRE_MAX_FRAME,
                                              .park_us = 1000,
                                              .max_key = KVD_MAX_KEY_SIZE,
                                              .max_value = KVD_MAX_VALUE_SIZE,
                                              .cluster = "fuzzed"}};
        members_add(&answer.welcome.members, "node", &err);
    } else if (message->type == CONTROL_OPEN_LANE) {
        answer = (struct control){.type = CONTROL_LANE,
                                  .lane = {.request_slots = 64, .reply_slots = 64}};
        if (server.options & CARRIES)
            answer.lane.carries = (struct carry_limits){WIRE_MAX_IN_FRAMES, WIRE_MAX_ATTACHED};
    } else if (message->type == CONTROL_INBOX) {
        answer = *message;
    }
    return control_encode(server.buffer, &answer);
}

static enum status send_control(struct link *link, struct bytes bytes, struct error *err)
{
    struct control message;

    (void)link;
    (void)err;
    CHECK(control_decode(bytes, &message));
    if (!(server.options & UNGREETED))
        server.control = answer_to(&message);
    return STATUS_OK;
}

static enum status receive_control(struct link *link, struct bytes *message, struct error *err)
{
    (void)link;
    (void)err;
    *message = server.control;
    server.control.size = 0;
    return message->size > 0 ? STATUS_OK : STATUS_AGAIN;
}

static enum status open_lane(struct link *link, const struct lane_grant *grant,
                             const uint32_t *done, struct rings *rings, struct error *err)
{
    (void)link;
    CHECK(grant->worker < WIRE_MAX_WORKERS && !server.lanes[grant->worker]);
    if (!(server.lanes[grant->worker] = rings_allocate(rings)))
        return FAIL(err, STATUS_NO_MEMORY, "no memory for a lane");
    rings->signals = NULL;
    server.replies = rings->replies;
    server.worker = (uint8_t)grant->worker;
    server.done = done;
    server.sent = server.received = 0;
    return STATUS_OK;
}

static void send_frame(struct link *link, uint32_t worker, struct bytes frame)
{
    struct frame_header header = frame_read_header(frame.data);

    (void)link;
    CHECK(header.size == frame.size && header.worker == worker);
    server.received = MAX(server.received, header.seq);
}

static void send_nudge(struct link *link, const struct frame_header *nudge)
{
    (void)link;
    CHECK(nudge->kind == FRAME_WAKE || nudge->kind == FRAME_RESEND);
}

static enum status flush(struct link *link, struct error *err)
{
    (void)link;
    (void)err;
    return STATUS_OK;
}

static enum status receive(struct link *link, bool thorough, struct error *err)
{
    (void)thorough;
    return flush(link, err);
}

static uint64_t attach(struct link *link, uint32_t offset, struct bytes bytes)
{
    (void)link;
    CHECK(offset + bytes.size <= WIRE_INBOX_SIZE);
    return 0;
}

static size_t read_attached(struct link *link, const struct iovec *parts, size_t count)
{
    CHECK(count > 0 && parts[0].iov_len <= link->attached.size - link->attached.read);
    memset(parts[0].iov_base, 1, parts[0].iov_len);
    return parts[0].iov_len;
}

static enum status share(struct link *link, const struct region *region, struct share *shared,
                         struct error *err)
{
    shared->address = region->address;
    return flush(link, err);
}

static enum status unshare(struct link *link, struct share *shared)
{
    (void)shared;
    return flush(link, NULL);
}

static void close_link(struct link *link, bool forked)
{
    (void)link;
    CHECK(!forked);
    server.done = NULL;
    server.closed = true;
    for (size_t i = 0; i < COUNT_OF(server.lanes); i++)
        free(server.lanes[i]);
}

static const struct link_ops ops = {.transport = TRANSPORT_RDMA,
                                    .lossy = true,
                                    .send_control = send_control,
                                    .receive_control = receive_control,
                                    .open_lane = open_lane,
                                    .send_frame = send_frame,
                                    .send_nudge = send_nudge,
                                    .flush = flush,
                                    .receive = receive,
                                    .attach = attach,
                                    .read_attached = read_attached,
                                    .share = share,
                                    .unshare = unshare,
                                    .close = close_link};

static uint32_t announced_bytes(struct bytes replies)
{
    struct wire_reply reply;
    uint32_t sum = 0;

    for (size_t size; (size = reply_decode(replies, &reply)) > 0;
         replies = bytes_of(replies.data + size, replies.size - size))
        sum += reply.fields & REPLY_ATTACHED ? reply.size : 0;
    return sum;
}

static void say_frame(uint8_t kind, struct bytes payload)
{
    uint8_t frame[WIRE_MAX_FRAME];
    size_t size = MIN(FRAME_HEADER_SIZE + payload.size, sizeof frame);

    frame_write_header(frame, &(struct frame_header){++server.sent, server.received, (uint16_t)size,
                                                     kind, server.worker, SESSION});
    copy_small(frame + FRAME_HEADER_SIZE, payload.data, size - FRAME_HEADER_SIZE);
    ring_deliver(&server.replies, *server.done, bytes_of(frame, size));
    if (server.link.attached.size == 0 && (server.options & CARRIES))
        server.link.attached =
            (struct link_attached){server.worker, server.sent, announced_bytes(payload), 0};
}

static void say_next(struct environment *environment, uint64_t until_ns)
{
    struct part part;

    (void)environment;
    if (server.control.size > 0 && !server.closed)
        return;
    int saying = fuzz_next_part(&server.script, &part) ? part.tag % SAYINGS : SAY_NOTHING;
    if (saying == SAY_NOTHING)
        server.now_ns = MAX(server.now_ns, MIN(until_ns, server.now_ns + NS_PER_S));
    else if (saying == SAY_CONTROL)
        server.control = part.bytes;
    else if (server.done && saying == SAY_BARE)
        server.sent += ring_deliver(&server.replies, *server.done, part.bytes);
    else if (server.done)
        say_frame(saying == SAY_WHOLE ? FRAME_WHOLE : FRAME_PART, part.bytes);
}

static uint64_t read_clock(struct environment *environment)
{
    (void)environment;
    return server.now_ns;
}

static bool fill(struct environment *environment, void *out, size_t size)
{
    (void)environment;
    memset(out, 1, size);
    return true;
}

static enum status dial(struct environment *environment, const struct target *target,
                        struct link **link, struct error *err)
{
    (void)environment;
    (void)target;
    if (server.dialled)
        return FAIL(err, STATUS_UNAVAILABLE, "nothing listens");
    server.dialled = true;
    server.link = (struct link){.ops = &ops, .fd = -1, .reply_bytes = WIRE_MIN_REPLY_RING};
    *link = &server.link;
    return STATUS_OK;
}

static void take_counter(void *context, const char *name, kvd_counter_kind kind, uint64_t value)
{
    (void)context;
    (void)value;
    CHECK(strlen(name) < WIRE_MAX_FRAME && kind <= KVD_COUNTER_PEAK);
}

static kvd_status scan(kvd_client *client)
{
    kvd_scan *cursor;
    kvd_key key;
    kvd_status status = kvd_scan_open(client, "", 0, &cursor);

    CHECK(status == KVD_OK);
    while ((status = kvd_scan_next(cursor, &key)) == KVD_OK)
        free(fuzz_copy(bytes_of(key.data, key.size)));
    kvd_scan_close(cursor);
    return status;
}

static kvd_status call(kvd_client *client, int which, uint8_t *small, uint8_t *large)
{
    kvd_op batch[] = {
        {KVD_GET, KVD_RANGE, .key = "a", .key_size = 1, .value = small, .size = SMALL, .offset = 1},
        {KVD_INCR, .key = "b", .key_size = 1},
        {KVD_STAT, .key = "c", .key_size = 1}};
    void *value = NULL;
    size_t size = 0;
    kvd_status status;

    switch (which) {
    case CALL_GET:
        status = kvd_get(client, "a", 1, small, SMALL, &size);
        CHECK(status != KVD_OK || size <= SMALL);
        return status;
    case CALL_GET_LARGE:
        status = kvd_get(client, "a", 1, large, LARGE, &size);
        CHECK(status != KVD_OK || size <= LARGE);
        return status;
    case CALL_GET_ALLOC:
        status = kvd_get_alloc(client, "a", 1, &value, &size, NULL);
        CHECK(status != KVD_OK || size <= KVD_MAX_VALUE_SIZE);
        kvd_free(value);
        return status;
    case CALL_PUT_LARGE:
        return kvd_put(client, "a", 1, large, LARGE, NULL);
    case CALL_BATCH:
        return kvd_batch(client, batch, COUNT_OF(batch));
    case CALL_SCAN:
        return scan(client);
    case CALL_STATS:
        return kvd_node_stats(client, 0, take_counter, NULL);
    default:
        return kvd_clear(client, "", 0, NULL);
    }
}

void fuzz_one(struct bytes input)
{
    static struct environment environment = {read_clock, fill, say_next, dial};
    const kvd_options options = {.size = sizeof options, .timeout_ms = 100};
    struct part calls;
    kvd_client *client;

    fuzz_next_part(&input, &calls);
    server = (struct server){.options = calls.tag, .script = input, .now_ns = NS_PER_S};
    if (environment_connect(&environment, "tcp://127.0.0.1", &options, &client) != KVD_OK)
        return;

    uint8_t *small = malloc(SMALL);
    uint8_t *large = calloc(1, LARGE);
    for (size_t i = 0; i < MIN(calls.bytes.size, MOST_CALLS); i++)
        CHECK(call(client, calls.bytes.data[i] % CALLS, small, large) < KVD_PENDING);
    CHECK(kvd_pending(client) == 0);
    kvd_close(client);
    free(small);
    free(large);
}

static void seed_reply(struct wire_reply reply)
{
    uint8_t out[WIRE_MAX_REPLY];

    reply_encode(out, &reply);
    seed_part(SAY_WHOLE, bytes_of(out, reply_size(&reply)));
}

static void seed_answers(int which)
{
    const struct wire_reply value = {.fields = REPLY_VERSION, .payload = bytes_of_text("value")};
    const struct wire_reply held = {.fields = REPLY_VERSION | REPLY_SIZE | REPLY_HELD,
                                    .size = LARGE};
    const struct wire_reply moved = {.fields = REPLY_MOVED | REPLY_NUMBER};

    if (which == CALL_GET_LARGE || which == CALL_GET_ALLOC) {
        seed_reply(held);
        seed_reply(moved);
    } else if (which == CALL_PUT_LARGE) {
        seed_reply((struct wire_reply){.fields = REPLY_HELD});
        seed_reply(moved);
        seed_reply((struct wire_reply){.fields = REPLY_VERSION});
    } else if (which == CALL_SCAN) {
        seed_reply((struct wire_reply){.fields = REPLY_NUMBER, .payload = bytes_of("\1\0k", 3)});
    } else if (which == CALL_STATS) {
        seed_reply((struct wire_reply){.fields = REPLY_NUMBER,
                                       .payload = bytes_of("\1\7\0\0\0\0\0\0\0\1\0k", 12)});
    } else {
        seed_reply(value);
        seed_reply((struct wire_reply){.fields = REPLY_NUMBER | REPLY_SIZE});
        seed_reply((struct wire_reply){.fields = REPLY_SIZE | REPLY_DETAILS});
    }
}

/* A map in two pages, and the answer to the lane's epoch. */
static void seed_map(void)
{
    static uint8_t bytes[SLOT_MAP_MOST_BYTES];
    static const struct slot_map map = {
        .cluster_id = 1,
        .epoch = 1,
        .lease_ms = SLOT_MAP_LEAST_LEASE_MS,
        .replicas = 1,
        .whole_replicas = 1,
        .slot_count = 1,
        .member_count = 1,
        .members = {{.name = "node",
                     .address = "node",
                     .workers = 1,
                     .joined = 1,
                     .lease_ms = SLOT_MAP_LEAST_LEASE_MS}},
        .slots = {{.term = 1, .count = 1, .target_count = 1, .copies = {{.since = 1}}}}};
    size_t size = slot_map_encode(&map, bytes);
    struct wire_reply page = {
        .fields = REPLY_VERSION | REPLY_SIZE, .version = map.epoch, .size = (uint32_t)size};

    page.payload = bytes_of(bytes, size / 2);
    seed_reply(page);
    page.payload = bytes_of(bytes + size / 2, size - size / 2);
    seed_reply(page);
    seed_reply((struct wire_reply){0});
}

void fuzz_make_seeds(void)
{
    static const uint8_t asked[] = {CONTROL_HELLO, CONTROL_PROOF, CONTROL_OPEN_LANE};

    for (uint8_t which = 0; which < (uint8_t)CALLS; which++) {
        seed_part(which == CALL_GET ? UNGREETED : 0, bytes_of(&which, 1));
        for (size_t i = 0; which == CALL_GET && i < COUNT_OF(asked); i++)
            seed_part(SAY_CONTROL, answer_to(&(struct control){.type = asked[i]}));
        seed_answers(which);
        seed_end();

        seed_part(CARRIES, bytes_of(&which, 1));
        seed_reply((struct wire_reply){
            .fields = which == CALL_PUT_LARGE ? REPLY_VERSION : REPLY_SIZE | REPLY_ATTACHED,
            .size = LARGE});
        seed_end();

        seed_part(MANAGED, bytes_of(&which, 1));
        seed_map();
        seed_answers(which);
        seed_end();
    }
}
