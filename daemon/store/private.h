/* A partition's state, and what the store's files offer each other. */
#pragma once

#include "daemon/base/assert.h"
#include "daemon/store/extent.h"
#include "daemon/store/lease.h"
#include "daemon/store/store.h"

#define NO_TIME UINT64_MAX

enum {
    SPARE_BLOCKS = 3,
    /* A segment's block ends with the pool's clock when it was opened. Offsets fit in 16 bits. */
    SEGMENT_STAMP_AT = BLOCK_SIZE_BYTES - sizeof(uint64_t),
    SEGMENT_CAPACITY = SEGMENT_STAMP_AT,
    GARBAGE_GRADES = 32,
    CHAIN_MAX_KEYS = 64, /* of one bucket with its overflow */
    BATCH_RECORDS = 32
};

/* How badly memory is needed: not at all, soon, by a write that waits, or by one about to fail. */
enum urge { URGE_IDLE, URGE_SOON, URGE_NOW, URGE_LAST };

/* Who asks for a block, as the number of spares that they must leave. */
enum taker { TAKER_UPKEEP = 0, TAKER_EVICTION = 1, TAKER_WRITE = SPARE_BLOCKS };

/* A block of the log, described in that block's line of the pool. */
struct segment {
    struct list in_queue;
    struct list in_grade;
    struct list in_expiry;
    uint64_t expiry_ms; /* no record expires earlier */
    uint16_t start;     /* cleaning or eviction has passed all records before this */
    uint16_t end;
    uint16_t live;
    uint8_t queue;
    uint8_t grade; /* 0 with no garbage, else 1 to GARBAGE_GRADES by its share */
};

struct segment_queue {
    struct list segments; /* oldest first */
    struct segment *open;
    uint64_t weight;       /* the bytes of its live records and their extents */
    uint64_t passed_stamp; /* of the last large value that left its front */
};

/* Cells of one size, cut from blocks. */
struct slab {
    struct list roomy;
    uint32_t cell_size;
    uint64_t blocks;
};

struct expiry {
    struct list waiting; /* segments with records that will expire */
    struct list unswept; /* those that the pass under way has yet to look at */
    struct segment *segment;
    uint16_t cursor;
    uint64_t next_ms;
    uint64_t pass_ms;   /* when the last pass began */
    uint64_t survivors; /* the records that it looked at in vain */
    uint64_t dropped;
};

/* A pass that evicts the stubs whose files are about to go. */
struct clearing {
    struct segment *segment; /* NULL while none is under way */
    uint16_t cursor;
    uint64_t floor;
};

struct tails {
    struct holes holes;
    uint64_t blocks;
};

struct packing {
    struct tail_block *block; /* being emptied */
    uint32_t failures;
    uint64_t retry_ms; /* after too many failures, it rests until this time or this many holes */
    uint64_t retry_pages;
};

/* The blocks gathered so far for a large value that waits. */
struct claim {
    uint32_t blocks;
    uint32_t target;
    uint64_t since_ms;
    uint64_t lapses_ms;
};

struct ghost {
    struct index_bucket *bucket; /* NULL if there is none */
    uint32_t slot;
    uint32_t rank;      /* the queue that it left */
    uint64_t age_bytes; /* evicted from that queue since */
};

/* A ghost is fresh while this part of the memory more in its queue would have kept its key. */
enum { GHOST_FRESH_SHARE = 8 };

/* One of the queues, over all the other partitions. */
struct survey {
    uint64_t weight;
    uint64_t oldest;    /* stamp at a front, or NO_TIME if none has a key to evict */
    uint32_t partition; /* that has it */
};

struct eviction {
    struct survey others[QUEUES];
    uint64_t next_survey[TIERS]; /* by the pool's clock */
    uint64_t evicted_bytes[TIER_QUEUES];
    uint64_t ghost_weight; /* of a key lately evicted from probation, on average */
    double main_share;     /* as the pool had it when this partition last moved the clock */

