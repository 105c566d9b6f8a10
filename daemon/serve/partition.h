/*
 * Changes to a worker's keys: each is checked for its owner, given room in the journal, applied
 * to the store, recorded and counted. STATUS_AGAIN means that nothing has changed yet.
 */
#pragma once

#include "daemon/persist/journal.h"
#include "daemon/serve/server.h"

/* The client chose this worker, but its word is not what decides where a key lives. */
static inline enum status partition_check_key(const struct worker *worker, struct bytes key)
{
    if (UNLIKELY(key.size - 1 >= WIRE_MAX_KEY))
        return key.size == 0 ? STATUS_INVALID : STATUS_TOO_LARGE;
    if (worker->owns_every_key)
        return STATUS_OK;

    const struct server_config *config = &worker->server->config;
    uint64_t hash = placement_hash(key);
    bool ours =
        placement_worker(hash, config->workers) == worker->index &&
        (config->members.count == 1 || placement_node(&config->members, hash) == config->node);
    return ours ? STATUS_OK : STATUS_WRONG_OWNER;
}

static inline enum status partition_prepare(struct worker *worker, struct bytes key,
                                            size_t value_size)
{
    enum status status = partition_check_key(worker, key);

    if (LIKELY(status == STATUS_OK) && worker->journal)
        status = journal_reserve(worker->journal, key.size, value_size);
    return status;
}

/* Counts a refusal, and passes any status on. */
static inline enum status partition_refused(struct worker *worker, enum status status)
{
    if (status == STATUS_FULL)
        counter_add(&worker->counters.rejected_full, 1);
    if (status == STATUS_STORAGE)
        counter_add(&worker->counters.rejected_disk, 1);
    return status;
}

static inline enum status partition_stored(struct worker *worker, enum status status,
                                           struct bytes key, const struct item *item)
{
    if (UNLIKELY(status != STATUS_OK))
        return partition_refused(worker, status);
    if (worker->journal)
        journal_put(worker->journal, key, item);
    counter_add(&worker->counters.puts, 1);
    return STATUS_OK;
}

__attribute__((always_inline)) static inline enum status partition_put(struct worker *worker,
                                                                       const struct lookup *lookup,
                                                                       struct store_rules rules,
                                                                       struct item *item)
{
    enum status status = partition_prepare(worker, lookup->key, item->size);

    if (LIKELY(status == STATUS_OK))
        status = store_put(worker->store, lookup, rules, item);
    return partition_stored(worker, status, lookup->key, item);
}

enum status partition_incr(struct worker *worker, const struct lookup *lookup, int64_t by,
                           int64_t *sum, struct item *item);
enum status partition_touch(struct worker *worker, const struct lookup *lookup,
                            struct store_rules rules, struct item *item);
enum status partition_delete(struct worker *worker, const struct lookup *lookup,
                             struct store_rules rules);
