#include "daemon/partition/private.h"

enum { COUNT_BUCKETS = 1024 };

static void count_key(struct lead *lead, uint32_t slot, int change)
{
    lead->keys[slot] += (uint32_t)change;
    if (lead->leads[slot])
        lead->led_keys += (uint64_t)(int64_t)change;
}

static bool count_found(void *context, struct bytes key, const struct item *item)
{
    (void)item;
    count_key(context, lead_slot_of(context, key), 1);
    return true;
}

enum status partition_start_leading(struct partition *partition, struct lead *lead,
                                    struct error *err)
{
    partition->hot.lead = lead;
    if (readers_note_change(partition, err) != STATUS_OK) {
        partition_stop_leading(partition);
        return err->status;
    }
    for (uint64_t cursor = 0;
         store_scan(partition->hot.store, &cursor, COUNT_BUCKETS, count_found, lead);)
        continue;
    return STATUS_OK;
}

void partition_stop_leading(struct partition *partition)
{
    struct error cannot_fail;

    partition->hot.lead = NULL;
    readers_note_change(partition, &cannot_fail);
}

static void send_change(struct partition *partition, uint32_t slot, enum change_kind kind,
                        const struct lookup *lookup, const struct item *item)
{
    struct lead *lead = partition->hot.lead;
    uint64_t mark = lead->ops->add(lead, slot, kind, lookup->key, item);

    if (mark != 0)
        unsettled_add(partition->unsettled, lookup->hash, mark);
}

static void send_removal(struct partition *partition, uint32_t slot, const struct lookup *lookup)
{
    send_change(partition, slot, CHANGE_DELETE, lookup, &(struct item){0});
}

static enum status admit_removal(struct partition *partition, uint32_t slot)
{
    struct lead *lead = partition->hot.lead;

    return lead->ops->may_remove(lead, slot) ? STATUS_OK : STATUS_AGAIN;
}

/* The rules for a client's operation. The key is then live in *item, or STATUS_NOT_FOUND. */
static enum status enter(struct partition *partition, const struct lookup *lookup,
                         struct item *item)
{
    struct lead *lead = partition->hot.lead;
    uint64_t hash = placement_hash(lookup->key);
    uint32_t slot = partition->slot = (uint32_t)hash & lead->slot_mask;
    enum status status = partition_check_key(lookup->key);

    if (status != STATUS_OK)
        return status;
    if (placement_worker(hash, partition->config.workers) != partition->config.worker)
        return STATUS_WRONG_OWNER;
    if (!lead_is_open(lead, slot))
        return lead->ops->explain(lead, slot);
    if (!store_peek(partition->hot.store, lookup, item))
        return STATUS_NOT_FOUND;
    if (!partition_has_expired(partition, item))
        return STATUS_OK;

    status = admit_removal(partition, slot);
    if (status == STATUS_OK)
        status = partition_apply(partition, slot, CHANGE_DELETE, lookup, item);
    if (status != STATUS_OK)
        return status;
    partition->expirations++;
    send_removal(partition, slot, lookup);
    return STATUS_NOT_FOUND;
}

/*
 * This copy may have dropped the key by itself. The miss then goes to the others as a removal, or
 * the key could come back at the next failover.
 */
static enum status report_miss(struct partition *partition, const struct lookup *lookup)
{
    if (!partition->hot.lead->has_holes[partition->slot])
        return STATUS_NOT_FOUND;
    if (admit_removal(partition, partition->slot) != STATUS_OK)
        return STATUS_AGAIN;
    send_removal(partition, partition->slot, lookup);
    return STATUS_NOT_FOUND;
}

bool lead_confirms_loss(struct partition *partition, const struct lookup *lookup)
{
    struct lead *lead = partition->hot.lead;
    uint32_t slot = lead_slot_of(lead, lookup->key);

    if (admit_removal(partition, slot) != STATUS_OK)
        return false;
    if (lead->has_holes[slot] && !store_peek(partition->hot.store, lookup, &(struct item){0}))
        send_removal(partition, slot, lookup);
    return true;
}

enum status partition_peek_led(struct partition *partition, const struct lookup *lookup,
                               struct item *item)
{
    enum status status = enter(partition, lookup, item);

    return status == STATUS_NOT_FOUND ? report_miss(partition, lookup) : status;
}

enum status lead_begin(struct partition *partition, enum change_kind kind,
                       const struct lookup *lookup, size_t value_size)
{
    struct lead *lead = partition->hot.lead;
    struct item old = {0};
    enum status status = enter(partition, lookup, &old);

    if (status != STATUS_OK && status != STATUS_NOT_FOUND)
        return status;
    partition->had_key = status == STATUS_OK;

    struct lead_write write = {.slot = partition->slot,
                               .size = lookup->key.size + value_size,
                               .removes = kind == CHANGE_DELETE};
    write.growth = partition->had_key ? value_size - MIN(value_size, (size_t)old.size) : write.size;
    return lead->ops->admit(lead, &write);
}

enum status lead_end(struct partition *partition, enum status status, enum change_kind kind,
                     const struct lookup *lookup, const struct item *item)
{
    if (status != STATUS_OK)
        return status == STATUS_NOT_FOUND ? report_miss(partition, lookup) : status;
    count_key(partition->hot.lead, partition->slot, (kind != CHANGE_DELETE) - partition->had_key);
    send_change(partition, partition->slot, kind, lookup, item);
    return STATUS_OK;
}

