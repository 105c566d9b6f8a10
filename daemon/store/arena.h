/*
 * Hands out the blocks of host or device memory, in runs as long as it can. It knows blocks by
 * number and never touches them.
 *
 * Threads: any. Its lock is taken once for each block or large value, never for a small one.
 */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "daemon/store/holes.h"
#include "daemon/store/store.h"

enum {
    BLOCK_SIZE_BYTES = 1 << STORE_BLOCK_SHIFT,
    CHUNK_BLOCKS = 32 /* a huge page, which belongs to one NUMA node */
};

struct arena_chunk {
    struct page_span span;
    uint32_t node;
};

struct block_run {
    uint32_t first;
    uint32_t end; /* the blocks in this run and those before it */
};

/* A NUMA node's part of the arena: the chunks from `first` up to `end`. */
struct arena_node {
    struct holes holes;
    uint64_t first;
    uint64_t fresh; /* the first that has never been used */
    uint64_t end;
};

struct arena {
    _Alignas(CACHE_LINE) pthread_mutex_t lock;
    _Atomic int64_t available;  /* free, not claimed and not withheld; below 0 while that is owed */
    _Atomic uint64_t pinned;    /* in extents that no eviction can free now */
    _Atomic uint64_t leaving;   /* bytes that come free by themselves, after the disk or upkeep */
    _Atomic uint32_t gatherers; /* the partitions that keep blocks for a large value that waits */

    _Alignas(CACHE_LINE) uint64_t first; /* the blocks below are not the arena's */
    uint64_t end;
    _Atomic uint64_t withheld;
    struct arena_chunk *chunks;
    struct arena_node *nodes;
    uint32_t node_count;
};

/*
 * chunks has room for all chunks below `end`, and is written as they are first used. Each node
 * gets a range of them, in proportion to its share.
 */
bool arena_open(struct arena *arena, uint64_t first, uint64_t end, struct arena_chunk *chunks,
                const uint32_t *shares, uint32_t node_count);
void arena_close(struct arena *arena);

static inline uint64_t arena_capacity(const struct arena *arena)
{
    return arena->end - arena->first - atomic_load(&arena->withheld);
}

static inline uint64_t arena_available(const struct arena *arena)
{
    int64_t available = atomic_load(&arena->available);

    return (uint64_t)MAX(available, 0);
}

/* In blocks. */
static inline uint64_t arena_leaving(const struct arena *arena)
{
    return atomic_load(&arena->leaving) / BLOCK_SIZE_BYTES;
}

/* Makes the arena smaller. Blocks that are in use now are kept as they come back. */
void arena_withhold(struct arena *arena, uint64_t count);

/* Sets aside as many blocks as there are, up to `most`; or none if that is fewer than `least`. */
uint32_t arena_claim(struct arena *arena, uint32_t least, uint32_t most);
void arena_unclaim(struct arena *arena, uint32_t count);

/*
 * Turns a claim into blocks, and returns the number of runs, at most count. *cold says that the
 * node is running out of memory that has been touched.
 */
uint32_t arena_take(struct arena *arena, uint32_t node, uint32_t count, struct block_run *runs,
                    bool *cold);

/* Takes back runs[from] to runs[to - 1] of what one arena_take() gave, and returns their blocks. */
uint32_t arena_give(struct arena *arena, const struct block_run *runs, uint32_t from, uint32_t to);

/*
 * Opens the node's next fresh chunk, and names it for the caller to touch. Unless `always`, it does
 * so only if the node has too few in hand.
 */
bool arena_advance(struct arena *arena, uint32_t node, bool always, uint64_t *chunk);
