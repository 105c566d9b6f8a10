/* A large value once it has its memory: where its bytes lie, its pins, and its end. */
#include <stdlib.h>

#include "daemon/store/private.h"
#include "proto/memory/region.h"

/* A body in more runs than this goes back in steps, since each run may be a cache miss. */
enum { RUNS_PER_STEP = 512, RUNS_IN_COST = 2 };

/* Of a value that is about to be read. The processor sees for itself that a longer one goes on. */
enum { PREFETCHED_BYTES = 4096 };

static const struct block_run *runs_of(const struct extent *extent)
{
    return extent->run_count > EXTENT_INLINE_RUNS ? extent->runs.many->runs : extent->runs.few;
}

/* Finds where a byte lies in the tier, and returns how many bytes follow it there. */
static uint32_t locate_in_body(const struct extent *extent, uint32_t offset, uint64_t *at)
{
    const struct block_run *runs = runs_of(extent);
    uint32_t low = 0;

    for (uint32_t high = extent->run_count - 1U; low < high;) {
        uint32_t middle = (low + high) / 2;

        if (runs[middle].end > offset / BLOCK_SIZE_BYTES)
            high = middle;
        else
            low = middle + 1;
    }
    uint32_t start = low > 0 ? runs[low - 1].end * BLOCK_SIZE_BYTES : 0;
    *at = (uint64_t)runs[low].first * BLOCK_SIZE_BYTES + (offset - start);
    return runs[low].end * BLOCK_SIZE_BYTES - offset;
}

static uint32_t locate_in_tail(const struct extent *extent, uint32_t offset, uint64_t *at)
{
    const struct tail_piece *piece = extent->pieces;

    for (offset %= BLOCK_SIZE_BYTES; offset >= piece->pages * (uint32_t)TAIL_PAGE_SIZE; piece++)
        offset -= piece->pages * (uint32_t)TAIL_PAGE_SIZE;
    *at = (uint64_t)piece->block * BLOCK_SIZE_BYTES + (uint64_t)piece->first * TAIL_PAGE_SIZE +
          offset;
    return piece->pages * (uint32_t)TAIL_PAGE_SIZE - offset;
}

struct run extent_run(const struct extent *extent, uint32_t offset)
{
    uint64_t at;
    uint32_t size = offset / BLOCK_SIZE_BYTES < extent_body_blocks(extent)
                        ? locate_in_body(extent, offset, &at)
                        : locate_in_tail(extent, offset, &at);

    return (struct run){.address = extent->base + at,
                        .size = MIN(size, extent->size - offset),
                        .on_device = extent->tier == TIER_DEVICE};
}

static const struct extent *likely_extent(const struct store *store, const struct lookup *lookup)
{
    return store_hint_is_a_record(&store->hot, lookup)
               ? record_extent(lookup->hint, record_form_of(lookup->hint))
               : NULL;
}

void store_prefetch_extent(const struct store *store, const struct lookup *lookup)
{
    const struct extent *extent = likely_extent(store, lookup);

    if (!extent)
        return;
    for (size_t at = 0; at < sizeof *extent; at += CACHE_LINE)
        __builtin_prefetch((const uint8_t *)extent + at);
    __builtin_prefetch((const uint8_t *)(extent + 1) - 1);
}

void store_prefetch_value(const struct store *store, const struct lookup *lookup)
{
    const struct extent *extent = likely_extent(store, lookup);

    if (!extent || extent->tier != TIER_HOST)
        return;
    struct run run = extent_run(extent, 0);
    for (uint32_t at = 0; at < MIN(run.size, (uint32_t)PREFETCHED_BYTES); at += CACHE_LINE)
        __builtin_prefetch(pointer_to(run.address + at));
}

static void free_run_list(struct run_list *list)
{
    list_remove(&list->link);
    free(list);
}

static void free_body(struct store *store, struct extent *extent)
{
    struct arena *arena = &store->pool->arenas[extent->tier];

    store->body_blocks[extent->tier] -= extent_body_blocks(extent);
    if (extent->run_count <= RUNS_PER_STEP) {
        arena_give(arena, runs_of(extent), 0, extent->run_count);
        if (extent->run_count > EXTENT_INLINE_RUNS)
            free_run_list(extent->runs.many);
        return;
    }
    struct run_list *list = extent->runs.many;
    list->left = extent->run_count;
    list->tier = extent->tier;
    list_remove(&list->link);
    list_append(&store->dead_run_lists, &list->link);
    atomic_fetch_add(&arena->leaving, (uint64_t)extent_body_blocks(extent) * BLOCK_SIZE_BYTES);
}

