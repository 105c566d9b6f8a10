#include "daemon/partition/private.h"

struct store *partition_set_disk(struct partition *partition, struct partition_disk *disk)
{
    partition->disk = disk;
    store_set_disk(partition->hot.store, disk ? &disk->store : NULL);
    return partition->hot.store;
}

enum status partition_load(struct partition *partition, struct bytes key, const struct item *item,
                           struct value_wait *wait)
{
    ASSERT(item->on_disk);
    return partition->disk->load(partition->disk, key, item, wait) ? STATUS_OK : STATUS_NO_MEMORY;
}

bool partition_fetch(struct partition *partition, struct bytes key, const struct item *item)
{
    if (item->on_disk)
        partition->disk->store.fetch(&partition->disk->store, key, item);
    return !item->on_disk;
}

bool partition_fetch_key(struct partition *partition, const struct lookup *lookup)
{
    struct item item;

    return !partition->disk || !store_peek(partition->hot.store, lookup, &item) ||
           partition_fetch(partition, lookup->key, &item);
}

enum status partition_lose_value(struct partition *partition, const struct lookup *lookup,
                                 uint64_t at)
{
    bool is_gone = store_drop_stub(partition->hot.store, lookup, at) &&
                   (!partition->hot.lead || lead_confirms_loss(partition, lookup));

    return is_gone ? STATUS_NOT_FOUND : STATUS_STORAGE;
}
