/* The simulated applications: random operations through the real library, each checked. */
#include <stdio.h>
#include <stdlib.h>

#include "proto/memory/region.h"
#include "tests/sim/sim.h"

enum { REQUESTS = SIM_KEYS, BUFFER_SIZE = 320 << 10, GUARD = 0xee, GUARDED = 256 };
enum { BALLAST_SIZE = 96 << 10, BALLAST_KEYS = 2048 * SIM_NODES };
enum { CROWD_PUTS = 6, CROWD_VALUE_SIZE = 1 << 20 };
enum { MOST_ROUNDS = 60 };

struct request {
    kvd_op op;
    struct event *event; /* NULL while it is free */
    kvd_piece pieces[3];
    uint8_t *memory;
};

/* Puts of ballast that together need more memory than a node has. Their ops have no context. */
struct crowd {
    kvd_op ops[CROWD_PUTS];
    uint32_t keys[CROWD_PUTS];
    uint32_t pending;
};

struct client {
    struct caller caller;
    kvd_client *handle;
    uint32_t index;
    uint32_t seed_node;
    uint32_t handles; /* how many it has had */
    enum wire_kind wire_kind;
    struct request requests[REQUESTS];
    struct crowd crowd;
    const struct event *last_read[SIM_KEYS];
};

static struct client clients[SIM_CLIENTS];
static _Alignas(8) uint8_t arenas[SIM_CLIENTS][REQUESTS][BUFFER_SIZE];
static uint32_t largest;
static uint32_t ballast_count;
static bool all_must_work;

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

static bool connect_client(struct client *client)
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

/* Word n of the value that an event writes. The first is the event's id. */
static uint64_t word_of(uint32_t id, size_t n)
{
    return id + n * (id * UINT64_C(0x9e3779b97f4a7c15) | 1);
}

static void write_value(uint8_t *memory, const struct event *event)
{
    for (size_t at = 0; at < event->size; at += 8)
        store_u64(memory + at, word_of(event->id, at / 8));
}

static uint32_t read_value(const uint8_t *memory, size_t size, uint32_t key)
{
    const struct event *write = size >= 8 ? events_find(load_u64(memory)) : NULL;
    uint8_t last[8];

    if (!write || write->key != key || write->size != size)
        sim_fail("key %u gave %zu bytes that nobody wrote to it", key, size);
    for (size_t at = 0; at + 8 <= size; at += 8)
        if (load_u64(memory + at) != word_of(write->id, at / 8))
            sim_fail("key %u gave #%u torn at byte %zu", key, write->id, at);
    store_u64(last, word_of(write->id, size / 8));
    SIM_CHECK(memcmp(memory + size / 8 * 8, last, size % 8) == 0);
    return write->id;
}

static void release(struct request *request)
{
    memset(request->memory, GUARD, GUARDED);
    request->event = NULL;
}

static void check_untouched(const struct request *request)
{
    if (request->memory[0] != GUARD ||
        memcmp(request->memory, request->memory + 1, GUARDED - 1) != 0)
        sim_fail("a buffer was written after its operation had come back");
}

