/* Stubs have a queue of their own, which eviction never looks at. They go when their files do. */
#include "daemon/store/segment_private.h"

enum { STUB_MEMORY_SHARE = 4 }; /* stubs take at most this part of the memory */

void store_set_disk(struct store *store, struct store_disk *disk)
{
    if (disk) {
        ASSERT(store->extents.blocks == 0);
        slab_init(&store->extents, ROUND_UP(sizeof(struct extent) + sizeof(struct disk_place),
                                            _Alignof(struct tail_block)));
    }
    store->disk = disk;
    store->clearing.segment = NULL;
}

struct disk_place store_place_of(const struct item *item)
{
    if (item->on_disk)
        return (struct disk_place){load_u64(item->value + STUB_PLACE_AT),
                                   load_u64(item->value + STUB_CHECKSUM_AT)};
    return item->extent && item->extent->has_place ? item->extent->place[0]
                                                   : (struct disk_place){0};
}

void store_set_place(struct extent *extent, struct disk_place place)
{
    extent->has_place = true;
    extent->place[0] = place;
}

bool store_may_load_ahead(const struct store *store, uint32_t size)
{
    const struct arena *host = &store->pool->arenas[TIER_HOST];

    return atomic_load(&host->pinned) + size / BLOCK_SIZE_BYTES < arena_capacity(host) / 2;
}

static void make_stub(struct item *item, uint8_t stub[STUB_SIZE], struct disk_place place)
{
    store_u32(stub + STUB_VALUE_SIZE_AT, item->size);
    store_u64(stub + STUB_PLACE_AT, place.at);
    store_u64(stub + STUB_CHECKSUM_AT, place.checksum);
    item->value = stub;
    item->extent = NULL;
    item->on_disk = true;
}

enum status store_restore_stub(struct store *store, const struct lookup *lookup, struct item item,
                               struct disk_place place)
{
    uint8_t stub[STUB_SIZE];

    make_stub(&item, stub, place);
    return store_put_any(store, lookup,
                         (struct store_rules){.bits = STORE_IF_ABSENT | STORE_RESTORE}, &item);
}

/* Gives a key another record, in another queue. Returns NULL if there is no room for it. */
static uint8_t *exchange(struct store *store, uint64_t hash, uint8_t *old, struct item *item,
                         uint32_t queue)
{
    struct segment *segment = segment_of(store, old);
    struct bytes key = record_key(old);
    struct record_form form = record_form_for(key.size, item);
    struct account before = account_of(old);
    struct account after = account_for(form, item);
    uint8_t *record =
        segment_append(store, queue, after.size, item->on_disk ? TAKER_EVICTION : TAKER_WRITE);

    if (!record)
        return NULL;
    record_write(record, form, 0, key, item);
    segment_admit(store, segment_of(store, record), after);
    index_replace(store, hash, old, index_reference(store, record, after.size));
    segment_disown(store, segment, before);
    segment_discard(store, segment, old, before.size);
    if (before.extent)
        extent_release(store, before.extent);
    return record;
}

enum spill_result stub_spill(struct store *store, uint64_t hash, uint8_t *record)
{
    struct item item = record_read(record, record_form_of(record));
    uint8_t stub[STUB_SIZE];

    if (!item.extent || item.size < store->disk->min_value)
        return SPILL_REFUSED;

    struct disk_place place = store_place_of(&item);
    enum spill_result result = store->disk->spill(store->disk, record_key(record), &item, &place);
    if (result != SPILL_DONE)
        return result;
    store_set_place(item.extent, place);
    make_stub(&item, stub, place);
    return exchange(store, hash, record, &item, QUEUE_STUBS) ? SPILL_DONE : SPILL_REFUSED;
}

static uint8_t *find_stub(const struct store *store, const struct lookup *lookup, uint64_t at,
                          struct item *item)
{
    uint8_t *record = index_find(store, lookup);

    if (!record)
        return NULL;
    *item = record_read(record, record_form_of(record));
    return item->on_disk && store_place_of(item).at == at ? record : NULL;
}

void store_note_written(struct store *store, const struct lookup *lookup, struct extent *extent,
                        struct disk_place place)
{
    struct item item;
    uint8_t *record = find_stub(store, lookup, place.at, &item);

    if (record)
        store_u64(record + (item.value - record) + STUB_CHECKSUM_AT, place.checksum);
    if (extent->place->at == place.at)
        store_set_place(extent, place);
}

/*
 * The value joins the queues as if its key had been put again. The get that caused the load stands
 * for that put, so its hit is taken back.
 */
enum status store_attach(struct store *store, const struct lookup *lookup, uint64_t at,
                         struct extent *extent)
{
    struct item item;
    uint8_t *record = find_stub(store, lookup, at, &item);

