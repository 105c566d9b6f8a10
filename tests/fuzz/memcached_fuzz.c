/*
 * A memcached client's bytes, in either protocol, through the real connection, parser and store.
 * Answers end with a whole line or packet, and the connection leaves nothing behind.
 */
#include <unistd.h>

#include "daemon/front/engine/front.h"
#include "daemon/front/memcached/binary/binary.h"
#include "daemon/front/memcached/memcached.h"
#include "tests/fuzz/fuzz.h"
#include "tests/fuzz/still_server.h"

/* The first part's tag. */
enum { TWO_WORKERS = 1 << 0, EVICTS = 1 << 1 };

/*
 * The other parts' tags. STEP_FILL sends a thousand bytes for each of the part's. STEP_PACKET makes
 * a binary header from the part's first PACKET_FIELDS bytes, and sends the rest as its body.
 */
enum { STEP_LINE, STEP_BYTES, STEP_FILL, STEP_WAIT, STEP_PACKET, STEPS };

/* FIELD_FILLS is the number of thousands that the body has beyond the part. */
enum { FIELD_OPCODE, FIELD_EXTRAS_SIZE, FIELD_KEY_SIZE, FIELD_CAS, FIELD_FILLS, PACKET_FIELDS };

enum { MAX_VALUE = 100000, MOST_FILLS = 128, FILL_SIZE = 1000, HEADER_SIZE = 24 };

static int client_fd;
static struct {
    bool has_started;
    bool is_binary;
    bool in_mid_line;
    uint8_t header[HEADER_SIZE]; /* of the packet that is coming */
    size_t header_size;
    size_t body_left;
} talk;

static void check_packets(const uint8_t *at, size_t size)
{
    for (size_t taken; size > 0; at += taken, size -= taken) {
        if (talk.body_left > 0) {
            taken = MIN(size, talk.body_left);
            talk.body_left -= taken;
            continue;
        }
        taken = MIN(size, HEADER_SIZE - talk.header_size);
        memcpy(talk.header + talk.header_size, at, taken);
        talk.header_size = (talk.header_size + taken) % HEADER_SIZE;
        if (talk.header_size > 0)
            continue;

        size_t key_size = __builtin_bswap16(load_u16(talk.header + 2));
        talk.body_left = __builtin_bswap32(load_u32(talk.header + 8));
        CHECK(talk.header[0] == 0x81 && key_size + talk.header[4] <= talk.body_left);
    }
}

static void drain(void)
{
    static uint8_t answers[1 << 16];

    for (ssize_t got; (got = read(client_fd, answers, sizeof answers)) > 0;) {
        if (talk.is_binary)
            check_packets(answers, (size_t)got);
        else
            talk.in_mid_line = answers[got - 1] != '\n';
    }
}

static void send_bytes(struct server *server, struct bytes bytes)
{
    if (bytes.size > 0 && !talk.has_started) {
        talk.has_started = true;
        talk.is_binary = bytes.data[0] == MC_BINARY_MAGIC;
    }
    still_send(server, client_fd, bytes, drain);
}

static void send_fills(struct server *server, size_t count)
{
    static const uint8_t filling[FILL_SIZE];

    for (size_t i = 0; i < count; i++)
        send_bytes(server, bytes_of(filling, sizeof filling));
}

static void send_packet(struct server *server, const uint8_t *fields, struct bytes body)
{
    size_t fills = MIN(fields[FIELD_FILLS], MOST_FILLS);
    uint8_t header[HEADER_SIZE] = {
        MC_BINARY_MAGIC,        fields[FIELD_OPCODE],      0,
        fields[FIELD_KEY_SIZE], fields[FIELD_EXTRAS_SIZE], [23] = fields[FIELD_CAS]};

    store_u32(header + 8, __builtin_bswap32(body.size + fills * FILL_SIZE));
    send_bytes(server, bytes_of(header, sizeof header));
    send_bytes(server, body);
    send_fills(server, fills);
}

static void take_step(struct server *server, int step, struct bytes bytes)
{
    if (step == STEP_WAIT) {
        still_pass(100 * bytes.size * bytes.size);
        still_run(server);
    } else if (step == STEP_FILL) {
        send_fills(server, MIN(bytes.size, MOST_FILLS));
    } else if (step == STEP_PACKET && bytes.size >= PACKET_FIELDS) {
        send_packet(server, bytes.data,
                    bytes_of(bytes.data + PACKET_FIELDS, bytes.size - PACKET_FIELDS));
    } else {
        send_bytes(server, bytes);
        if (step == STEP_LINE)
            send_bytes(server, bytes_of_text("\r\n"));
    }
}

