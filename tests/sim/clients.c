/* The simulated applications: random operations through the real library, each checked. */
#include "tests/sim/client.h"

enum { MOST_ROUNDS = 60 };

struct client clients[SIM_CLIENTS];
bool all_must_work;

static _Alignas(8) uint8_t arenas[SIM_CLIENTS][REQUESTS][BUFFER_SIZE];

static uint64_t read_clock(struct environment *environment)
{
    (void)environment;
    return sim.now_ns;
}

static bool fill(struct environment *environment, void *out, size_t size)
{
    (void)environment;
    return sim_fill(out, size);
}

static void sleep_until(struct environment *environment, uint64_t until_ns)
{
    if (until_ns == NEVER)
        sim_fail("a client sleeps with no timer");

    struct caller *caller = CONTAINER_OF(environment, struct caller, environment);
    sim_run(until_ns, &caller->news);
    /* The link that had news may be closed before it is armed again, as the last one. */
    caller->news = false;
}

static enum status dial(struct environment *environment, const struct target *target,
                        struct link **link, struct error *err)
{
    struct client *client = CONTAINER_OF(environment, struct client, caller.environment);

    /* The address that a client is given may lead to any member. */
    int node = target->name[0] ? members_find(&sim.members, target->name) : (int)client->seed_node;

    return wire_dial(&sim.nodes[node], client->wire_kind, &client->caller, link, err);
}

bool client_connect(struct client *client)
{
    kvd_options options = {.size = sizeof options, .timeout_ms = SIM_TIMEOUT_MS, .secret_file = ""};

    if (client->handle)
        return true;
    client->seed_node = (uint32_t)sim_below(sim.members.count);
    if (environment_connect(&client->caller.environment, "tcp://127.0.0.1", &options,
                            &client->handle) != KVD_OK)
        return false;
    client->handles++;
    /* Half of the buffers are moved directly, and the others are staged. */
    kvd_buffer_register(client->handle, arenas[client->index], sizeof arenas[0] / 2);
    return true;
}

bool client_key_is_dead(struct bytes key)
{
    return sim.managed && maps_slot_is_dead(key_slot(key));
}

static void submit_some(struct client *client)
{
    static const enum action actions[] = {ACT_GET,  ACT_GET,    ACT_GET,    ACT_GET,
                                          ACT_PUT,  ACT_PUT,    ACT_PUT,    ACT_ADD,
                                          ACT_SWAP, ACT_DELETE, ACT_EXISTS, ACT_TOUCH};
    kvd_op *ops[REQUESTS];
    size_t count = 0;

    for (uint64_t tries = 1 + sim_below(sim_below(4) ? 4 : 2 * REQUESTS); tries > 0; tries--) {
        struct request *request = &client->requests[sim_below(REQUESTS)];
        uint32_t key = (uint32_t)sim_below(sim.key_count);
        if (request->event || (all_must_work && client_key_is_dead(key_bytes(key))))
            continue;
        requests_prepare(client, request, key,
                         key >= SIM_COUNTERS ? actions[sim_below(COUNT_OF(actions))]
                         : sim_below(4)      ? ACT_INCR
                                             : ACT_GET);
        ops[count++] = &request->op;
    }
    kvd_submit(client->handle, ops, count);
}

void client_poll(struct client *client, int wait_ms)
{
    kvd_op *done[REQUESTS];
    size_t count = kvd_poll(client->handle, done, 1 + sim_below(REQUESTS), wait_ms);

    for (size_t i = 0; i < count; i++) {
        if (done[i]->context)
            requests_take_result(client, done[i]->context);
        else
            ballast_take_result(client, done[i]);
    }
}

void clients_act(void)
{
    struct client *client = &clients[sim_below(SIM_CLIENTS)];

    if (!client_connect(client))
        return;
    if (sim_below(3))
        submit_some(client);
    /* These would wait for a dead slot, while the other clients' operations time out. */
    bool lists = !(all_must_work && sim.managed && maps_have_dead_slots());
    if (lists && sim_below(24) == 0)
        scans_go_on(client->handle);
    else if (lists && sim_below(100) == 0)
        scans_clear(client->handle);
    if (sim_below(4) == 0)
        kvd_flush(client->handle);
    else if (sim_below(4))
        client_poll(client, sim_below(2) ? 0 : sim_below(4) ? 1 : -1);
}

static void count_retransmits(void *context, const char *name, kvd_counter_kind kind,
                              uint64_t value)
{
    (void)context;
    (void)kind;
    sim.tallies.retransmits += strcmp(name, "retransmits") == 0 ? value : 0;
}

static void close_client(struct client *client)
{
    if (client->handle)
        kvd_client_stats(client->handle, count_retransmits, NULL);
    scans_forget(client->handle);
    kvd_close(client->handle);
    client->handle = NULL;
    client->crowd.pending = 0;
    for (struct request *request = client->requests; request < client->requests + REQUESTS;
         request++) {
        if (!request->event)
            continue;
        events_end(request->event, KVD_OUTCOME_UNKNOWN);
        requests_release(request);
    }
}

