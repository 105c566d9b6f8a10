#include "tests/fuzz/still_server.h"

#include <errno.h>
#include <sys/socket.h>

#include "daemon/base/log.h"
#include "proto/base/clock.h"
#include "tests/fuzz/fuzz.h"
#include "tests/fuzz/still_agent.h"

enum { MOST_TURNS = 1000000, MOST_REFUSED_SENDS = 100 };

static uint64_t passed_ms;

static uint64_t read_now_ns(void)
{
    return NS_PER_S + passed_ms * NS_PER_MS;
}

static uint64_t read_unix_ms(void)
{
    return STILL_UNIX_MS + passed_ms;
}

static bool fill(void *out, size_t size)
{
    memset(out, (uint8_t)STILL_SESSION_ID, size);
    return true;
}

struct server *still_open(uint32_t workers, bool evict, bool managed, const struct secret *secret)
{
    struct server_config config = {.memory = STILL_MEMORY,
                                   .evict = evict,
                                   .managed = managed,
                                   .workers = workers,
                                   .max_sessions = 8,
                                   .sessions_memory = 4 << 20,
                                   .secrets.first = secret ? *secret : (struct secret){0},
                                   .cluster = "fuzzed",
                                   .random = fill,
                                   .now_ns = read_now_ns,
                                   .unix_ms = read_unix_ms};
    struct server *server;
    struct error err;

    fuzz_use_small_pages();
    log_set_level(LOG_LEVEL_ERROR);
    passed_ms = 0;
    CHECK(members_add(&config.members, "node", &err) == STATUS_OK);
    CHECK(server_open(&config, &server, &err) == STATUS_OK);
    if (managed)
        still_agent_open(server);
    return server;
}

void still_run(struct server *server)
{
    bool worked = true;

    for (int turns = 0; worked; turns++) {
        CHECK(turns < MOST_TURNS);
        worked = loop_run_jobs(&server->control);
        worked |= still_agent_step();
        worked |= loop_run_timers(&server->control, read_now_ns());
        for (uint32_t i = 0; i < server->config.workers; i++) {
            struct worker *worker = server->workers[i];

            worked |= worker->sockets > 0 && loop_run_watches(&worker->loop, 0);
            worked |= worker_turn(worker, read_now_ns(), read_unix_ms());
        }
    }
}

void still_pass(uint64_t ms)
{
    passed_ms += ms;
}

void still_send(struct server *server, int fd, struct bytes bytes, void (*drain)(void))
{
    for (int refused = 0; bytes.size > 0 && refused < MOST_REFUSED_SENDS;) {
        ssize_t sent = send(fd, bytes.data, bytes.size, MSG_NOSIGNAL);

        if (sent < 0 && errno != EAGAIN)
            return;
        if (sent > 0)
            bytes = bytes_of(bytes.data + sent, bytes.size - (size_t)sent);
        refused += sent < 0;
        still_run(server);
        drain();
    }
}

void still_close(struct server *server)
{
    struct counters sum;

    server_end_sessions(server);
    still_agent_close();
    for (uint32_t i = 0; i < server->config.workers; i++)
        partition_publish_stats(server->workers[i]->partition);
    server_read_counters(server, &sum);
    CHECK(sum.sessions == 0 && sum.lanes == 0 && sum.sessions_memory == 0);
    CHECK(sum.pins == 0 && sum.memory_used <= STILL_MEMORY);
    server_close(server);
}