static void converse(struct server *server, struct front *front, struct bytes input)
{
    int ends[2];

    CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0);
    client_fd = ends[0];
    memset(&talk, 0, sizeof talk);
    front_adopt(front, ends[1], "the fuzzer", "127.0.0.1:11211");
    CHECK(server->counters.sessions_memcached == 1);
    for (struct part part; fuzz_next_part(&input, &part);)
        take_step(server, part.tag % STEPS, part.bytes);
    shutdown(client_fd, SHUT_WR);
    for (int turns = 0; server->counters.sessions_memcached > 0; turns++) {
        CHECK(turns < 100000);
        still_run(server);
        drain();
    }
    CHECK(!talk.in_mid_line && talk.header_size == 0 && talk.body_left == 0);
    close(client_fd);
}

void fuzz_one(struct bytes input)
{
    /* The address to listen on resolves to nothing, so the service opens no port. */
    static const struct settings settings = {.memcached_listen.count = 1,
                                             .memcached_max_value = MAX_VALUE,
                                             .sessions_max = 1,
                                             .sessions_memory = 2 << 20};
    struct part setup;
    struct error err;
    void *state;

    fuzz_next_part(&input, &setup);
    struct server *server =
        still_open(setup.tag & TWO_WORKERS ? 2 : 1, setup.tag & EVICTS, false, NULL);
    struct service_host host = {.server = server, .settings = &settings};

    CHECK(memcached_service.open(&host, &state, &err) == STATUS_OK);
    converse(server, memcached_front(state), input);
    memcached_service.stop(state);
    server_end_sessions(server);
    CHECK(memcached_service.close(state, &err) == STATUS_OK);
    still_close(server);
}

static void seed_packet(uint8_t opcode, uint8_t extras_size, const char *key, const char *value,
                        uint8_t fills)
{
    char part[64] = {(char)opcode, (char)extras_size, (char)strlen(key), 0, (char)fills};
    char *end = stpcpy(stpcpy(part + PACKET_FIELDS + extras_size, key), value);

    seed_part(STEP_PACKET, bytes_of(part, (size_t)(end - part)));
}

/* One seed for each opcode, with the body that it takes, on a small value and on a large one. */
static void make_binary_seeds(void)
{
    static const char bodies[] = "gsssgii--g--ggaa-sssgii--aa-ttt-aa-tt";

    for (uint8_t opcode = 0; bodies[opcode]; opcode++) {
        char body = bodies[opcode];
        uint8_t extras_size = body == 's' ? 8 : body == 'i' ? 20 : body == 't' ? 4 : 0;
        const char *value = body == 's' || body == 'a' ? "7" : "";

        seed_part(opcode, bytes_of(NULL, 0));
        seed_packet(1, 8, "small", "41", 0);
        seed_packet(1, 8, "large", "", 9);
        seed_packet(opcode, extras_size, body == '-' ? "" : "small", value, 0);
        seed_packet(opcode, extras_size, body == '-' ? "" : "large", value, 0);
        seed_end();
    }
}

void fuzz_make_seeds(void)
{
    static const char *const scripts[] = {
        "set a 5 100 2\r\n41\r\nincr a 1\r\ndecr a 9 noreply\r\ngets a b\r\ncas a 0 0 1 1\r\nx",
        "add a 0 0 1\r\nx\r\nappend a 0 0 1\r\ny\r\nprepend a 0 0 1\r\nz\r\nreplace a 0 -1 0\r\n",
        "set a 0 0 0\r\n\r\ntouch a 1\r\ngat 2 a\r\ngats 3 a\r\ndelete a\r\nflush_all 1\r\nget a",
        "ms a 1 T9 F3 I c\r\n7\r\nmg a v t f s k O1 R30\r\nma a D2 MD v\r\nmd a I q\r\nmn",
        "mg YQ== b N30 v c\r\nms a 1 MA C1\r\nx\r\nma b N0 J5 t\r\nme a",
        "stats cachedump 1 0\r\nlru_crawler metadump 2,1\r\nstats slabs\r\nstats detail dump",
        "stats\r\nstats settings\r\nstats items\r\nstats reset\r\nverbosity 1\r\nversion\r\nquit"};

    for (size_t i = 0; i < COUNT_OF(scripts); i++) {
        seed_part((uint8_t)i, bytes_of(NULL, 0));
        seed_part(STEP_LINE, bytes_of_text("set large 0 0 9000"));
        seed_part(STEP_FILL, bytes_of_text("123456789"));
        seed_part(STEP_BYTES, bytes_of_text("\r\nappend large 0 0 1\r\nx\r\nget large\r\n"));
        seed_part(STEP_LINE, bytes_of_text(scripts[i]));
        seed_part(STEP_WAIT, bytes_of_text("wait"));
        seed_end();
    }
    make_binary_seeds();
}