    /* What the pool has yet to hear of. */
    uint64_t unclocked_bytes;
    uint64_t returned_bytes; /* of keys that came back after probation had evicted them */
    double pull;             /* the bytes that probation should gain, or lose if negative */

    uint64_t spared[QUEUES]; /* the weight of the leased keys passed over since one was not */
    uint64_t refused_since_ms;
    uint64_t refused_last_ms;
    uint64_t retry_ms;
    double device_lead; /* how much more of the device than of the host was filled lately */
};

struct store {
    struct store_hot hot;
    struct pool *pool;
    struct peer *peer;
    struct store_config config;
    struct store_stats stats;
    char decimal[sizeof "-9223372036854775808"];

    bool busy;               /* store_step() may have work */
    bool offer_is_stale;     /* so much has changed that the other partitions must hear at once */
    bool hungry;             /* a write took memory while the pool was low */
    bool hurried;            /* the write that waits is too short to wait long for another worker */
    uint64_t timer_ms;       /* when it has work again if it is not busy */
    uint64_t appends;        /* since the last step */
    uint32_t wanted;         /* a bit for each tier that a write of this partition waits for */
    uint32_t favours[TIERS]; /* the steps left to take for other partitions */

    uint32_t spares[SPARE_BLOCKS];
    uint32_t spare_count;
    struct slab overflow;
    uint64_t unmergeable_at_keys; /* a merge would have made a chain too long */
    uint64_t most_buckets;        /* that the index has ever had */
    uint64_t crowded_until_ms;    /* it grew for a full chain, and must not shrink before then */

    struct segment_queue queues[QUEUE_STUBS + 1];
    struct list grades[GARBAGE_GRADES];
    uint32_t grades_in_use;
    uint64_t garbage;
    uint64_t segments;
    struct segment *victim; /* being cleaned */
    struct expiry expiry;
    struct eviction eviction;

    struct slab extents; /* and tail blocks' descriptions */
    struct list run_lists;
    struct list dead_run_lists; /* whose blocks upkeep has yet to give back */
    struct block_run *scratch_runs;
    uint64_t body_blocks[TIERS];
    int64_t pinned_bytes[TIERS]; /* its part of the arena's `pinned` */
    struct claim claims[TIERS];
    struct packing packing;
    /* The value that a carried put has replaced. Unless reused, it is freed within 1 ms. */
    struct extent *retired;
    uint64_t retired_ms;
    bool retires; /* such a put is under way, so the next extent to be released is retired */
    struct tails tails[TIERS];
    struct leases leases;
    struct store_disk *disk; /* or NULL */
    struct clearing clearing;
};

/* Live records whose buckets are on their way into the cache. */
struct record_batch {
    uint32_t count;
    uint32_t cost; /* in the unit of a step's budget: about the time to move one short record */
    uint8_t *records[BATCH_RECORDS];
    uint64_t hashes[BATCH_RECORDS];
};

static inline uint64_t offset_in_pool(const struct store *store, const void *address)
{
    return (uint64_t)((const uint8_t *)address - store->hot.base);
}

static inline uint32_t block_number(const struct store *store, const void *address)
{
    return (uint32_t)(offset_in_pool(store, address) >> STORE_BLOCK_SHIFT);
}

static inline uint8_t *block_address(const struct store *store, uint64_t block)
{
    return store->hot.base + (block << STORE_BLOCK_SHIFT);
}

static inline struct segment *segment_of(const struct store *store, const uint8_t *record)
{
    return pool_block_line(store->hot.base, block_number(store, record));
}

static inline uint8_t *segment_data(const struct store *store, const struct segment *segment)
{
    return block_address(store, offset_in_pool(store, segment) / CACHE_LINE);
}

static inline bool has_expired(const struct store *store, uint64_t expires_at_ms)
{
    return store_is_past(store, expires_at_ms) && !store->config.may_expire;
}

/* What a live record counts for. */
struct account {
    uint32_t size;
    uint32_t payload; /* the bytes of its key and value */
    struct extent *extent;
    uint64_t expiry_ms;
    bool on_disk;
};

