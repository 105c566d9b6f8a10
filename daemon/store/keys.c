/* Operations on one key, in all the cases that hot.h leaves. */
#include <inttypes.h>
#include <stdio.h>

#include "daemon/store/private.h"

static uint8_t *find_live(struct store *store, const struct lookup *lookup)
{
    uint8_t *record = lookup->hint;

    if (lookup->epoch != store->hot.epoch + 1 || record_is_dead(record) ||
        !bytes_equal(record_key(record), lookup->key))
        record = index_find(store, lookup);
    if (record && has_expired(store, record_expiry_ms(record))) {
        expiry_drop(store, lookup->hash, record);
        upkeep_note_change(store);
        return NULL;
    }
    return record;
}

bool store_peek_any(struct store *store, const struct lookup *lookup, struct item *item)
{
    uint8_t *record = find_live(store, lookup);

    if (!record)
        return false;
    record_read(record, item);
    item->record = record;
    return true;
}

static enum status check_rules(const uint8_t *record, struct store_rules rules)
{
    if (!record)
        return rules.bits & (STORE_IF_PRESENT | STORE_IF_VERSION) ? STATUS_NOT_FOUND : STATUS_OK;
    if (rules.bits & STORE_IF_ABSENT)
        return STATUS_EXISTS;
    if ((rules.bits & STORE_IF_VERSION) && record_version(record) != rules.if_version)
        return STATUS_VERSION_MISMATCH;
    return STATUS_OK;
}

static void keep_from(const uint8_t *record, struct store_rules rules, struct item *item)
{
    if (rules.bits & STORE_KEEP_EXPIRY)
        item->expires_at_ms = record_expiry_ms(record);
    if (rules.bits & STORE_KEEP_FLAGS) {
        struct item old;

        record_read(record, &old);
        item->flags = old.flags;
        item->marks = old.marks;
    }
}

static uint32_t queue_for(const struct item *item, uint32_t rank)
{
    return (item->extent ? item->extent->tier : (uint32_t)TIER_HOST) * TIER_QUEUES + rank;
}

static enum status insert(struct store *store, const struct lookup *lookup, const struct item *item,
                          uint8_t **record)
{
    enum status status = index_prepare(store, lookup->hash);

    if (status != STATUS_OK)
        return status;
    struct ghost ghost = ghost_find(store, lookup->hash);
    uint32_t queue = queue_for(item, evict_first_rank(store, &ghost));
    *record = segment_append(store, queue, record_size_for(lookup->key, item), TAKER_WRITE);
    if (!*record)
        return STATUS_AGAIN;
    record_write(*record, lookup->key, item);
    segment_admit(store, *record);
    evict_learn_from(store, &ghost, (uint32_t)lookup->key.size + item->size);
    index_insert(store, store_bucket_of(&store->hot, lookup->hash),
                 index_entry(store, lookup->hash, *record));
    store->stats.keys++;
    store->appends++;
    return STATUS_OK;
}

/* A key keeps its hits and its queue, and its place too if the new record fits there. */
static enum status replace(struct store *store, const struct lookup *lookup,
                           const struct item *item, uint8_t **record)
{
    uint8_t *old = *record;
    struct extent *old_extent = record_extent(old);
    uint32_t old_size = record_size(old);
    uint32_t old_queue = segment_of(store, old)->queue;
    uint32_t hits = record_hits(old);
    uint32_t size = record_size_for(lookup->key, item);
    uint32_t queue = queue_for(item, old_queue % TIER_QUEUES);
    uint32_t reused = size <= old_size && queue == old_queue ? size : 0;

    if (!reused) {
        *record = segment_append(store, queue, size, TAKER_WRITE);
        if (!*record)
            return STATUS_AGAIN;
        store->appends++;
    }
    segment_disown(store, old);
    record_write(*record, lookup->key, item);
    record_set_hits(*record, hits);
    store_count_hit(&store->hot, *record);
    segment_admit(store, *record);
    if (reused < old_size) {
        index_replace(store, lookup->hash, old, *record);
        segment_discard(store, old + reused, old_size - reused);
    }
    if (old_extent)
        extent_release(store, old_extent);
    return STATUS_OK;
}