static void take_result(struct client *client, struct request *request)
{
    struct event *event = request->event;
    kvd_op *op = &request->op;

    SIM_CHECK(event && op->status != KVD_PENDING);
    /* A get that found a value which was then unreadable has no one moment at which it missed. */
    bool lost_its_value =
        op->status == KVD_NOT_FOUND && event->action == ACT_GET && sim_tier_lost_during(event);
    events_end(event, lost_its_value ? KVD_TRANSFER_FAILED : op->status);
    event->version = op->version;
    if (op->status == KVD_OK && event->action == ACT_INCR)
        event->value = (uint32_t)op->number;
    if (op->status == KVD_OK && event->action == ACT_GET && event->key < SIM_COUNTERS) {
        char text[32];
        snprintf(text, sizeof text, "%.*s", (int)op->value_size, (const char *)op->value);
        event->value = (uint32_t)strtoul(text, NULL, 10);
    } else if (op->status == KVD_OK && event->action == ACT_GET) {
        event->value = read_value(op->value, op->value_size, event->key);
        client->last_read[event->key] = event;
        sim.tallies.large_values += op->value_size > WIRE_MAX_INLINE;
    }
    if (op->flags & KVD_ALLOCATE)
        kvd_free(op->value);

    sim.tallies.operations++;
    sim.tallies.unknown_outcomes += op->status == KVD_TIMEOUT || op->status == KVD_OUTCOME_UNKNOWN;
    sim.tallies.refused_full += op->status == KVD_FULL;
    sim.tallies.refused_disk += op->status == KVD_STORAGE;
    bool is_wrong = op->status == KVD_PROTOCOL || op->status == KVD_INVALID ||
                    op->status == KVD_WRONG_OWNER || op->status == KVD_NOT_A_NUMBER ||
                    op->status == KVD_BUFFER_TOO_SMALL;
    if (is_wrong || (all_must_work && op->status > KVD_VERSION_MISMATCH))
        sim_fail("#%u failed: %s", event->id, kvd_op_error(client->handle, op));
    release(request);
}

static uint32_t random_size(void)
{
    uint32_t kind = (uint32_t)(sim.tier ? 11 + sim_below(5) : sim_below(16));
    uint32_t size = kind < 8    ? 8 + (uint32_t)sim_below(64)
                    : kind < 12 ? 8 + (uint32_t)sim_below(WIRE_MAX_INLINE)
                    : kind < 14 ? WIRE_MAX_INLINE - 4 + (uint32_t)sim_below(8000)
                    : kind < 15 ? WIRE_MAX_IN_FRAMES + (uint32_t)sim_below(WIRE_MAX_ATTACHED / 4)
                                : 8 + (uint32_t)sim_below(largest);

    return MIN(size, largest);
}

static void scatter(struct request *request)
{
    size_t first = sim_below(request->op.size + 1);
    size_t second = sim_below(request->op.size - first + 1);

    request->pieces[0] = (kvd_piece){request->memory, first};
    request->pieces[1] = (kvd_piece){request->memory + first, second};
    request->pieces[2] =
        (kvd_piece){request->memory + first + second, request->op.size - first - second};
    request->op.pieces = request->pieces;
    request->op.piece_count = 3;
}

static void prepare(struct client *client, struct request *request, uint32_t key,
                    enum action action)
{
    static const uint16_t types[] = {KVD_GET, KVD_EXISTS_OP, KVD_PUT,    KVD_PUT,
                                     KVD_PUT, KVD_TOUCH,     KVD_DELETE, KVD_INCR};
    const struct event *read = client->last_read[key];
    kvd_op *op = &request->op;

    check_untouched(request);
    action = action == ACT_SWAP && !read ? ACT_GET : action;
    struct event *event = request->event = events_begin(client->index, key, action);
    event->handle = sim.managed ? client->handles : 0;
    *op = (kvd_op){.type = types[action],
                   .key = key_bytes(key).data,
                   .key_size = key_bytes(key).size,
                   .value = request->memory,
                   .size = largest,
                   .number = 1,
                   .context = request};
    if (op->type == KVD_PUT) {
        op->size = event->size = random_size();
        op->ttl_ms = event->ttl_ms = sim_below(8) ? 0 : 1 + sim_below(50);
        write_value(request->memory, event);
    }
    if (action == ACT_TOUCH)
        op->ttl_ms = event->ttl_ms = sim_below(3) ? 1 + sim_below(50) : 0;
    if (action == ACT_EXISTS && event->id % 2) {
        op->type = KVD_LOOKUP;
        op->ttl_ms = event->id % 1000 - 1;
    }
    if (action == ACT_ADD)
        op->flags = KVD_IF_ABSENT;
    if (action == ACT_SWAP) {
        op->flags = KVD_IF_VERSION;
        op->if_version = read->version;
        event->value = read->value;
    }
    if (action == ACT_GET && sim_below(8) == 0) {
        op->flags = KVD_ALLOCATE;
        op->value = NULL;
    } else if (op->type <= KVD_PUT && sim_below(8) == 0) {
        scatter(request);
    }
}

