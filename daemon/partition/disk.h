/*
 * A partition with a disk tier. The tier provides a `struct partition_disk`, which takes the values
 * that eviction would drop and loads them again. An item whose value is there has `on_disk` set,
 * and whoever needs its bytes asks for them here.
 *
 * Threads: the partition's worker.
 */
#pragma once

#include "daemon/store/stub.h"
#include "proto/base/list.h"

struct partition;

/* One who waits for a value. To give up, list_remove(&wait->listed). */
struct value_wait {
    struct list listed;
    bool is_urgent; /* else it would only keep the value pinned until a client asks for the bytes */
    /*
     * Called from partition_step(), after the wait has left its list. With STATUS_OK, the callee
     * pins the extent if it keeps it. STATUS_NOT_FOUND means that the value is lost, and that this
     * may be told as a miss once partition_mark() has settled. Any other status is a failure.
     */
    void (*end)(struct value_wait *wait, enum status status, struct extent *extent);
};

/* The bytes that `other` waits for are wanted now. `wait` will end just before it. */
static inline void value_wait_beside(struct value_wait *other, struct value_wait *wait)
{
    wait->is_urgent = true;
    list_append(&other->listed, &wait->listed);
}

struct partition_disk {
    struct store_disk store;

    /* As store.fetch(). False if there is no memory to note the load. */
    bool (*load)(struct partition_disk *disk, struct bytes key, const struct item *item,
                 struct value_wait *wait);

    /* Once a turn of the worker's loop. Returns whether it did any work. */
    bool (*step)(struct partition_disk *disk, uint64_t now_ns);
    uint64_t (*next_step_ns)(const struct partition_disk *disk);
};

/* disk may be NULL. Returns the store, in which the tier moves values without changing a key. */
struct store *partition_set_disk(struct partition *partition, struct partition_disk *disk);

/* For an item on disk that a peek has just found. Waits for one value share one load. */
enum status partition_load(struct partition *partition, struct bytes key, const struct item *item,
                           struct value_wait *wait);

/*
 * False if the item's value is on disk. It is then on its way to memory, or its key will be
 * evicted, and the worker makes a turn when either has happened. A scan's visitor may call this.
 */
bool partition_fetch(struct partition *partition, struct bytes key, const struct item *item);

/* The same by the key alone. True if the key is absent. */
bool partition_fetch_key(struct partition *partition, const struct lookup *lookup);

/* For the tier: evicts a key whose value at this place is lost. Returns how its waits end. */
enum status partition_lose_value(struct partition *partition, const struct lookup *lookup,
                                 uint64_t at);
