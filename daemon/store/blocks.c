#include "daemon/store/private.h"

bool blocks_take_from_pool(struct store *store, enum tier tier, uint32_t *block)
{
    struct block_run run;

    if (!arena_claim(&store->pool->arenas[tier], 1, 1))
        return false;
    pool_take(store->pool, tier, store->config.partition, 1, &run);
    *block = run.first;
    return true;
}

void blocks_give_to_pool(struct store *store, enum tier tier, uint32_t block)
{
    arena_give(&store->pool->arenas[tier], &(struct block_run){block, 1}, 0, 1);
}

bool blocks_restock(struct store *store)
{
    while (store->spare_count < SPARE_BLOCKS) {
        if (!blocks_take_from_pool(store, TIER_HOST, &store->spares[store->spare_count]))
            return false;
        store->spare_count++;
    }
    return true;
}

uint8_t *blocks_take(struct store *store, enum taker taker)
{
    uint32_t block;

    if (blocks_restock(store) && blocks_take_from_pool(store, TIER_HOST, &block))
        return block_address(store, block);
    if (store->spare_count > (uint32_t)taker)
        return block_address(store, store->spares[--store->spare_count]);
    return NULL;
}

void blocks_give(struct store *store, uint32_t block)
{
    if (store->spare_count < SPARE_BLOCKS)
        store->spares[store->spare_count++] = block;
    else
        blocks_give_to_pool(store, TIER_HOST, block);
}