/* An operation on such a key would only wait, and then fail. */
static bool is_dead(struct bytes key)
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
        if (request->event || (all_must_work && is_dead(key_bytes(key))))
            continue;
        prepare(client, request, key,
                key >= SIM_COUNTERS ? actions[sim_below(COUNT_OF(actions))]
                : sim_below(4)      ? ACT_INCR
                                    : ACT_GET);
        ops[count++] = &request->op;
    }
    kvd_submit(client->handle, ops, count);
}

static void take_crowd_result(struct client *client, const kvd_op *op)
{
    SIM_CHECK(client->crowd.pending-- > 0);
    if (all_must_work && op->status != KVD_OK && op->status != KVD_STORAGE)
        sim_fail("a large put did not get its turn: %s", kvd_op_error(client->handle, op));
}

static void poll_client(struct client *client, int wait_ms)
{
    kvd_op *done[REQUESTS];
    size_t count = kvd_poll(client->handle, done, 1 + sim_below(REQUESTS), wait_ms);

    for (size_t i = 0; i < count; i++) {
        if (done[i]->context)
            take_result(client, done[i]->context);
        else
            take_crowd_result(client, done[i]);
    }
}

void clients_act(void)
{
    struct client *client = &clients[sim_below(SIM_CLIENTS)];

    if (!connect_client(client))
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
        poll_client(client, sim_below(2) ? 0 : sim_below(4) ? 1 : -1);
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
        release(request);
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
    for (int rounds = 0; !connect_client(&clients[index]); rounds++)
        SIM_CHECK(rounds < MOST_ROUNDS);
}

/* Fills memory with keys that are not checked, in the log and in extents. */
void clients_add_ballast(size_t bytes)
{
    static uint8_t value[BALLAST_SIZE];
    kvd_client *handle = connect_client(&clients[0]) ? clients[0].handle : NULL;
    kvd_status status = handle ? KVD_OK : KVD_UNAVAILABLE;
    bool small = sim_below(2);

    for (size_t added = 0, size; added < bytes && status == KVD_OK; added += size) {
        uint32_t key = ballast_count++ % BALLAST_KEYS;
        size = small ? WIRE_MAX_INLINE - sim_below(64) : sim_below(BALLAST_SIZE);
        status = kvd_put(handle, &key, sizeof key, value, size, NULL);
    }
}

void clients_crowd(void)
{
    static uint8_t value[CROWD_VALUE_SIZE];

    for (struct client *client = clients; client < clients + SIM_CLIENTS; client++) {
        struct crowd *crowd = &client->crowd;
        kvd_op *ops[CROWD_PUTS];

        if (crowd->pending > 0 || !connect_client(client))
            continue;
        for (; crowd->pending < CROWD_PUTS; crowd->pending++) {
            uint32_t i = crowd->pending;
            crowd->keys[i] = ballast_count++ % BALLAST_KEYS;
            crowd->ops[i] = (kvd_op){.type = KVD_PUT,
                                     .key = &crowd->keys[i],
                                     .key_size = sizeof crowd->keys[i],
                                     .value = value,
                                     .size = sizeof value - sim_below(sizeof value / 2)};
            ops[i] = &crowd->ops[i];
        }
        kvd_submit(client->handle, ops, CROWD_PUTS);
        kvd_flush(client->handle);
    }
}

void clients_check_crowd_is_served(void)
{
    all_must_work = true;
    clients_crowd();
    /* A client that did not poll would keep its memory from the others, who would give up. */
    for (bool busy = true; busy;) {
        busy = false;
        for (struct client *client = clients; client < clients + SIM_CLIENTS; client++) {
            poll_client(client, 1);
            busy |= client->crowd.pending > 0;
        }
    }
    all_must_work = false;
}

void clients_drain(void)
{
    for (struct client *client = clients; client < clients + SIM_CLIENTS; client++)
        while (client->handle && kvd_pending(client->handle) > 0)
            poll_client(client, -1);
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
        if (is_dead(key_bytes(key)))
            continue;
        prepare(client, &client->requests[0], key,
                action == ACT_PUT && key < SIM_COUNTERS ? ACT_INCR : action);
        kvd_batch(client->handle, &client->requests[0].op, 1);
        answered &= client->requests[0].op.status <= KVD_VERSION_MISMATCH;
        take_result(client, &client->requests[0]);
    }
    return answered;
}

