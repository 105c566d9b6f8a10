/* Operations on one key, in all the cases that hot.h leaves. */
#include <inttypes.h>
#include <stdio.h>

#include "daemon/store/segment_private.h"

STORE_INLINE uint8_t *find_live(struct store *store, const struct lookup *lookup)
{
    uint8_t *record = lookup->hint;

    if (!store_hint_is_a_record(&store->hot, lookup) ||
        !store_record_has_key(record, record_form_of(record), lookup->key))
        record = store_surely_lacks(&store->hot, lookup) ? NULL : index_find(store, lookup);
    if (record && UNLIKELY(has_expired(store, record_expiry_ms(record)))) {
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
    *item = record_read(record, record_form_of(record));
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
        struct item old = record_read_small(record, record_form_of(record));

        item->flags = old.flags;
        item->marks = old.marks;
    }
}

static uint32_t queue_for(const struct item *item, uint32_t rank)
{
    if (UNLIKELY(item->on_disk))
        return QUEUE_STUBS;
    return (item->extent ? item->extent->tier : (uint32_t)TIER_HOST) * TIER_QUEUES + rank;
}

static enum status insert(struct store *store, const struct lookup *lookup, struct item *item)
{
    struct record_form form = record_form_for(lookup->key.size, item);
    struct account account = account_for(form, item);
    enum status status = index_prepare(store, lookup->hash);

    if (status != STATUS_OK)
        return status;
    struct index_bucket *bucket = store_bucket_of(&store->hot, lookup->hash);
    struct ghost ghost = ghost_find(store, bucket, lookup->hash);
    uint32_t queue =
        queue_for(item, ghost.bucket ? balance_first_rank(store, &ghost) : QUEUE_PROBATION);
    uint8_t *record = segment_append(store, queue, account.size, TAKER_WRITE);
    if (!record)
        return STATUS_AGAIN;
    record_write(record, form, 0, lookup->key, item);
    segment_admit(store, segment_of(store, record), account);
    if (ghost.bucket)
        balance_learn_from(store, &ghost, weight_of(account));
    if (UNLIKELY(item->extent))
        item->extent->stamp = order_stamp(store, item->size);
    index_insert(store, bucket,
                 (struct slot_entry){bucket_tag(lookup->hash),
                                     index_reference(store, record, account.size)});
    store->offer_is_stale |= store->stats.keys++ == 0;
    store->appends++;
    return STATUS_OK;
}

/* A key keeps its hits and its queue, and its place too if the new record fits there. */
STORE_INLINE enum status replace(struct store *store, const struct lookup *lookup, uint8_t *old,
                                 struct item *item)
{
    struct segment *segment = segment_of(store, old);
    struct record_form form = record_form_for(lookup->key.size, item);
    struct account before = account_of(old);
    struct account after = account_for(form, item);
    uint32_t hits = MIN(record_hits(old) + store->hot.evict, RECORD_HITS / RECORD_HIT);
    uint32_t queue = queue_for(item, segment->queue % TIER_QUEUES);
    uint32_t room = before.size + segment_slack_at(store, segment, old + before.size);
    uint8_t *record = old;

    if (after.size > room || UNLIKELY(queue != segment->queue)) {
        record = segment_append(store, queue, after.size, TAKER_WRITE);
        if (!record)
            return STATUS_AGAIN;
        store->appends++;
    }
    if (UNLIKELY(after.extent))
        after.extent->stamp = record != old   ? order_stamp(store, item->size)
                              : before.extent ? before.extent->stamp
                                              : 0;
    segment_disown(store, segment, before);
    record_write(record, form, hits, lookup->key, item);
    segment_admit(store, segment_of(store, record), after);
    if (index_reference(store, record, after.size) != index_reference(store, old, before.size))
        index_replace(store, lookup->hash, old, index_reference(store, record, after.size));
    if (record == old)
        segment_resize(store, segment, record, before.size, after.size, room);
    else
        segment_discard(store, segment, old, before.size);
    if (UNLIKELY(before.extent)) {
        extent_release(store, before.extent);
        store->offer_is_stale = true;
    }
    return STATUS_OK;
}

/* Stores *item in place of `record`, which may be NULL, and points it at the stored value. */
STORE_INLINE enum status write_item(struct store *store, const struct lookup *lookup,
                                    uint8_t *record, struct item *item)
{
    enum status status =
        record ? replace(store, lookup, record, item) : insert(store, lookup, item);

    if (UNLIKELY(status == STATUS_AGAIN))
        return upkeep_want_room(store, TIER_HOST, 1);
    if (UNLIKELY(status != STATUS_OK))
        return status == STATUS_FULL ? index_spread(store) : status;
    store->busy = true;
    if (UNLIKELY(store->offer_is_stale || item->extent))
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
    else if (item->size > STORE_MAX_SMALL && !item->on_disk)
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
        store->hot.next_version = MAX(store->hot.next_version, item->version + 1);
    return status;
}

enum status store_touch(struct store *store, const struct lookup *lookup, struct store_rules rules,
                        struct item *item)
{
    uint8_t *record = find_live(store, lookup);
    enum status status = record ? check_rules(record, rules) : STATUS_NOT_FOUND;

    if (status != STATUS_OK)
        return status;
    struct item touched = record_read(record, record_form_of(record));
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
    if (item->extent || item->on_disk || item->size == 0)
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