uint32_t extent_free_step(struct store *store)
{
    struct run_list *list = LIST_FIRST_OF(&store->dead_run_lists, struct run_list, link);
    struct arena *arena = &store->pool->arenas[list->tier];
    uint32_t count = MIN((uint32_t)list->left, (uint32_t)RUNS_PER_STEP);
    uint64_t blocks = arena_give(arena, list->runs, list->left - count, list->left);

    atomic_fetch_sub(&arena->leaving, blocks * BLOCK_SIZE_BYTES);
    list->left = (uint16_t)(list->left - count);
    if (list->left == 0)
        free_run_list(list);
    return 1 + count / RUNS_IN_COST;
}

void extent_free(struct store *store, struct extent *extent)
{
    if (extent->run_count > 0)
        free_body(store, extent);
    tail_free(store, extent);
    /* Last, so that a peer that reads this first finds the memory in one place or the other. */
    if (extent->leaving)
        atomic_fetch_sub(&store->pool->arenas[extent->tier].leaving, extent->size);
    slab_give(store, &store->extents, extent);
}

void extent_free_retired(struct store *store)
{
    if (store->retired)
        extent_free(store, store->retired);
    store->retired = NULL;
    store->retires = false;
}

/* Freeing it now would wait for memory. The next value mostly takes its place, freed or not. */
static void retire(struct store *store, struct extent *extent)
{
    store->retired = extent;
    store->retired_ms = store->hot.now_ms;
    store->retires = false;
    for (const struct tail_piece *piece = extent->pieces;
         piece < extent->pieces + extent->piece_count; piece++) {
        prefetch_for_store(pool_block_line(store->hot.base, piece->block));
        prefetch_for_store(piece->link);
        if (piece->next)
            prefetch_for_store(&piece->next->link);
    }
}

void extent_release(struct store *store, struct extent *extent)
{
    struct arena *arena = &store->pool->arenas[extent->tier];

    if (extent->pins > extent->reader_pins || extent->records > 0)
        return;
    if (extent->pins > 0) {
        if (!extent->leaving)
            atomic_fetch_add(&arena->leaving, extent->size);
        extent->leaving = true;
        return;
    }
    if (store->retires && !extent->leaving && extent->tier == TIER_HOST &&
        extent->size <= STORE_MAX_BRIEF)
        retire(store, extent);
    else
        extent_free(store, extent);
}

void extent_free_run_lists(struct store *store)
{
    LIST_EACH (node, &store->run_lists)
        free(CONTAINER_OF(node, struct run_list, link));
    LIST_EACH (node, &store->dead_run_lists)
        free(CONTAINER_OF(node, struct run_list, link));
}

/* The arena hears only of whole blocks, so pinning a short value mostly writes nothing shared. */
static void count_pinned(struct store *store, const struct extent *extent, int64_t sign)
{
    size_t description = extent->tier == TIER_HOST ? sizeof *extent : 0;
    int64_t bytes = sign * (int64_t)(ROUND_UP((size_t)extent->size, TAIL_PAGE_SIZE) + description);
    int64_t *pinned = &store->pinned_bytes[extent->tier];
    int64_t blocks = (*pinned + bytes) / BLOCK_SIZE_BYTES - *pinned / BLOCK_SIZE_BYTES;

    *pinned += bytes;
    if (blocks != 0)
        atomic_fetch_add(&store->pool->arenas[extent->tier].pinned, (uint64_t)blocks);
}

void store_pin(struct store *store, struct extent *extent)
{
    store->stats.pins++;
    if (extent->pins++ == extent->reader_pins)
        count_pinned(store, extent, 1);
}

static void drop_pin(struct store *store, struct extent *extent)
{
    store->stats.pins--;
    if (--extent->pins == extent->reader_pins && extent->records == 0) {
        extent_release(store, extent);
        upkeep_note_change(store);
    }
}

void store_unpin(struct store *store, struct extent *extent)
{
    ASSERT(extent->pins > extent->reader_pins);
    if (extent->pins - 1 == extent->reader_pins)
        count_pinned(store, extent, -1);
    drop_pin(store, extent);
}

void store_pin_for_reader(struct store *store, struct extent *extent)
{
    store->stats.pins++;
    extent->pins++;
    extent->reader_pins++;
}

void store_unpin_for_reader(struct store *store, struct extent *extent)
{
    ASSERT(extent->reader_pins > 0);
    extent->reader_pins--;
    drop_pin(store, extent);
}