/* A handle that has given up on a node fails at once, until it has looked for a newer map. */
void clients_read_all(uint32_t index)
{
    struct client *client = &clients[index];

    for (int rounds = 0; !connect_client(client) || !do_to_every_key(client, ACT_GET); rounds++) {
        if (rounds == MOST_ROUNDS)
            sim_fail("a client does not catch up: %s", kvd_last_error());
        if (client->handle)
            poll_client(client, 0);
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
        prepare(client, &client->requests[key], key,
                action == ACT_PUT && key < SIM_COUNTERS ? ACT_INCR : action);
        kvd_submit(client->handle, (kvd_op *[]){&client->requests[key].op}, 1);
    }
    kvd_flush(client->handle);
}

/* Tries each key that is not gone, until one of its slot fails. Returns whether all are gone. */
static bool delete_ballast(bool gone[BALLAST_KEYS])
{
    uint64_t refusing = 0; /* a bit for each slot */

    for (uint32_t key = 0; key < MIN(ballast_count, BALLAST_KEYS); key++) {
        struct bytes bytes = bytes_of(&key, sizeof key);
        uint64_t slot = UINT64_C(1) << (sim.managed ? key_slot(bytes) : 0);

        if (gone[key] || (refusing & slot) || is_dead(bytes))
            continue;
        gone[key] = connect_client(&clients[0]) &&
                    kvd_delete(clients[0].handle, &key, sizeof key) <= KVD_NOT_FOUND;
        refusing |= gone[key] ? 0 : slot;
    }
    return refusing == 0;
}

/*
 * A managed cluster may not have healed yet. A slot that is below min_copies refuses deletes, and
 * may get its next copy only once deletes in other slots have made room for that.
 */
void clients_remove_ballast(void)
{
    uint64_t until_ns = sim.now_ns + (sim.managed ? HEALING_NS : 0);
    bool gone[BALLAST_KEYS] = {0};

    while (!delete_ballast(gone)) {
        if (sim.now_ns >= until_ns && sim.managed && changes_add_memory())
            until_ns = sim.now_ns + HEALING_NS;
        if (sim.now_ns >= until_ns)
            sim_fail("a delete failed: %s", kvd_last_error());
        sim_run(sim.now_ns + sim.lease_ns / 2, NULL);
    }
    /* The other members learn of the room from heartbeats. */
    if (sim.managed && ballast_count > 0)
        sim_run(sim.now_ns + sim.lease_ns, NULL);
    ballast_count = 0;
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
        if (!connect_client(client))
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
    static const uint32_t sizes[] = {64,    WIRE_MAX_INLINE, WIRE_MAX_INLINE, 12000,
                                     12000, 40000,           BUFFER_SIZE - 8};

    largest = sizes[sim_below(COUNT_OF(sizes))];
    largest = sim.tier ? MAX(largest, 24000U) : largest;
    keys_begin(SIM_COUNTERS + 1 +
               (uint32_t)sim_below(largest > 40000 ? 3 : SIM_KEYS - SIM_COUNTERS));
    for (uint32_t i = 0; i < SIM_CLIENTS; i++) {
        clients[i] = (struct client){
            .caller = {{read_clock, fill, sleep_until, dial}, .party = PARTY_CLIENTS + i},
            .index = i,
            .wire_kind = (enum wire_kind)sim_below(WIRE_STREAM + 1)};
        for (int request = 0; request < REQUESTS; request++) {
            clients[i].requests[request].memory = arenas[i][request];
            release(&clients[i].requests[request]);
        }
    }
}

void clients_end(void)
{
    for (struct client *client = clients; client < clients + SIM_CLIENTS; client++) {
        close_client(client);
        for (int request = 0; request < REQUESTS; request++)
            check_untouched(&client->requests[request]);
    }
}