void clients_kill_one(void)
{
    sim.tallies.killed_clients++;
    close_client(&clients[sim_below(SIM_CLIENTS)]);
}

void clients_reconnect(uint32_t index)
{
    close_client(&clients[index]);
    for (int rounds = 0; !client_connect(&clients[index]); rounds++)
        SIM_CHECK(rounds < MOST_ROUNDS);
}

void clients_drain(void)
{
    for (struct client *client = clients; client < clients + SIM_CLIENTS; client++)
        while (client->handle && kvd_pending(client->handle) > 0)
            client_poll(client, -1);
}

uint64_t clients_clear_all(void)
{
    uint64_t deleted;

    if (kvd_clear(clients[0].handle, NULL, 0, &deleted) != KVD_OK)
        sim_fail("a clear failed: %s", kvd_last_error());
    return deleted;
}

/* Returns whether all were answered. */
static bool do_to_every_key(struct client *client, enum action action)
{
    bool answered = true;

    for (uint32_t key = 0; key < sim.key_count; key++) {
        if (client_key_is_dead(key_bytes(key)))
            continue;
        requests_prepare(client, &client->requests[0], key,
                         action == ACT_PUT && key < SIM_COUNTERS ? ACT_INCR : action);
        kvd_batch(client->handle, &client->requests[0].op, 1);
        answered &= client->requests[0].op.status <= KVD_VERSION_MISMATCH;
        requests_take_result(client, &client->requests[0]);
    }
    return answered;
}

/* A handle that has given up on a node fails at once, until it has looked for a newer map. */
void clients_read_all(uint32_t index)
{
    struct client *client = &clients[index];

    for (int rounds = 0; !client_connect(client) || !do_to_every_key(client, ACT_GET); rounds++) {
        if (rounds == MOST_ROUNDS)
            sim_fail("a client does not catch up: %s", kvd_last_error());
        if (client->handle)
            client_poll(client, 0);
        sim_run(sim.now_ns + 20 * NS_PER_MS, NULL);
    }
}

kvd_client *clients_caught_up(uint32_t index)
{
    clients_read_all(index);
    return clients[index].handle;
}

void clients_write_all(uint32_t index)
{
    struct client *client = &clients[index];

    clients_read_all(index);
    all_must_work = true;
    do_to_every_key(client, ACT_PUT);
    all_must_work = false;
}

void clients_start_on_all(uint32_t index, enum action action)
{
    struct client *client = &clients[index];

    for (uint32_t key = 0; key < sim.key_count; key++) {
        requests_prepare(client, &client->requests[key], key,
                         action == ACT_PUT && key < SIM_COUNTERS ? ACT_INCR : action);
        kvd_submit(client->handle, (kvd_op *[]){&client->requests[key].op}, 1);
    }
    kvd_flush(client->handle);
}

void clients_check_a_few(void)
{
    all_must_work = true;
    clients_act();
    clients_drain();
    all_must_work = false;
}

void clients_check_all_works(void)
{
    /* A session that died in silence costs one failed call. */
    for (struct client *client = clients; client < clients + SIM_CLIENTS; client++) {
        if (!client_connect(client))
            sim_fail("a client cannot connect: %s", kvd_last_error());
        if (sim.managed)
            clients_read_all(client->index);
        for (uint32_t node = 0; node < kvd_node_count(client->handle); node++) {
            kvd_ping(client->handle, node);
            /* The first ping may have brought a map without a member that was removed. */
            if (kvd_ping(client->handle, node) != KVD_OK && node < kvd_node_count(client->handle))
                sim_fail("a client cannot reach node %u: %s", node, kvd_last_error());
        }
    }
    clients_remove_ballast();

    all_must_work = true;
    do_to_every_key(&clients[1], ACT_GET);
    for (int i = 0; i < 12; i++) {
        clients_act();
        sim_run(sim.now_ns + (NS_PER_US << sim_below(13)), NULL);
    }
    clients_drain();
    all_must_work = false;
}

void clients_begin(void)
{
    uint32_t largest = requests_choose_largest();

    keys_begin(SIM_COUNTERS + 1 +
               (uint32_t)sim_below(largest > 40000 ? 3 : SIM_KEYS - SIM_COUNTERS));
    for (uint32_t i = 0; i < SIM_CLIENTS; i++) {
        clients[i] = (struct client){
            .caller = {{read_clock, fill, sleep_until, dial}, .party = PARTY_CLIENTS + i},
            .index = i,
            .wire_kind = (enum wire_kind)sim_below(WIRE_STREAM + 1)};
        for (int request = 0; request < REQUESTS; request++) {
            clients[i].requests[request].memory = arenas[i][request];
            requests_release(&clients[i].requests[request]);
        }
    }
}

void clients_end(void)
{
    for (struct client *client = clients; client < clients + SIM_CLIENTS; client++) {
        close_client(client);
        for (int request = 0; request < REQUESTS; request++)
            requests_check_untouched(&client->requests[request]);
    }
}