    if (!record)
        return STATUS_NOT_FOUND;
    store_set_place(extent, store_place_of(&item));
    item.on_disk = false;
    item.extent = extent;

    uint32_t hits = record_hits(record);
    struct ghost ghost =
        ghost_find(store, store_bucket_of(&store->hot, lookup->hash), lookup->hash);
    uint32_t rank = ghost.bucket ? balance_first_rank(store, &ghost) : QUEUE_PROBATION;
    record = exchange(store, lookup->hash, record, &item, extent->tier * TIER_QUEUES + rank);
    if (!record)
        return upkeep_want_room(store, TIER_HOST, 1);

    record_set_hits(record, hits - (hits > 0));
    if (ghost.bucket)
        balance_learn_from(store, &ghost, weight_of(account_of(record)));
    extent->stamp = order_stamp(store, extent->size);
    if (leases_exist(&store->leases))
        lease_follow(store, lookup->hash, record);
    upkeep_note_change(store);
    return STATUS_OK;
}

static bool drop(struct store *store, uint64_t hash, uint8_t *record)
{
    if (store->config.may_evict &&
        !store->config.may_evict(store->config.context, record_key(record)))
        return false;
    store->stats.evictions++;
    store->stats.leases_broken += is_leased(store, hash, record);
    segment_drop(store, hash, record);
    return true;
}

bool store_drop_stub(struct store *store, const struct lookup *lookup, uint64_t at)
{
    struct item item;
    uint8_t *record = find_stub(store, lookup, at, &item);

    if (record && !drop(store, lookup->hash, record))
        return false;
    upkeep_note_change(store);
    return true;
}

void stub_clear_after(struct store *store, const struct list *link)
{
    bool is_last = link->next == &store->queues[QUEUE_STUBS].segments;

    store->clearing.segment = is_last ? NULL : LIST_FIRST_OF(link, struct segment, in_queue);
    store->clearing.cursor = 0;
}

void store_clear_stubs_below(struct store *store, uint64_t floor)
{
    store->clearing.floor = floor;
    stub_clear_after(store, &store->queues[QUEUE_STUBS].segments);
    store->busy = true;
}

bool store_is_clearing_stubs(const struct store *store)
{
    return store->clearing.segment != NULL;
}

/* Returns false if the pass has to wait at this record. */
static bool clear_one(struct store *store, uint64_t hash, uint8_t *record)
{
    struct item item = record_read(record, record_form_of(record));

    if (store_place_of(&item).at >= store->clearing.floor)
        return true;
    if (!is_leased(store, hash, record))
        return drop(store, hash, record);
    store->disk->fetch(store->disk, record_key(record), &item);
    return false;
}

/* A record that moves meanwhile goes to the end of the queue, which the pass has yet to reach. */
static uint32_t clear_step(struct store *store)
{
    struct clearing *clearing = &store->clearing;
    struct segment *segment = clearing->segment;
    struct record_batch batch;

    if (clearing->cursor == segment->end) {
        stub_clear_after(store, &segment->in_queue);
        return 1;
    }
    clearing->cursor = segment_gather(store, segment, clearing->cursor, false, &batch);
    for (uint32_t i = 0; i < batch.count; i++) {
        if (!clear_one(store, batch.hashes[i], batch.records[i])) {
            clearing->cursor = (uint16_t)(batch.records[i] - segment_data(store, segment));
            return 0;
        }
    }
    return batch.cost;
}

static bool stubs_are_too_many(const struct store *store)
{
    const struct pool_config *config = &store->pool->config;

    return store->queues[QUEUE_STUBS].weight >
           config->size / config->partitions / STUB_MEMORY_SHARE;
}

static uint32_t trim_step(struct store *store)
{
    struct segment *front =
        LIST_FIRST_OF(&store->queues[QUEUE_STUBS].segments, struct segment, in_queue);
    struct record_batch batch;
    uint16_t cursor = segment_gather(store, front, front->start, false, &batch);

    for (uint32_t i = 0; i < batch.count; i++) {
        bool last = front->live == record_size(batch.records[i]);

        if (!drop(store, batch.hashes[i], batch.records[i]))
            return 0;
        if (last) /* the segment may be gone */
            return batch.cost;
    }
    segment_set_start(store, front, cursor);
    return batch.cost;
}

/*
 * No stub is dropped while eviction is off, as it is during recovery. The journal's replay would
 * otherwise find the key absent, and could store an older value for it.
 */
bool stub_has_work(const struct store *store)
{
    return store->hot.evict && (store->clearing.segment || stubs_are_too_many(store));
}

uint32_t stub_step(struct store *store)
{
    return store->clearing.segment ? clear_step(store) : trim_step(store);
}
