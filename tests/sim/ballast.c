/* Ballast: keys that no history records, and that only fill the nodes' logs and extents. */
#include "tests/sim/client.h"

enum { BALLAST_SIZE = 96 << 10, BALLAST_KEYS = 2048 * SIM_NODES, CROWD_VALUE_SIZE = 1 << 20 };

static uint32_t ballast_count;

void clients_add_ballast(size_t bytes)
{
    static uint8_t value[BALLAST_SIZE];
    kvd_client *handle = client_connect(&clients[0]) ? clients[0].handle : NULL;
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

        if (crowd->pending > 0 || !client_connect(client))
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

void ballast_take_result(struct client *client, const kvd_op *op)
{
    SIM_CHECK(client->crowd.pending-- > 0);
    if (all_must_work && op->status != KVD_OK && op->status != KVD_STORAGE)
        sim_fail("a large put did not get its turn: %s", kvd_op_error(client->handle, op));
}

void clients_check_crowd_is_served(void)
{
    all_must_work = true;
    clients_crowd();
    /* A client that did not poll would keep its memory from the others, who would give up. */
    for (bool busy = true; busy;) {
        busy = false;
        for (struct client *client = clients; client < clients + SIM_CLIENTS; client++) {
            client_poll(client, 1);
            busy |= client->crowd.pending > 0;
        }
    }
    all_must_work = false;
}

/* Tries each key that is not gone, until one of its slot fails. Returns whether all are gone. */
static bool delete_ballast(bool gone[BALLAST_KEYS])
{
    uint64_t refusing = 0; /* a bit for each slot */

    for (uint32_t key = 0; key < MIN(ballast_count, BALLAST_KEYS); key++) {
        struct bytes bytes = bytes_of(&key, sizeof key);
        uint64_t slot = UINT64_C(1) << (sim.managed ? key_slot(bytes) : 0);

        if (gone[key] || (refusing & slot) || client_key_is_dead(bytes))
            continue;
        gone[key] = client_connect(&clients[0]) &&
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
