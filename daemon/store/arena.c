#include "daemon/store/arena.h"

#include <stdlib.h>

enum {
    LONG_RUN = 8, /* a hole worth using before fresh memory, though the value must then be split */
    COLD_BLOCKS = 4 * CHUNK_BLOCKS,
    WARM_BLOCKS = 6 * CHUNK_BLOCKS
};

static void divide(struct arena *arena, const uint32_t *shares)
{
    uint64_t first = arena->first / CHUNK_BLOCKS;
    uint64_t count = ROUND_UP(arena->end, CHUNK_BLOCKS) / CHUNK_BLOCKS - first;
    uint64_t total = 0;
    uint64_t given = 0;

    for (uint32_t i = 0; i < arena->node_count; i++)
        total += shares[i];
    for (uint32_t i = 0; i < arena->node_count && total > 0; i++) {
        struct arena_node *node = &arena->nodes[i];

        holes_init(&node->holes);
        node->fresh = node->first = first + count * given / total;
        given += shares[i];
        node->end = first + count * given / total;
    }
}

bool arena_open(struct arena *arena, uint64_t first, uint64_t end, struct arena_chunk *chunks,
                const uint32_t *shares, uint32_t node_count)
{
    *arena = (struct arena){.lock = PTHREAD_MUTEX_INITIALIZER,
                            .available = (int64_t)(end - first),
                            .first = first,
                            .end = end,
                            .chunks = chunks,
                            .nodes = calloc(node_count, sizeof(struct arena_node)),
                            .node_count = node_count};
    if (arena->nodes)
        divide(arena, shares);
    return arena->nodes != NULL;
}

void arena_close(struct arena *arena)
{
    free(arena->nodes);
}

void arena_withhold(struct arena *arena, uint64_t count)
{
    atomic_fetch_sub(&arena->available, (int64_t)count);
    atomic_fetch_add(&arena->withheld, count);
}

uint32_t arena_claim(struct arena *arena, uint32_t least, uint32_t most)
{
    int64_t available = atomic_load(&arena->available);
    uint32_t count;

    do {
        count = (uint32_t)MIN(MAX(available, 0), most);
        if (count < least || count == 0)
            return 0;
    } while (!atomic_compare_exchange_weak(&arena->available, &available, available - count));
    return count;
}

void arena_unclaim(struct arena *arena, uint32_t count)
{
    atomic_fetch_add(&arena->available, count);
}

static bool has_fresh(const struct arena *arena, uint32_t node)
{
    return arena->nodes[node].fresh < arena->nodes[node].end;
}

static struct page_span *open_fresh(struct arena *arena, uint32_t node)
{
    uint64_t number = arena->nodes[node].fresh++;
    uint64_t base = number * CHUNK_BLOCKS;
    uint32_t first = (uint32_t)(MAX(base, arena->first) - base);
    uint32_t end = (uint32_t)MIN(CHUNK_BLOCKS, arena->end - base);
    struct arena_chunk *chunk = &arena->chunks[number];

    *chunk = (struct arena_chunk){.span.free = span_range(first, end - first), .node = node};
    holes_file(&arena->nodes[node].holes, &chunk->span);
    return &chunk->span;
}

/* The claim makes sure that some node has a free block. */
static struct arena_chunk *choose_chunk(struct arena *arena, uint32_t node, uint32_t count)
{
    struct page_span *span = NULL;

    for (; !span; node = (node + 1) % arena->node_count) {
        span = holes_fit(&arena->nodes[node].holes, MIN(count, CHUNK_BLOCKS));
        if (span)
            break;
        span = holes_longest(&arena->nodes[node].holes, 0);
        if ((!span || span->longest < LONG_RUN) && has_fresh(arena, node))
            span = open_fresh(arena, node);
    }
    return CONTAINER_OF(span, struct arena_chunk, span);
}

struct taking {
    struct block_run *runs;
    uint32_t run_count;
    uint32_t blocks;
    uint64_t adjacent;
};

static void add_run(struct taking *taking, uint64_t first, uint32_t length)
{
    if (first != taking->adjacent)
        taking->runs[taking->run_count++].first = (uint32_t)first;
    taking->blocks += length;
    taking->runs[taking->run_count - 1].end = taking->blocks;
    taking->adjacent = first + length;
}

static void take_from(struct arena *arena, struct arena_chunk *chunk, uint32_t count,
                      struct taking *taking)
{
    struct holes *holes = &arena->nodes[chunk->node].holes;
    uint64_t base = (uint64_t)(chunk - arena->chunks) * CHUNK_BLOCKS;

    if (count < CHUNK_BLOCKS) {
        uint32_t length = MIN(count, chunk->span.longest);

        add_run(taking, base + holes_take(holes, &chunk->span, length), length);
        return;
    }
    /* All its holes at once, which keeps a huge value quick when memory is in pieces. */
    holes_unfile(holes, &chunk->span);
    while (chunk->span.free) {
        uint32_t first;
        uint32_t length = span_next_hole(&chunk->span.free, &first);

        add_run(taking, base + first, length);
    }
}

uint32_t arena_take(struct arena *arena, uint32_t node, uint32_t count, struct block_run *runs,
                    bool *cold)
{
    struct taking taking = {.runs = runs, .adjacent = UINT64_MAX};

    pthread_mutex_lock(&arena->lock);
    while (taking.blocks < count) {
        uint32_t missing = count - taking.blocks;

        take_from(arena, choose_chunk(arena, node, missing), missing, &taking);
    }
    *cold = has_fresh(arena, node) && arena->nodes[node].holes.units < COLD_BLOCKS;
    pthread_mutex_unlock(&arena->lock);
    return taking.run_count;
}

static void free_in_chunk(struct arena *arena, struct arena_chunk *chunk, uint64_t blocks)
{
    holes_unfile(&arena->nodes[chunk->node].holes, &chunk->span);
    chunk->span.free |= blocks;
    holes_file(&arena->nodes[chunk->node].holes, &chunk->span);
}

uint32_t arena_give(struct arena *arena, const struct block_run *runs, uint32_t from, uint32_t to)
{
    uint64_t chunk = runs[from].first / CHUNK_BLOCKS;
    uint64_t freed = 0; /* in that chunk */
    uint32_t before = from > 0 ? runs[from - 1].end : 0;
    uint32_t given = before;

    pthread_mutex_lock(&arena->lock);
    for (uint32_t i = from; i < to; i++) {
        for (uint64_t block = runs[i].first; given < runs[i].end;) {
            uint32_t within = (uint32_t)(block % CHUNK_BLOCKS);
            uint32_t length = MIN(runs[i].end - given, CHUNK_BLOCKS - within);

            if (block / CHUNK_BLOCKS != chunk) {
                free_in_chunk(arena, &arena->chunks[chunk], freed);
                chunk = block / CHUNK_BLOCKS;
                freed = 0;
            }
            freed |= ((UINT64_C(1) << length) - 1) << within;
            block += length;
            given += length;
        }
    }
    free_in_chunk(arena, &arena->chunks[chunk], freed);
    pthread_mutex_unlock(&arena->lock);
    arena_unclaim(arena, given - before);
    return given - before;
}

bool arena_advance(struct arena *arena, uint32_t node, bool always, uint64_t *chunk)
{
    pthread_mutex_lock(&arena->lock);
    bool advance =
        has_fresh(arena, node) && (always || arena->nodes[node].holes.units < WARM_BLOCKS);
    *chunk = arena->nodes[node].fresh;
    if (advance)
        open_fresh(arena, node);
    pthread_mutex_unlock(&arena->lock);
    return advance;
}