STORE_INLINE struct account account_for(struct record_form form, const struct item *item)
{
    return (struct account){record_form_size(form), form.key_size + item->size, item->extent,
                            item->expires_at_ms, item->on_disk};
}

STORE_INLINE struct item record_read(const uint8_t *record, struct record_form form)
{
    struct item item = record_read_small(record, form);

    if (LIKELY(!record_head_has(form.head, RECORD_IS_LARGE)))
        return item;
    item.extent = record_extent(record, form);
    item.on_disk = !item.extent;
    item.size = item.extent ? item.extent->size : load_u32(item.value + STUB_VALUE_SIZE_AT);
    item.value = item.extent ? NULL : item.value;
    return item;
}

STORE_INLINE struct account account_of(const uint8_t *record)
{
    struct record_form form = record_form_of(record);
    struct item item = record_read(record, form);

    return account_for(form, &item);
}

/* The bytes that a record takes, with its extent. */
STORE_INLINE uint32_t weight_of(struct account account)
{
    return account.size + (account.extent ? account.extent->size : 0);
}

static inline uint64_t tier_weight(const struct store *store, enum tier tier)
{
    return store->queues[tier * TIER_QUEUES + QUEUE_PROBATION].weight +
           store->queues[tier * TIER_QUEUES + QUEUE_MAIN].weight;
}

static inline uint64_t total_weight(const struct store *store)
{
    return tier_weight(store, TIER_HOST) + tier_weight(store, TIER_DEVICE);
}

/* blocks.c: single blocks. Upkeep must move records to free memory, so it has a few spares. */
bool blocks_restock(struct store *store);
bool blocks_take_from_pool(struct store *store, enum tier tier, uint32_t *block);
void blocks_give_to_pool(struct store *store, enum tier tier, uint32_t block);
uint8_t *blocks_take(struct store *store, enum taker taker);
void blocks_give(struct store *store, uint32_t block);

/* slab.c. slab_take() cannot fail after slab_stock() has succeeded. */
void slab_init(struct slab *slab, uint32_t cell_size);
bool slab_stock(struct store *store, struct slab *slab, enum taker taker);
void *slab_take(struct slab *slab);
void slab_give(struct store *store, struct slab *slab, void *cell);

/* index.c. Only index_insert() needs memory, which index_prepare() gets for it. */
struct slot_entry {
    uint16_t tag;
    uint64_t reference;
};
STORE_INLINE uint64_t index_reference(const struct store *store, const uint8_t *record,
                                      uint32_t size)
{
    static const uint8_t class_of_lines[] = {0, 0, 0, 1, 2, 3, 4, 5, 5, 6, 6, 6, 6, 7};
    uint64_t offset = offset_in_pool(store, record);
    uint64_t lines = (offset % CACHE_LINE + size) / CACHE_LINE + 1; /* with the head of any slack */

    return offset / 2 << STORE_CLASS_BITS | class_of_lines[MIN(lines, sizeof class_of_lines - 1)];
}

uint8_t *index_find(const struct store *store, const struct lookup *lookup);
enum status index_prepare(struct store *store, uint64_t hash);
void index_insert(struct store *store, struct index_bucket *bucket, struct slot_entry entry);
void index_replace(struct store *store, uint64_t hash, const uint8_t *old, uint64_t reference);
void index_remove(struct store *store, uint64_t hash, const uint8_t *record);
uint32_t index_list(const struct store *store, const struct index_bucket *bucket,
                    struct slot_entry entries[CHAIN_MAX_KEYS]);
void index_clear(struct store *store, struct index_bucket *bucket);

/* resize.c */
bool index_open(struct store *store);
void index_close(struct store *store);
enum status index_spread(struct store *store);
bool index_wants_growth(const struct store *store);
bool index_grow(struct store *store, uint32_t buckets);
uint64_t index_excess_blocks(const struct store *store, enum urge urge);
uint32_t index_shrink_step(struct store *store);

/* The steps of upkeep each do one batch, and return its cost. */

/* cleaner.c */
bool cleaner_has_work(const struct store *store, enum urge urge);
uint32_t cleaner_step(struct store *store);

