/*
 * The tails of extents, packed into shared blocks by best fit. A tail may be split, so holes get
 * used; when they pile up all the same, packing empties the emptiest blocks into the others.
 */
#include "daemon/store/private.h"

enum {
    LEAST_SPLIT_PAGES = 4,
    PACK_SHARE_EVICTING = 32, /* of the tails' memory is holes before a cache copies */
    PACK_MOST_FAILURES = 16,
    PACK_REST_MS = 1000,
    PAGES_COST = 2
};

_Static_assert(sizeof(struct tail_block) <= sizeof(struct extent), "they share a slab");
_Static_assert(sizeof(struct tail_block) <= CACHE_LINE, "it fits in its block's line");

static struct page_span *open_block(struct store *store, enum tier tier)
{
    uint32_t number;

    if (!blocks_take_from_pool(store, tier, &number))
        return NULL;
    if (tier == TIER_DEVICE && !slab_stock(store, &store->extents, TAKER_WRITE)) {
        blocks_give_to_pool(store, tier, number);
        return NULL;
    }
    struct tail_block *block =
        tier == TIER_HOST ? pool_block_line(store->hot.base, number) : slab_take(&store->extents);
    *block = (struct tail_block){.span.free = span_range(0, SPAN_UNITS), .block = number};
    holes_file(&store->tails[tier].holes, &block->span);
    store->tails[tier].blocks++;
    return &block->span;
}

static struct tail_block *block_of(const struct store *store, enum tier tier,
                                   const struct tail_piece *piece)
{
    return tier == TIER_HOST ? pool_block_line(store->hot.base, piece->block) : piece->device_block;
}

static void link_piece(struct tail_block *block, struct tail_piece *piece)
{
    piece->link = &block->pieces;
    piece->next = block->pieces;
    if (piece->next)
        piece->next->link = &piece->next;
    block->pieces = piece;
}

static void unlink_piece(struct tail_piece *piece)
{
    *piece->link = piece->next;
    if (piece->next)
        piece->next->link = piece->link;
}

bool tail_allocate(struct store *store, struct extent *extent, bool may_grow)
{
    struct holes *holes = &store->tails[extent->tier].holes;

    for (uint32_t pages = extent_tail_pages(extent); pages > 0;) {
        struct page_span *span = holes_fit(holes, pages);

        if (!span && extent->piece_count < TAIL_PIECES - 1) {
            span = holes_longest(holes, 0);
            span = span && span->longest >= LEAST_SPLIT_PAGES ? span : NULL;
        }
        if (!span && may_grow)
            span = open_block(store, extent->tier);
        if (!span) {
            tail_free(store, extent);
            return false;
        }
        uint32_t count = MIN(pages, span->longest);
        struct tail_piece *piece = &extent->pieces[extent->piece_count];
        struct tail_block *block = CONTAINER_OF(span, struct tail_block, span);
        *piece = (struct tail_piece){.block = block->block,
                                     .first = (uint8_t)holes_take(holes, span, count),
                                     .pages = (uint8_t)count,
                                     .position = extent->piece_count++};
        if (extent->tier == TIER_HOST)
            link_piece(block, piece);
        else
            piece->device_block = block;
        pages -= count;
    }
    return true;
}

static void free_piece(struct store *store, enum tier tier, struct tail_piece *piece)
{
    struct tails *tails = &store->tails[tier];
    struct tail_block *block = block_of(store, tier, piece);

    if (tier == TIER_HOST)
        unlink_piece(piece);
    holes_unfile(&tails->holes, &block->span);
    block->span.free |= span_range(piece->first, piece->pages);
    if (block->span.free != span_range(0, SPAN_UNITS)) {
        if (block != store->packing.block)
            holes_file(&tails->holes, &block->span);
        return;
    }
    if (block == store->packing.block)
        store->packing = (struct packing){0};
    tails->blocks--;
    if (tier == TIER_HOST) {
        blocks_give(store, block->block);
    } else {
        blocks_give_to_pool(store, tier, block->block);
        slab_give(store, &store->extents, block);
    }
}

void tail_free(struct store *store, struct extent *extent)
{
    while (extent->piece_count > 0)
        free_piece(store, extent->tier, &extent->pieces[--extent->piece_count]);
}

bool tail_can_pack(const struct store *store, enum urge urge)
{
    const struct tails *tails = &store->tails[TIER_HOST];
    uint64_t pages = tails->holes.units;
    uint64_t least = SPAN_UNITS;

    if (urge == URGE_IDLE)
        return false;
    if (store->packing.block)
        return true;
    if (store->hot.evict || urge == URGE_SOON)
        least += SPAN_UNITS + tails->blocks * SPAN_UNITS / PACK_SHARE_EVICTING;
    return pages >= least &&
           (store->hot.now_ms >= store->packing.retry_ms || pages >= store->packing.retry_pages);
}

static uint8_t *host_address(const struct store *store, struct run run)
{
    return store->hot.base + (run.address - (uintptr_t)store->hot.base);
}

static bool move_tail(struct store *store, struct extent *extent)
{
    struct extent copy = *extent;

    copy.piece_count = 0;
    if (extent->pins > 0 || !tail_allocate(store, &copy, false))
        return false;
    for (uint32_t at = extent_body_blocks(extent) * BLOCK_SIZE_BYTES; at < extent->size;) {
        struct run from = extent_run(extent, at);
        struct run to = extent_run(&copy, at);
        uint32_t size = MIN(from.size, to.size);

        memcpy(host_address(store, to), host_address(store, from), size);
        at += size;
    }
    tail_free(store, extent);
    for (uint32_t i = 0; i < copy.piece_count; i++) {
        unlink_piece(&copy.pieces[i]);
        extent->pieces[i] = copy.pieces[i];
        link_piece(block_of(store, TIER_HOST, &copy.pieces[i]), &extent->pieces[i]);
    }
    extent->piece_count = copy.piece_count;
    return true;
}

static void give_up_block(struct store *store)
{
    struct packing *packing = &store->packing;
    struct holes *holes = &store->tails[TIER_HOST].holes;

    if (packing->block)
        holes_file(holes, &packing->block->span);
    packing->block = NULL;
    if (++packing->failures == PACK_MOST_FAILURES)
        *packing = (struct packing){.retry_ms = store->hot.now_ms + PACK_REST_MS,
                                    .retry_pages = holes->units + SPAN_UNITS};
}

uint32_t tail_pack_step(struct store *store)
{
    struct packing *packing = &store->packing;
    struct holes *holes = &store->tails[TIER_HOST].holes;

    if (!packing->block) {
        struct page_span *span = holes_longest(holes, packing->failures);

        if (!span) {
            give_up_block(store);
            return 1;
        }
        holes_unfile(holes, span);
        packing->block = CONTAINER_OF(span, struct tail_block, span);
    }
    struct tail_piece *piece = packing->block->pieces;
    struct extent *extent = CONTAINER_OF(piece - piece->position, struct extent, pieces);

    if (!move_tail(store, extent))
        give_up_block(store);
    return extent_tail_pages(extent) * PAGES_COST;
}
