/* The calls that become part of the worker's pipeline. Include partition.h, not this. */
#pragma once

#include "daemon/partition/partition.h"

/* The first member of struct partition. */
struct partition_hot {
    struct store *store;
    struct counters *counters;
    struct lead *lead;
    bool owns_every_key;
    bool has_readers;
    bool replies_wait;
};

enum key_use { KEY_FOUND, KEY_MISSED, KEY_TO_CHANGE };

bool partition_owns(const struct partition *partition, struct bytes key);
enum status partition_peek_led(struct partition *partition, const struct lookup *lookup,
                               struct item *item);
enum status partition_put_led(struct partition *partition, const struct lookup *lookup,
                              struct store_rules rules, struct item *item);
enum status partition_admit(struct partition *partition, size_t key_size, size_t value_size);
void partition_add_value(struct partition *partition, const struct lookup *lookup,
                         const struct item *item);

STORE_INLINE const struct partition_hot *partition_hot(const struct partition *partition)
{
    return (const struct partition_hot *)partition;
}

STORE_INLINE const struct store *partition_store(const struct partition *partition)
{
    return partition_hot(partition)->store;
}

STORE_INLINE struct lead *partition_lead(const struct partition *partition)
{
    return partition_hot(partition)->lead;
}

STORE_INLINE enum status partition_check_key(struct bytes key)
{
    if (UNLIKELY(key.size - 1 >= WIRE_MAX_KEY))
        return key.size == 0 ? STATUS_INVALID : STATUS_TOO_LARGE;
    return STATUS_OK;
}

/* The rules that every operation on a key must pass. With a lead, lead.c has them instead. */
STORE_INLINE enum status partition_allows(const struct partition *partition, struct bytes key,
                                          enum key_use use)
{
    /* A key got into the store only by passing these checks. */
    if (use == KEY_FOUND)
        return STATUS_OK;
    if (UNLIKELY(partition_check_key(key) != STATUS_OK))
        return partition_check_key(key);
    /* The client chose this worker, but its word is not what decides where a key lives. */
    if (partition_hot(partition)->owns_every_key || partition_owns(partition, key))
        return STATUS_OK;
    return STATUS_WRONG_OWNER;
}

STORE_INLINE bool partition_replies_wait(const struct partition *partition)
{
    return partition_hot(partition)->replies_wait;
}

STORE_INLINE enum status partition_peek_under(struct partition *partition, const struct lead *lead,
                                              const struct lookup *lookup, struct item *item)
{
    bool is_open = !lead || lead_is_open(lead, lead_slot_of(lead, lookup->key));

    if (LIKELY(is_open && store_peek(partition_hot(partition)->store, lookup, item)) &&
        LIKELY(!lead || !store_is_past(partition_store(partition), item->expires_at_ms)))
        return partition_allows(partition, lookup->key, KEY_FOUND);
    if (lead) {
        struct item found; /* a copy, so that the caller's can stay in registers */
        enum status status = partition_peek_led(partition, lookup, &found);

        if (status == STATUS_OK)
            *item = found;
        return status;
    }
    enum status status = partition_allows(partition, lookup->key, KEY_MISSED);
    return status == STATUS_OK ? STATUS_NOT_FOUND : status;
}

STORE_INLINE enum status partition_peek(struct partition *partition, const struct lookup *lookup,
                                        struct item *item)
{
    return partition_peek_under(partition, partition_lead(partition), lookup, item);
}

STORE_INLINE void partition_note_use(struct partition *partition, const struct item *item)
{
    store_note_use(partition_hot(partition)->store, item);
}

/* What comes before any change: the rules, and room with every reader. */
STORE_INLINE enum status partition_prepare(struct partition *partition, struct bytes key,
                                           size_t value_size)
{
    enum status status = partition_allows(partition, key, KEY_TO_CHANGE);

    if (LIKELY(status == STATUS_OK) && partition_hot(partition)->has_readers)
        status = partition_admit(partition, key.size, value_size);
    return status;
}

/* What comes after an attempt to store a value. */
STORE_INLINE enum status partition_stored(struct partition *partition, enum status status,
                                          const struct lookup *lookup, const struct item *item)
{
    if (UNLIKELY(status != STATUS_OK))
        return partition_refused(partition, status);
    if (partition_hot(partition)->has_readers)
        partition_add_value(partition, lookup, item);
    counter_add(&partition_hot(partition)->counters->puts, 1);
    return STATUS_OK;
}

STORE_INLINE enum status partition_put_under(struct partition *partition, const struct lead *lead,
                                             const struct lookup *lookup, struct store_rules rules,
                                             struct item *item)
{
    if (lead)
        return partition_put_led(partition, lookup, rules, item);

    enum status status = partition_prepare(partition, lookup->key, item->size);
    if (LIKELY(status == STATUS_OK))
        status = store_put(partition_hot(partition)->store, lookup, rules, item);
    return partition_stored(partition, status, lookup, item);
}

STORE_INLINE enum status partition_put(struct partition *partition, const struct lookup *lookup,
                                       struct store_rules rules, struct item *item)
{
    return partition_put_under(partition, partition_lead(partition), lookup, rules, item);
}