/* Stores *item in place of `record`, which may be NULL, and points it at the stored value. */
static enum status write_item(struct store *store, const struct lookup *lookup, uint8_t *record,
                              struct item *item)
{
    enum status status =
        record ? replace(store, lookup, item, &record) : insert(store, lookup, item, &record);

    if (status == STATUS_AGAIN)
        return upkeep_want_room(store, TIER_HOST, 1);
    if (status != STATUS_OK)
        return status == STATUS_FULL ? index_spread(store) : status;
    item->value = item->extent ? NULL : record_value(record).data;
    upkeep_note_change(store);
    return STATUS_OK;
}

static void delete_record(struct store *store, const struct lookup *lookup, uint8_t *record)
{
    segment_drop(store, lookup->hash, record);
    upkeep_note_change(store);
}

enum status store_put_any(struct store *store, const struct lookup *lookup,
                          struct store_rules rules, struct item *item)
{
    if (lookup->key.size == 0 || lookup->key.size > RECORD_MAX_KEY)
        return STATUS_INVALID;
    if (item->extent)
        item->size = item->extent->size;
    else if (item->size > STORE_MAX_SMALL)
        return STATUS_TOO_LARGE;

    uint8_t *record = find_live(store, lookup);
    enum status status = check_rules(record, rules);
    if (status != STATUS_OK)
        return status;
    if (record)
        keep_from(record, rules, item);
    if (!(rules.bits & STORE_RESTORE))
        item->version = store->hot.next_version;

    if (!has_expired(store, item->expires_at_ms))
        status = write_item(store, lookup, record, item);
    else if (record)
        delete_record(store, lookup, record);
    if (status == STATUS_OK)
        store_skip_versions(store, item->version + 1);
    return status;
}

enum status store_touch(struct store *store, const struct lookup *lookup, struct store_rules rules,
                        struct item *item)
{
    uint8_t *record = find_live(store, lookup);
    enum status status = record ? check_rules(record, rules) : STATUS_NOT_FOUND;
    struct item touched;

    if (status != STATUS_OK)
        return status;
    record_read(record, &touched);
    touched.expires_at_ms = item->expires_at_ms;
    touched.flags = item->flags;
    touched.marks = item->marks;
    keep_from(record, rules, &touched);
    status = write_item(store, lookup, record, &touched);
    if (status == STATUS_OK)
        *item = touched;
    return status;
}

static bool parse_decimal(const struct item *item, int64_t *number)
{
    if (item->extent || item->size == 0)
        return false;
    bool negative = item->value[0] == '-';
    int64_t sum = 0;

    for (uint32_t i = negative; i < item->size; i++) {
        int digit = item->value[i] - '0';

        if (digit < 0 || digit > 9 || __builtin_mul_overflow(sum, 10, &sum) ||
            __builtin_add_overflow(sum, negative ? -digit : digit, &sum))
            return false;
    }
    *number = sum;
    return item->size > (uint32_t)negative;
}

enum status store_incr(struct store *store, const struct lookup *lookup, int64_t by, int64_t *sum,
                       struct item *item)
{
    struct item counter = {.expires_at_ms = item->expires_at_ms};
    int64_t number = 0;

    if (store_peek(store, lookup, &counter) && !parse_decimal(&counter, &number))
        return STATUS_NOT_A_NUMBER;
    if (__builtin_add_overflow(number, by, &number))
        return STATUS_OVERFLOW;
    /* Not on the stack: if the expiry has passed, the item goes on pointing here. */
    counter.value = (const uint8_t *)store->decimal;
    counter.size = (uint32_t)snprintf(store->decimal, sizeof store->decimal, "%" PRId64, number);

    enum status status = store_put_any(store, lookup, (struct store_rules){0}, &counter);
    if (status == STATUS_OK) {
        *sum = number;
        *item = counter;
    }
    return status;
}

enum status store_delete(struct store *store, const struct lookup *lookup, struct store_rules rules)
{
    uint8_t *record = find_live(store, lookup);
    enum status status = record ? check_rules(record, rules) : STATUS_NOT_FOUND;

    if (status == STATUS_OK)
        delete_record(store, lookup, record);
    return status;
}
