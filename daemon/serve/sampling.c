#include "daemon/serve/sampling.h"

#include <stdlib.h>

#include "daemon/serve/rules.h"
#include "proto/base/clock.h"
#include "proto/wire/inquiry.h"

/*
 * Samplers are few, since each costs every operation a comparison. Users get only some of the
 * places, so that the administrator can always have one.
 */
enum { MOST_SAMPLERS = 16, MOST_USERS_SAMPLERS = 8 };

/* Keeps the first keys after each answer, and counts the rest. */
struct sampler {
    struct list listed;
    const struct lane_private *lane;
    uint64_t until_ns;
    uint64_t uses;
    struct encoder keys;
    size_t prefix_size;
    uint8_t prefix[WIRE_MAX_KEY];
    uint8_t memory[WIRE_MAX_INLINE];
};

static struct sampler *sampler_at(struct list *node)
{
    return CONTAINER_OF(node, struct sampler, listed);
}

static void end(struct sampler *sampler)
{
    list_remove(&sampler->listed);
    free(sampler);
}

static bool has_lapsed(const struct worker_private *worker, const struct sampler *sampler)
{
    return worker->base.now_ns > sampler->until_ns;
}

bool sampling_tend(struct worker_private *worker)
{
    LIST_EACH (node, &worker->samplers) {
        if (has_lapsed(worker, sampler_at(node)))
            end(sampler_at(node));
    }
    return !list_is_empty(&worker->samplers);
}

void sampling_end(struct lane_private *lane)
{
    LIST_EACH (node, &lane->worker->samplers) {
        if (sampler_at(node)->lane == lane)
            end(sampler_at(node));
    }
}

void sampling_note(struct worker_private *worker, struct bytes key)
{
    LIST_EACH (node, &worker->samplers) {
        struct sampler *sampler = sampler_at(node);
        struct encoder *keys = &sampler->keys;

        if (key.size < sampler->prefix_size || key.size > WIRE_MAX_KEY ||
            memcmp(key.data, sampler->prefix, sampler->prefix_size) != 0)
            continue;
        sampler->uses++;
        /* It stops where the longest key would not fit, so that short ones are not favoured. */
        if (keys->size + sizeof(uint16_t) + WIRE_MAX_KEY <= keys->capacity) {
            encode_u16(keys, (uint16_t)key.size);
            encode_bytes(keys, key.data, key.size);
        }
    }
}

static enum status find_sampler(struct lane_private *lane, struct sampler **sampler)
{
    uint32_t count = 0;

    LIST_EACH (node, &lane->worker->samplers) {
        *sampler = sampler_at(node);
        if (has_lapsed(lane->worker, *sampler))
            end(*sampler);
        else if ((*sampler)->lane == lane)
            return STATUS_OK;
        else
            count++;
    }
    if (count >= (lane->rule ? MOST_USERS_SAMPLERS : MOST_SAMPLERS))
        return STATUS_LIMIT;
    if (!(*sampler = calloc(1, sizeof **sampler)))
        return STATUS_NO_MEMORY;
    (*sampler)->lane = lane;
    list_append(&lane->worker->samplers, &(*sampler)->listed);
    return STATUS_OK;
}

enum status sampling_answer(struct lane_private *lane, const struct wire_op *op,
                            struct encoder *payload, struct wire_reply *reply)
{
    struct bytes prefix = rule_narrow(lane->rule, op->key);
    struct sampler *sampler;
    enum status status = prefix.size > WIRE_MAX_KEY ? STATUS_INVALID : find_sampler(lane, &sampler);

    if (status != STATUS_OK)
        return status;
    reply->fields = REPLY_NUMBER;
    if (sampler->uses > 0 && bytes_equal(prefix, bytes_of(sampler->prefix, sampler->prefix_size))) {
        encode_bytes(payload, sampler->memory, sampler->keys.size);
        reply->payload = encoded(payload);
        reply->number = sampler->uses;
    }
    memcpy(sampler->prefix, prefix.data, prefix.size);
    sampler->prefix_size = prefix.size;
    sampler->keys = (struct encoder){.data = sampler->memory, .capacity = sizeof sampler->memory};
    sampler->uses = 0;
    sampler->until_ns = lane->worker->base.now_ns + SAMPLING_MS * NS_PER_MS;
    return STATUS_OK;
}
