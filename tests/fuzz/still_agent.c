#include "tests/fuzz/still_agent.h"

#include <stdlib.h>

#include "daemon/cluster/agent.h"
#include "daemon/cluster/seal.h"
#include "tests/fuzz/fuzz.h"
#include "tests/fuzz/still_server.h"

static const struct secret no_secret;

static struct server *still_server;
static struct agent *agent;
static struct loop loop;
static const struct etcd_call *etcd_call;
static struct bytes etcd_value;

static uint64_t read_clock(struct environment *environment)
{
    (void)environment;
    return still_server->config.now_ns();
}

static bool fill(struct environment *environment, void *out, size_t size)
{
    (void)environment;
    return still_server->config.random(out, size);
}

static enum status refuse_dial(struct environment *environment, const struct target *target,
                               struct link **link, struct error *err)
{
    (void)environment;
    (void)target;
    (void)link;
    return FAIL(err, STATUS_UNAVAILABLE, "nothing listens");
}

static struct environment *give_environment(struct agent_host *host, uint32_t worker)
{
    static struct environment environment = {read_clock, fill, NULL, refuse_dial};

    (void)host;
    (void)worker;
    return &environment;
}

static void call_etcd(struct agent_host *host, const struct etcd_call *call)
{
    (void)host;
    etcd_call = call;
}

static void store(struct bytes owned)
{
    free((void *)etcd_value.data);
    etcd_value = owned;
}

bool still_agent_step(void)
{
    const struct etcd_call *call = etcd_call;

    if (!agent)
        return false;
    etcd_call = NULL;
    if (call && call->wanted.size > 0 && bytes_equal(call->expected, etcd_value)) {
        store(bytes_of(fuzz_copy(call->wanted), call->wanted.size));
        agent_take_etcd(agent, ETCD_SWAPPED, bytes_of(NULL, 0), NULL);
    } else if (call) {
        agent_take_etcd(agent, ETCD_READ, etcd_value, NULL);
    }
    return agent_step(agent) <= read_clock(NULL) || etcd_call;
}

static void add_peer(void)
{
    struct slot_map *map = slot_map_clone(agent_map(agent));
    struct slot_copy peer = {STILL_EPOCH, STILL_PEER, COPY_IN_SYNC};

    map->epoch = STILL_EPOCH;
    map->members[map->member_count++] = (struct slot_member){.name = "peer",
                                                             .address = "tcp://127.0.0.1",
                                                             .incarnation = STILL_PEER_INCARNATION,
                                                             .workers = 1,
                                                             .joined = STILL_EPOCH,
                                                             .lease_ms = map->lease_ms};
    map->slots[1] = (struct slot){1, 2, 2, {0, STILL_PEER}, .copies = {{1, 0, COPY_IN_SYNC}, peer}};
    map->slots[2] =
        (struct slot){STILL_EPOCH, 2, 2, {STILL_PEER, 0}, .copies = {peer, {1, 0, COPY_IN_SYNC}}};
    map->slots[3] = (struct slot){
        STILL_EPOCH, 2, 2, {STILL_PEER, 0}, .copies = {peer, {STILL_EPOCH, 0, COPY_LEARNING}}};
    store(seal_map(&no_secret, map));
    free(map);
}

void still_agent_open(struct server *server)
{
    static struct agent_host host = {call_etcd, NULL, give_environment};
    struct agent_config config = {.host = &host,
                                  .server = server,
                                  .loop = &loop,
                                  .zone = "",
                                  .address = "tcp://127.0.0.1",
                                  .map_name = "the map",
                                  .replace_after_ns = 60 * NS_PER_S,
                                  .replicas = 2,
                                  .lease_ms = 10000,
                                  .slot_count = STILL_SLOTS};
    struct error err;

    still_server = server;
    CHECK(loop_open(&loop, &err) == STATUS_OK && agent_open(&config, &agent, &err) == STATUS_OK);
    still_run(server);
    CHECK(agent_status(agent, &err) == STATUS_OK);
    add_peer();
    still_pass(1000); /* until it reads the map again */
    still_run(server);
    CHECK(agent_map(agent)->epoch == STILL_EPOCH);
}

void still_agent_close(void)
{
    if (!agent)
        return;
    agent_close(agent);
    loop_close(&loop);
    store(bytes_of(NULL, 0));
    agent = NULL;
    etcd_call = NULL;
}
