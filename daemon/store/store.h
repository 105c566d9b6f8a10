/*
 * One worker's partition of the keys. It has no I/O, threads or clock of its own.
 *
 * Threads: only the worker that owns it, except where noted. No call blocks, and each does a
 * bounded amount of work.
 *
 * A call that needs memory returns STATUS_AGAIN when room can be made but is not there yet:
 * nothing has changed, and the caller runs store_step() and tries again. STATUS_FULL is final.
 */
#pragma once

#include "daemon/store/item.h"
#include "daemon/store/pool.h"

enum { STORE_MAX_BRIEF = 256 << 10, STORE_MAX_LEASE_MS = 30000 };

struct store;

struct store_config {
    uint32_t partition;
    uint64_t hash_seed;
    uint64_t first_version; /* versions count up from here */
    bool evict;
    /*
     * Called from store_step() before a live key is evicted. If it returns false the key stays for
     * now; once it has refused for two seconds, writes that need room get STATUS_FULL.
     */
    bool (*may_evict)(void *context, struct bytes key);
    /*
     * If this is set, the owner decides when a key expires, and to all other calls a key past its
     * time is live. store_step() asks before it drops such a key, and after a refusal asks again.
     */
    bool (*may_expire)(void *context, struct bytes key);
    void *context;
};

enum status store_open(struct pool *pool, const struct store_config *config, struct store **store,
                       struct error *err);

/* Its blocks stay taken until pool_close(), so a partition is opened once in a pool's life. */
void store_close(struct store *store);

/* Sets the Unix time that all other calls take as now. It may go back. */
void store_set_time(struct store *store, uint64_t now_ms);

void store_set_evict(struct store *store, bool evict);

/* A key on its way through the pipeline. */
struct lookup {
    struct bytes key;
    uint64_t hash;
    void *hint;          /* the bucket after stage one, the likely record after stage two */
    uint32_t epoch;      /* tells whether the hint still holds, since writes may come between */
    uint32_t size_class; /* of that record */
};

/* Stage one: hashes the key and prefetches its bucket. Every lookup starts here. */
STORE_INLINE void store_prefetch_bucket(const struct store *store, struct bytes key,
                                        struct lookup *lookup);

/* The same in two steps, for a caller that prefetches lookup->hint itself. */
STORE_INLINE void store_hash_key(const struct store *store, struct bytes key,
                                 struct lookup *lookup);
STORE_INLINE void store_find_bucket(const struct store *store, struct lookup *lookup);

/*
 * Stage two, which may be left out: matches tags and prefetches the record. For about one key in
 * seventy it gets only as far as an overflow bucket, and returns true. Calling it again for those,
 * a little later, saves each a wait for memory that costs as much as ten operations.
 */
STORE_INLINE bool store_prefetch_record(const struct store *store, struct lookup *lookup);

/* The same for a caller that passes lookup->hint to store_prefetch_lines() itself. */
STORE_INLINE bool store_find_record(const struct store *store, struct lookup *lookup);

/* After stage two: a further line that a write of the key may need. */
STORE_INLINE const void *store_accounts_of(const struct store *store, const struct lookup *lookup);

/* Stage three, which may be left out too: prefetches the rest of a record of over two lines. */
STORE_INLINE void store_prefetch_rest(const struct lookup *lookup);

/* Whether an expiry time, which may be 0 for never, has come. */
STORE_INLINE bool store_is_past(const struct store *store, uint64_t expires_at_ms);

/*
 * store_get() is store_peek() and then store_note_use(), which counts a hit for eviction. A miss
 * leaves *item as it was.
 */
STORE_INLINE bool store_get(struct store *store, const struct lookup *lookup, struct item *item);
STORE_INLINE bool store_peek(struct store *store, const struct lookup *lookup, struct item *item);
STORE_INLINE void store_note_use(struct store *store, const struct item *item);

/*
 * Has eviction pass over a key that a peek has just found, for up to STORE_MAX_LEASE_MS. It does
 * nothing if leases have reached their bounds, and never shortens a lease. A lease is broken only
 * for a write that can get its memory in no other way.
 */
void store_lease(struct store *store, const struct lookup *lookup, const struct item *item,
                 uint64_t lease_ms);

enum store_rule {
    STORE_IF_ABSENT = 1 << 0,  /* else STATUS_EXISTS */
    STORE_IF_PRESENT = 1 << 1, /* else STATUS_NOT_FOUND */
    STORE_IF_VERSION = 1 << 2, /* else STATUS_NOT_FOUND or STATUS_VERSION_MISMATCH */
    STORE_KEEP_EXPIRY = 1 << 3,
    STORE_KEEP_FLAGS = 1 << 4, /* and marks */
    STORE_RESTORE = 1 << 5     /* keep item's version; later ones will be above it */
};