enum status partition_apply(struct partition *partition, uint32_t slot, enum change_kind kind,
                            const struct lookup *lookup, struct item *item)
{
    struct store *store = partition->hot.store;
    struct item old;
    bool had_key = store_peek(store, lookup, &old);
    enum status status = STATUS_OK;

    if (kind != CHANGE_PUT && (!had_key || (kind == CHANGE_TOUCH && old.version != item->version)))
        return STATUS_OK;
    if (kind == CHANGE_DELETE)
        status = readers_admit_removal(partition, lookup->key.size);
    else if (partition->readers)
        status = partition_admit(partition, lookup->key.size, kind == CHANGE_PUT ? item->size : 0);
    if (status != STATUS_OK)
        return status;

    if (kind == CHANGE_PUT)
        status = store_put(store, lookup, (struct store_rules){.bits = STORE_RESTORE}, item);
    else if (kind == CHANGE_TOUCH)
        status = store_touch(store, lookup, (struct store_rules){0}, item);
    else
        status = store_delete(store, lookup, (struct store_rules){0});
    if (status != STATUS_OK)
        return status;

    if (kind != CHANGE_PUT)
        readers_add_change(partition, kind, lookup,
                           kind == CHANGE_TOUCH ? item : &(struct item){0});
    else if (partition->readers)
        partition_add_value(partition, lookup, item);
    count_key(partition->hot.lead, slot, (kind != CHANGE_DELETE) - had_key);
    return STATUS_OK;
}

void partition_restate(struct partition *partition, uint32_t slot, const struct lookup *lookup)
{
    struct item item;

    if (store_peek(partition->hot.store, lookup, &item))
        send_change(partition, slot, CHANGE_PUT, lookup, &item);
    else
        send_removal(partition, slot, lookup);
}

void partition_skip_versions(struct partition *partition, uint64_t next_version)
{
    store_skip_versions(partition->hot.store, next_version);
}

/*
 * An eviction that cannot be sent is made all the same. It may be making room for a peer's change,
 * and that must never wait for this node's own.
 */
bool lead_lets_go(struct partition *partition, struct bytes key, bool evicts)
{
    struct lead *lead = partition->hot.lead;
    uint32_t slot = lead_slot_of(lead, key);
    bool sends = lead->ops->may_remove(lead, slot);
    struct lookup lookup;

    if ((!sends && !evicts) || !readers_add_eviction(partition, key))
        return false;
    count_key(lead, slot, -1);
    lead->has_holes[slot] |= !sends;
    store_prefetch_bucket(partition->hot.store, key, &lookup);
    if (sends)
        send_removal(partition, slot, &lookup);
    return true;
}

/* A caller whose map is old is told so first, since a newer one may spare it the wait. */
static enum status explain_slots(struct lead *lead, const struct slot_set *slots)
{
    enum status status = STATUS_INVALID;

    for (uint32_t slot = 0; slot <= lead->slot_mask && status != STATUS_WRONG_OWNER; slot++) {
        if (!slot_set_has(slots, slot))
            continue;
        enum status own = lead->ops->explain(lead, slot);
        status = status == STATUS_AGAIN && own != STATUS_WRONG_OWNER ? status : own;
    }
    return status;
}

enum status partition_cover(struct partition *partition, bool of_backups, struct listing_head *head)
{
    struct lead *lead = partition->hot.lead;
    struct slot_set wanted = head->slots;
    bool any = false;

    *head = (struct listing_head){.seed = partition->config.hash_seed,
                                  .workers = partition->config.workers,
                                  .epoch = lead->epoch};
    for (uint32_t word = 0; word < COUNT_OF(wanted.words); word++) {
        for (uint64_t left = wanted.words[word]; left != 0; left &= left - 1) {
            uint32_t slot = word * 64 + (uint32_t)__builtin_ctzll(left);
            if (of_backups ? !lead->ops->follows(lead, slot) : !lead_is_open(lead, slot))
                continue;
            slot_set_put(&head->slots, slot, true);
            head->has_holes |= !of_backups && lead->has_holes[slot];
            any = true;
        }
    }
    if (any)
        return STATUS_OK;
    return of_backups ? STATUS_WRONG_OWNER : explain_slots(lead, &wanted);
}

struct covered_scan {
    const struct lead *lead;
    const struct slot_set *slots;
    store_visitor *visit;
    void *context;
};

static bool visit_if_covered(void *context, struct bytes key, const struct item *item)
{
    const struct covered_scan *scan = context;

    return !slot_set_has(scan->slots, lead_slot_of(scan->lead, key)) ||
           scan->visit(scan->context, key, item);
}

bool lead_scan(struct partition *partition, const struct slot_set *slots, uint64_t *cursor,
               uint32_t buckets, store_visitor *visit, void *context)
{
    struct covered_scan scan = {partition->hot.lead, slots, visit, context};

    return store_scan(partition->hot.store, cursor, buckets, visit_if_covered, &scan);
}

/* A cache's backup may have a key that its primary has dropped, so a clear must reach it too. */
enum status partition_clear_key(struct partition *partition, const struct lookup *lookup)
{
    struct lead *lead = partition->hot.lead;
    uint32_t slot = lead ? lead_slot_of(lead, lookup->key) : 0;

    if (!lead || lead->leads[slot])
        return partition_delete(partition, lookup, (struct store_rules){0});
    if (!partition->config.evict)
        return STATUS_NOT_FOUND;

    enum status status = partition_apply(partition, slot, CHANGE_DELETE, lookup, &(struct item){0});
    lead->has_holes[slot] = true;
    return status == STATUS_OK ? STATUS_NOT_FOUND : status;
}