/* expiry.c */
void expiry_drop(struct store *store, uint64_t hash, uint8_t *record);
uint64_t expiry_due_ms(const struct store *store, enum urge urge);
uint32_t expiry_step(struct store *store);

/* balance.c. balance_share() is probation's, and balance_learn_from() uses up a ghost. */
double balance_share(const struct pool *pool);
bool balance_counts_hits(const struct pool *pool);
uint32_t balance_first_rank(const struct store *store, const struct ghost *ghost);
void balance_learn_from(struct store *store, const struct ghost *ghost, uint32_t weight);
void balance_tell_pool(struct store *store, uint64_t clock);

/* order.c. A turn says who evicts next. None exists if no partition has a key that it may evict. */
struct turn {
    bool exists;
    uint32_t partition;
    uint32_t queue;
};
uint64_t order_stamp(struct store *store, uint64_t joining_bytes);
void order_publish(struct store *store);
struct turn order_next(struct store *store, enum tier tier, bool hurried);

/* evict.c. A queue has only leased keys if it is empty, or if a whole round has met no other. */
bool evict_is_resting(const struct store *store);
bool evict_has_only_leased(const struct store *store, uint32_t queue);
uint64_t evict_buckets_wanted(const struct store *store);
uint64_t evict_offer(const struct store *store, enum tier tier);
uint32_t evict_step(struct store *store, enum tier tier, struct turn turn);

/* ghost.c */
void ghost_add(struct store *store, uint64_t hash, uint32_t rank);
struct ghost ghost_find(const struct store *store, struct index_bucket *bucket, uint64_t hash);
uint32_t ghost_oldest_slot(const struct store *store, const struct index_bucket *bucket,
                           uint32_t slots);

/* stub.c. stub_clear_after() moves the pass on to the segment after this link of their queue. */
enum spill_result stub_spill(struct store *store, uint64_t hash, uint8_t *record);
void stub_clear_after(struct store *store, const struct list *link);
bool stub_has_work(const struct store *store);
uint32_t stub_step(struct store *store);

/* lease.c. Call lease_covers(), lease_follow() and lease_end() only while leases_exist(). */
bool lease_open(struct store *store);
void lease_pass_time(struct store *store);
bool lease_covers(const struct store *store, uint64_t hash, const uint8_t *record);
void lease_follow(struct store *store, uint64_t hash, const uint8_t *record);
void lease_end(struct store *store, uint64_t hash);

static inline bool is_leased(const struct store *store, uint64_t hash, const uint8_t *record)
{
    return UNLIKELY(leases_exist(&store->leases)) && lease_covers(store, hash, record);
}

/* extent.c */
void extent_release(struct store *store, struct extent *extent);
void extent_free(struct store *store, struct extent *extent);
void extent_free_retired(struct store *store);
uint32_t extent_free_step(struct store *store);
void extent_free_run_lists(struct store *store);

/* reserve.c */
void reserve_drop_claim(struct store *store, enum tier tier);

/* tail.c */
bool tail_allocate(struct store *store, struct extent *extent, bool may_grow);
void tail_free(struct store *store, struct extent *extent);
bool tail_can_pack(const struct store *store, enum urge urge);
uint32_t tail_pack_step(struct store *store);

/*
 * upkeep.c. A change ends with upkeep_note_change(), and a write that finds no room with
 * upkeep_want_room(). Most small writes only set `busy`, and leave it to the next step to tell the
 * other partitions of their few bytes.
 */
void upkeep_note_change(struct store *store);
enum status upkeep_want_room(struct store *store, enum tier tier, uint32_t blocks);

/* Ends every wait for a time, since a clock that was set back would draw it out by as much. */
void upkeep_end_waits(struct store *store);

/* What all partitions could free of the host's memory without evicting. */
struct prospect {
    uint64_t blocks;
    uint64_t expiry_ms; /* from then on, an unknown amount more */
};
struct prospect upkeep_prospect(const struct store *store);
bool upkeep_pool_is_low(const struct store *store);
