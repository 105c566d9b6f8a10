#include "daemon/serve/listing.h"

#include "daemon/serve/server.h"

/* Tens of microseconds of cache misses. */
enum { BUCKETS_AN_OPERATION = 48 };

struct matches {
    struct bytes prefix;
    struct encoder *keys;
};

static bool add_match(void *context, struct bytes key, const struct item *item)
{
    const struct matches *matches = context;
    struct encoder *keys = matches->keys;

    (void)item;
    if (!bytes_equal(matches->prefix, bytes_of(key.data, MIN(key.size, matches->prefix.size))))
        return true;
    if (keys->size + sizeof(uint16_t) + key.size > keys->capacity)
        return false;
    encode_u16(keys, (uint16_t)key.size);
    encode_bytes(keys, key.data, key.size);
    return true;
}

enum status listing_scan(struct lane_private *lane, const struct wire_op *op,
                         struct encoder *payload, struct wire_reply *reply)
{
    uint64_t cursor = op->number;
    bool more = partition_scan(lane->worker->base.partition, &cursor, BUCKETS_AN_OPERATION,
                               add_match, &(struct matches){op->key, payload});

    reply->fields = REPLY_NUMBER;
    reply->number = more ? cursor : 0;
    reply->payload = encoded(payload);
    return STATUS_OK;
}

enum status listing_clear(struct lane_private *lane, const struct wire_op *op,
                          struct encoder *payload, struct wire_reply *reply)
{
    struct worker_private *worker = lane->worker;

    listing_scan(lane, op, payload, reply);
    struct bytes keys = reply->payload;
    reply->payload = bytes_of(NULL, 0);
    reply->fields |= REPLY_SIZE;

    for (size_t at = 0, size; at < keys.size; at += sizeof(uint16_t) + size) {
        struct lookup lookup;
        size = load_u16(keys.data + at);
        store_prefetch_bucket(partition_store(worker->base.partition),
                              bytes_of(keys.data + at + sizeof(uint16_t), size), &lookup);
        enum status status =
            partition_delete(worker->base.partition, &lookup, (struct store_rules){0});
        if (status == STATUS_AGAIN)
            return status;
        if (status != STATUS_OK && status != STATUS_NOT_FOUND) {
            lane->cleared = 0;
            return status;
        }
        lane->cleared += status == STATUS_OK;
    }
    reply->size = lane->cleared;
    lane->cleared = 0;
    return STATUS_OK;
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