struct store_rules {
    uint32_t bits;
    uint64_t if_version;
};

/*
 * Stores *item, and on STATUS_OK updates it to what was stored. The store takes its own pin on
 * an extent; the caller keeps the one it has. On any other status the old value stays.
 * An expiry that has passed is STATUS_OK, and leaves the key absent.
 */
STORE_INLINE enum status store_put(struct store *store, const struct lookup *lookup,
                                   struct store_rules rules, struct item *item);

/* Takes expiry, flags and marks from *item, which then describes the value. Keeps the version. */
enum status store_touch(struct store *store, const struct lookup *lookup, struct store_rules rules,
                        struct item *item);

/* Adds to a signed decimal. A missing key starts at 0, and takes item's expiry. Fills *item. */
enum status store_incr(struct store *store, const struct lookup *lookup, int64_t by, int64_t *sum,
                       struct item *item);

/* Never needs memory. */
enum status store_delete(struct store *store, const struct lookup *lookup,
                         struct store_rules rules);

/* The version that the next write will get, and a way to raise it. */
uint64_t store_next_version(const struct store *store);
void store_skip_versions(struct store *store, uint64_t next_version);

/* Returns false to stop before this key. It must not change the store, but may pin. */
typedef bool store_visitor(void *context, struct bytes key, const struct item *item);

/*
 * Visits the live keys of up to `buckets` buckets from *cursor, which starts at 0, and moves it
 * on. Returns false once the scan is complete; until then a cursor that has moved is never 0.
 * A key that exists throughout is visited exactly once, whatever happens between calls.
 */
bool store_scan(struct store *store, uint64_t *cursor, uint32_t buckets, store_visitor *visit,
                void *context);

/*
 * A few microseconds of upkeep: cleaning, index growth, expiry, eviction, and giving memory back
 * for other partitions. Nearly free when there is none. Returns whether more is waiting.
 */
bool store_step(struct store *store);

/* The Unix time at which store_step() next has work if nothing else happens, or UINT64_MAX. */
uint64_t store_next_step_ms(const struct store *store);

/* Room for a large value, with one pin, in device memory if it belongs there and fits. */
enum status store_reserve(struct store *store, uint32_t size, struct extent **extent);

/*
 * The same in host memory, for a value of at most STORE_MAX_BRIEF that is stored at once. It may
 * use the room that values under way leave free in a cache.
 */
enum status store_reserve_briefly(struct store *store, uint32_t size, struct extent **extent);

/* Whether this is a cache that would have room for the value if no other were pinned. */
bool store_may_wait_for(const struct store *store, uint32_t size);

/* A pinned extent outlives an overwrite, a delete and expiry, and its bytes stay where they are. */
void store_pin(struct store *store, struct extent *extent);
void store_unpin(struct store *store, struct extent *extent);

/* These pins end with no client's help, so a write waits for their memory and is not refused. */
void store_pin_for_reader(struct store *store, struct extent *extent);
void store_unpin_for_reader(struct store *store, struct extent *extent);

/*
 * A large value takes two more trips to memory than a small one, which these start for a lookup
 * that has had stage two. The first is for its extent. The second needs that, and is for its bytes.
 */
void store_prefetch_extent(const struct store *store, const struct lookup *lookup);
void store_prefetch_value(const struct store *store, const struct lookup *lookup);

/* An extent is not contiguous. This is its longest run from some offset. */
struct run {
    uint64_t address;
    uint32_t size;
    bool on_device;
};

/* Any thread may ask, while a pin is held for it. offset is below the value's size. */
struct run extent_run(const struct extent *extent, uint32_t offset);

struct store_stats {
    uint64_t keys;
    uint64_t live_bytes; /* of keys and values, wherever they lie */
    uint64_t index_bytes;
    uint64_t log_bytes;
    uint64_t extent_bytes;
    uint64_t device_bytes;
    uint64_t evictions;
    uint64_t expirations;
    uint64_t cleaned_bytes;
    uint64_t pins; /* held by callers */
    uint64_t leases;
    uint64_t leases_refused;
    uint64_t leases_broken;
    uint64_t leased_bytes;
    uint64_t disk_keys;  /* among keys: those whose values are only on disk */
    uint64_t disk_bytes; /* among live_bytes: those keys and their values */
};

void store_read_stats(const struct store *store, struct store_stats *stats);

#include "daemon/store/hot.h"
