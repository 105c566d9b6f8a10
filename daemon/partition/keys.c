/* The operations on keys that hot.h leaves. */
#include "daemon/partition/private.h"

bool partition_owns(const struct partition *partition, struct bytes key)
{
    const struct partition_config *config = &partition->config;
    uint64_t hash = placement_hash(key);

    return placement_worker(hash, config->workers) == config->worker &&
           placement_map_owner(config->map, hash) == config->node;
}

enum status partition_refused(struct partition *partition, enum status status)
{
    if (status == STATUS_FULL)
        counter_add(&partition->hot.counters->rejected_full, 1);
    if (status == STATUS_STORAGE)
        counter_add(&partition->hot.counters->rejected_disk, 1);
    return status;
}

/* What comes before any change: the rules, and room with the lead and with every reader. */
static enum status begin(struct partition *partition, enum change_kind kind,
                         const struct lookup *lookup, size_t value_size)
{
    enum status status = partition->hot.lead
                             ? lead_begin(partition, kind, lookup, value_size)
                             : partition_allows(partition, lookup->key, KEY_TO_CHANGE);

    if (status != STATUS_OK || !partition->readers)
        return status;
    return kind == CHANGE_DELETE ? readers_admit_removal(partition, lookup->key.size)
                                 : partition_admit(partition, lookup->key.size, value_size);
}

static enum status end(struct partition *partition, enum status status, enum change_kind kind,
                       const struct lookup *lookup, const struct item *item)
{
    if (kind == CHANGE_PUT)
        partition_stored(partition, status, lookup, item);
    else if (partition_refused(partition, status) == STATUS_OK)
        readers_add_change(partition, kind, lookup, item);
    return partition->hot.lead ? lead_end(partition, status, kind, lookup, item) : status;
}

enum status partition_put_led(struct partition *partition, const struct lookup *lookup,
                              struct store_rules rules, struct item *item)
{
    enum status status = begin(partition, CHANGE_PUT, lookup, item->size);

    if (status == STATUS_OK)
        status = store_put(partition->hot.store, lookup, rules, item);
    return end(partition, status, CHANGE_PUT, lookup, item);
}

enum status partition_incr(struct partition *partition, const struct lookup *lookup, int64_t by,
                           int64_t *sum, struct item *item)
{
    enum status status = begin(partition, CHANGE_PUT, lookup, sizeof "-9223372036854775808");

    if (status == STATUS_OK)
        status = store_incr(partition->hot.store, lookup, by, sum, item);
    return end(partition, status, CHANGE_PUT, lookup, item);
}

enum status partition_touch(struct partition *partition, const struct lookup *lookup,
                            struct store_rules rules, struct item *item)
{
    enum status status = begin(partition, CHANGE_TOUCH, lookup, 0);

    if (status == STATUS_OK)
        status = store_touch(partition->hot.store, lookup, rules, item);
    return end(partition, status, CHANGE_TOUCH, lookup, item);
}

enum status partition_delete(struct partition *partition, const struct lookup *lookup,
                             struct store_rules rules)
{
    enum status status = begin(partition, CHANGE_DELETE, lookup, 0);

    if (status == STATUS_OK)
        status = store_delete(partition->hot.store, lookup, rules);
    counter_add(&partition->hot.counters->deletes, status == STATUS_OK);
    return end(partition, status, CHANGE_DELETE, lookup, &(struct item){0});
}

bool partition_scan(struct partition *partition, const struct slot_set *slots, uint64_t *cursor,
                    uint32_t buckets, store_visitor *visit, void *context)
{
    return partition->hot.lead ? lead_scan(partition, slots, cursor, buckets, visit, context)
                               : store_scan(partition->hot.store, cursor, buckets, visit, context);
}

bool partition_scan_all(struct partition *partition, uint64_t *cursor, uint32_t buckets,
                        store_visitor *visit, void *context)
{
    return store_scan(partition->hot.store, cursor, buckets, visit, context);
}

static enum status reserved(struct partition *partition, enum status status)
{
    /* Evictions need room with the readers, so on a full disk this would wait for good. */
    if (status == STATUS_AGAIN && partition->readers &&
        partition_admit(partition, WIRE_MAX_KEY, 0) == STATUS_STORAGE)
        status = STATUS_STORAGE;
    return status;
}

enum status partition_reserve(struct partition *partition, uint32_t size, struct extent **extent)
{
    return reserved(partition, store_reserve(partition->hot.store, size, extent));
}

enum status partition_reserve_briefly(struct partition *partition, uint32_t size,
                                      struct extent **extent)
{
    return reserved(partition, store_reserve_briefly(partition->hot.store, size, extent));
}

bool partition_may_wait_for(const struct partition *partition, uint32_t size)
{
    return store_may_wait_for(partition->hot.store, size);
}

void partition_lease(struct partition *partition, const struct lookup *lookup,
                     const struct item *item, uint64_t lease_ms)
{
    store_lease(partition->hot.store, lookup, item, lease_ms);
}

void partition_pin(struct partition *partition, struct extent *extent)
{
    store_pin(partition->hot.store, extent);
}

void partition_unpin(struct partition *partition, struct extent *extent)
{
    store_unpin(partition->hot.store, extent);
}
