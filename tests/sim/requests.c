/* One operation of a simulated application: its random form, and the checks of its result. */
#include <stdio.h>
#include <stdlib.h>

#include "tests/sim/client.h"

enum { GUARD = 0xee, GUARDED = 256 };

static uint32_t largest;

uint32_t requests_choose_largest(void)
{
    static const uint32_t sizes[] = {64,    WIRE_MAX_INLINE, WIRE_MAX_INLINE, 12000,
                                     12000, 40000,           BUFFER_SIZE - 8};

    largest = sizes[sim_below(COUNT_OF(sizes))];
    largest = sim.tier ? MAX(largest, 24000U) : largest;
    return largest;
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

void requests_release(struct request *request)
{
    memset(request->memory, GUARD, GUARDED);
    request->event = NULL;
}

void requests_check_untouched(const struct request *request)
{
    if (request->memory[0] != GUARD ||
        memcmp(request->memory, request->memory + 1, GUARDED - 1) != 0)
        sim_fail("a buffer was written after its operation had come back");
}

void requests_take_result(struct client *client, struct request *request)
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
    requests_release(request);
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

void requests_prepare(struct client *client, struct request *request, uint32_t key,
                      enum action action)
{
    static const uint16_t types[] = {KVD_GET, KVD_EXISTS_OP, KVD_PUT,    KVD_PUT,
                                     KVD_PUT, KVD_TOUCH,     KVD_DELETE, KVD_INCR};
    const struct event *read = client->last_read[key];
    kvd_op *op = &request->op;

    requests_check_untouched(request);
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
