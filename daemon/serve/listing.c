#include "daemon/serve/listing.h"

#include "daemon/serve/rules.h"
#include "daemon/serve/server.h"

/* A scan goes through the index in stretches, each of which takes tens of microseconds. */
enum { BUCKETS_A_STRETCH = 48 };

/* Stretches with no key cost far less, so an operation passes over several. */
enum { MOST_STRETCHES = 8 };

struct matches {
    const struct partition *partition;
    struct bytes prefix;
    struct encoder *keys;
    size_t first; /* where they start in there */
    bool any_expired;
    bool any_key; /* matching or not */
    int most_stretches;
};

static struct matches matches_for(const struct lane_private *lane, const struct wire_op *op,
                                  struct encoder *payload)
{
    const struct rule *rule = lane->rule;

    /* How far the cursor goes must not tell a user where others have keys. */
    return (struct matches){.partition = lane->worker->base.partition,
                            .prefix = rule_narrow(rule, op->key),
                            .keys = payload,
                            .most_stretches = rule_hides_keys(rule) ? 1 : MOST_STRETCHES};
}

static bool add_match(void *context, struct bytes key, const struct item *item)
{
    struct matches *matches = context;
    struct encoder *keys = matches->keys;

    matches->any_key = true;
    if (!bytes_equal(matches->prefix, bytes_of(key.data, MIN(key.size, matches->prefix.size))))
        return true;
    if (keys->size + sizeof(uint16_t) + key.size > keys->capacity)
        return false;
    matches->any_expired |= partition_has_expired(matches->partition, item);
    encode_u16(keys, (uint16_t)key.size);
    encode_bytes(keys, key.data, key.size);
    return true;
}

/* Looks up the key at *at in a list of matches, and moves on. False at the end. */
static bool next_match(const struct partition *partition, struct bytes keys, size_t *at,
                       struct lookup *lookup)
{
    if (*at == keys.size)
        return false;

    struct bytes key = bytes_of(keys.data + *at + sizeof(uint16_t), load_u16(keys.data + *at));
    store_prefetch_bucket(partition_store(partition), key, lookup);
    *at += sizeof(uint16_t) + key.size;
    return true;
}

/* In a managed cluster, the payload starts with the slots that the reply covers. */
static enum status cover_slots(struct partition *partition, const struct wire_op *op,
                               struct listing_head *head, struct encoder *payload)
{
    struct decoder in = {.rest = op->value};

    listing_slots_decode(&in, &head->slots);
    if (in.failed)
        return STATUS_INVALID;
    enum status status =
        partition_cover(partition, op->code == OP_CLEAR && (op->options & OP_OF_BACKUPS), head);
    listing_head_encode(payload, head);
    return status;
}

static enum status find_matches(struct partition *partition, const struct wire_op *op,
                                struct matches *matches, struct wire_reply *reply)
{
    struct listing_head head;
    uint64_t cursor = op->number;
    bool more = true;
    enum status status =
        partition_lead(partition) ? cover_slots(partition, op, &head, matches->keys) : STATUS_OK;

    matches->first = matches->keys->size;
    if (status != STATUS_OK)
        return status;
    for (int i = 0; i < matches->most_stretches && more && !matches->any_key; i++)
        more =
            partition_scan(partition, &head.slots, &cursor, BUCKETS_A_STRETCH, add_match, matches);
    reply->fields = REPLY_NUMBER;
    reply->number = more ? cursor : 0;
    return STATUS_OK;
}

enum status listing_scan(struct lane_private *lane, const struct wire_op *op,
                         struct encoder *payload, struct wire_reply *reply)
{
    struct partition *partition = lane->worker->base.partition;
    struct matches matches = matches_for(lane, op, payload);
    enum status status = find_matches(partition, op, &matches, reply);
    struct lookup lookup;

    if (status != STATUS_OK)
        return status;
    if (!matches.any_expired) {
        reply->payload = encoded(payload);
        return STATUS_OK;
    }

    /*
     * A reply that leaves out an expired key tells the client that the key is gone. So the expired
     * keys are really removed first, and the scan then runs again.
     */
    for (size_t at = matches.first; next_match(partition, encoded(payload), &at, &lookup);)
        if (partition_peek(partition, &lookup, &(struct item){0}) == STATUS_STORAGE)
            return STATUS_STORAGE;
    return STATUS_AGAIN;
}

enum status listing_clear(struct lane_private *lane, const struct wire_op *op,
                          struct encoder *payload, struct wire_reply *reply)
{
    struct partition *partition = lane->worker->base.partition;
    struct matches matches = matches_for(lane, op, payload);
    enum status status = find_matches(partition, op, &matches, reply);
    struct lookup lookup;

    for (size_t at = matches.first;
         status == STATUS_OK && next_match(partition, encoded(payload), &at, &lookup);) {
        status = partition_clear_key(partition, &lookup);
        lane->cleared += status == STATUS_OK;
        status = status == STATUS_NOT_FOUND ? STATUS_OK : status;
    }
    if (status == STATUS_AGAIN)
        return status;
    /* The slots were handed over while this waited. A refusal would lose what it has counted. */
    if (status == STATUS_WRONG_OWNER && lane->cleared > 0 && partition_lead(partition))
        status = STATUS_OK;
    if (status == STATUS_OK)
        reply->payload = bytes_of(payload->data, matches.first);
    reply->fields |= REPLY_SIZE;
    reply->size = lane->cleared;
    lane->cleared = 0;
    return status;
}

enum status listing_stats(struct lane_private *lane, const struct wire_op *op,
                          struct encoder *payload, struct wire_reply *reply)
{
    struct worker_private *worker = lane->worker;
    struct counters sum;

    partition_publish_stats(worker->base.partition);
    server_read_counters(worker->base.server, &sum);
    reply->fields = REPLY_NUMBER;
    for (uint64_t i = op->number; i < counter_count && reply->number == 0; i++) {
        if (!rule_shows_counter(lane->rule, &counter_table[i]))
            continue;
        reply->payload = encoded(payload);
        encode_u8(payload, (uint8_t)counter_table[i].kind);
        encode_u64(payload, counter_of(&sum, &counter_table[i]));
        encode_text(payload, counter_table[i].name);
        reply->number = payload->failed ? i : 0;
    }
    if (!payload->failed)
        reply->payload = encoded(payload);
    return STATUS_OK;
}
