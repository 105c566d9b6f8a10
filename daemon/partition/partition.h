/*
 * One worker's share of the keys: a store, the knowledge of which keys belong in it, and the
 * readers of its changes. It is the only way to read or change a key. Every operation passes
 * partition_allows(), so a new rule is written once, there. A change is then admitted by each
 * reader, applied to the store, added to the queue of changes, and counted.
 *
 * STATUS_AGAIN from any call means that the store or a reader is making room.
 *
 * Threads: only the worker that owns it. No call blocks.
 */
#pragma once

#include "daemon/base/counters.h"
#include "daemon/changes/change.h"
#include "daemon/partition/disk.h"
#include "daemon/partition/lead.h"
#include "proto/placement/map.h"

struct partition;

struct partition_config {
    struct pool *pool;
    struct counters *counters; /* the worker's; it must outlive the partition, as must the map */
    const struct placement_map *map;
    uint32_t node; /* our place in the map */
    uint32_t worker;
    uint32_t workers;
    bool evict;
    bool managed; /* it will get a lead: see lead.h */
    uint64_t hash_seed;
    uint64_t first_version;
    uint64_t unix_ms;
};

enum status partition_open(const struct partition_config *config, struct partition **opened,
                           struct error *err);

/* Its readers must be gone. Takes NULL too. */
void partition_close(struct partition *partition);

void partition_set_time(struct partition *partition, uint64_t unix_ms);
void partition_set_evict(struct partition *partition, bool evict);
bool partition_evicts(const struct partition *partition);

/* A few microseconds of upkeep, the readers' too. Returns whether more is waiting. */
bool partition_step(struct partition *partition, uint64_t now_ns);

/* When partition_step() next has work if nothing else happens, given the time on both clocks. */
uint64_t partition_next_step_ns(const struct partition *partition, uint64_t now_ns,
                                uint64_t unix_ms);

/* Copies the store's figures to the counters. */
void partition_publish_stats(struct partition *partition);

/* For the stages of a lookup, and for figures. */
STORE_INLINE const struct store *partition_store(const struct partition *partition);

/* For recovery, which fills the store before there is a reader to miss a change. */
struct store *partition_store_to_fill(struct partition *partition);

/* These are as the store's calls of the same names. A peek that misses is STATUS_NOT_FOUND.
 */
STORE_INLINE enum status partition_peek(struct partition *partition, const struct lookup *lookup,
                                        struct item *item);
STORE_INLINE void partition_note_use(struct partition *partition, const struct item *item);
void partition_lease(struct partition *partition, const struct lookup *lookup,
                     const struct item *item, uint64_t lease_ms);
STORE_INLINE enum status partition_put(struct partition *partition, const struct lookup *lookup,
                                       struct store_rules rules, struct item *item);
enum status partition_incr(struct partition *partition, const struct lookup *lookup, int64_t by,
                           int64_t *sum, struct item *item);
enum status partition_touch(struct partition *partition, const struct lookup *lookup,
                            struct store_rules rules, struct item *item);
enum status partition_delete(struct partition *partition, const struct lookup *lookup,
                             struct store_rules rules);
enum status partition_reserve(struct partition *partition, uint32_t size, struct extent **extent);
enum status partition_reserve_briefly(struct partition *partition, uint32_t size,
                                      struct extent **extent);
bool partition_may_wait_for(const struct partition *partition, uint32_t size);
void partition_pin(struct partition *partition, struct extent *extent);
void partition_unpin(struct partition *partition, struct extent *extent);

/* As store_scan(), for a client. With a lead, `slots` is what partition_cover() has just left. */
bool partition_scan(struct partition *partition, const struct slot_set *slots, uint64_t *cursor,
                    uint32_t buckets, store_visitor *visit, void *context);

/* Deletes a key that a scan has given for clearing. STATUS_NOT_FOUND if it does not count. */
enum status partition_clear_key(struct partition *partition, const struct lookup *lookup);

/* Whether a scan has met a key that is past its time, but that only a peek will remove. */
bool partition_has_expired(const struct partition *partition, const struct item *item);

/* The partition's lead, or NULL. */
STORE_INLINE struct lead *partition_lead(const struct partition *partition);

/* For a loop that has the lead at hand. Where that is a constant NULL, the lead costs nothing. */
STORE_INLINE enum status partition_peek_under(struct partition *partition, const struct lead *lead,
                                              const struct lookup *lookup, struct item *item);
STORE_INLINE enum status partition_put_under(struct partition *partition, const struct lead *lead,
                                             const struct lookup *lookup, struct store_rules rules,
                                             struct item *item);

/* Counts a refusal, and passes any status on. Only the two reserves leave that to their caller. */
enum status partition_refused(struct partition *partition, enum status status);

/*
 * A mark is a place among the changes. A change has settled once every reader that replies wait
 * for has made it safe. A reply may leave when partition_settled() has reached the mark of what it
 * has seen, and the worker is woken when that moves. Marks stay at 0 unless replies wait.
 */
STORE_INLINE bool partition_replies_wait(const struct partition *partition);
uint64_t partition_settled(const struct partition *partition);

/* The mark of all changes so far. */
uint64_t partition_mark(const struct partition *partition);

/* The mark of a key's last change; if that has settled, any mark up to `settled`. */
uint64_t partition_mark_of(const struct partition *partition, const struct lookup *lookup,
                           uint64_t settled);

#include "daemon/partition/hot.h"
