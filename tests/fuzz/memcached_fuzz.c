/*
 * A memcached client's bytes, through the real connection, parser and store. Answers end with a
 * whole line, and the connection leaves nothing behind.
 */
#include <unistd.h>

#include "daemon/front/engine/front.h"
#include "daemon/front/memcached/memcached.h"
#include "tests/fuzz/fuzz.h"
#include "tests/fuzz/still_server.h"

/* The first part's tag. */
enum { TWO_WORKERS = 1 << 0, EVICTS = 1 << 1 };

/* The other parts' tags. STEP_FILL sends a thousand bytes for each of the part's. */
enum { STEP_LINE, STEP_BYTES, STEP_FILL, STEP_WAIT, STEPS };

enum { MAX_VALUE = 100000, MOST_FILLS = 128 };

static int client_fd;
static bool in_mid_line;

static void drain(void)
{
    static char answers[1 << 16];

    for (ssize_t got; (got = read(client_fd, answers, sizeof answers)) > 0;)
        in_mid_line = answers[got - 1] != '\n';
}

static void take_step(struct server *server, int step, struct bytes bytes)
{
    static const uint8_t filling[1000];

    if (step == STEP_WAIT) {
        still_pass(100 * bytes.size * bytes.size);
        still_run(server);
    } else if (step == STEP_FILL) {
        for (size_t i = 0; i < MIN(bytes.size, MOST_FILLS); i++)
            still_send(server, client_fd, bytes_of(filling, sizeof filling), drain);
    } else {
        still_send(server, client_fd, bytes, drain);
        if (step == STEP_LINE)
            still_send(server, client_fd, bytes_of_text("\r\n"), drain);
    }
}

static void converse(struct server *server, struct front *front, struct bytes input)
{
    int ends[2];

    CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0);
    client_fd = ends[0];
    in_mid_line = false;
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
    CHECK(!in_mid_line);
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
    struct server *server = still_open(setup.tag & TWO_WORKERS ? 2 : 1, setup.tag & EVICTS, NULL);
    struct service_host host = {.server = server, .settings = &settings};

    CHECK(memcached_service.open(&host, &state, &err) == STATUS_OK);
    converse(server, memcached_front(state), input);
    memcached_service.stop(state);
    server_end_sessions(server);
    CHECK(memcached_service.close(state, &err) == STATUS_OK);
    still_close(server);
}

void fuzz_make_seeds(void)
{
    static const char *const scripts[] = {
        "set a 5 100 2\r\n41\r\nincr a 1\r\ndecr a 9 noreply\r\ngets a b\r\ncas a 0 0 1 1\r\nx",
        "add a 0 0 1\r\nx\r\nappend a 0 0 1\r\ny\r\nprepend a 0 0 1\r\nz\r\nreplace a 0 -1 0\r\n",
        "set a 0 0 0\r\n\r\ntouch a 1\r\ngat 2 a\r\ngats 3 a\r\ndelete a\r\nflush_all 1\r\nget a",
        "ms a 1 T9 F3 I c\r\n7\r\nmg a v t f s k O1 R30\r\nma a D2 MD v\r\nmd a I q\r\nmn",
        "mg YQ== b N30 v c\r\nms a 1 MA C1\r\nx\r\nma b N0 J5 t\r\nme a",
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
}
