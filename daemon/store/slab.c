#include "daemon/store/private.h"

/* In the block's line of the pool. */
struct slab_block {
    struct list link;
    uint8_t *untouched;
    void *freed; /* each freed cell points to the next */
    uint32_t in_use;
};

void slab_init(struct slab *slab, uint32_t cell_size)
{
    *slab = (struct slab){.cell_size = cell_size};
    list_init(&slab->roomy);
}

bool slab_stock(struct store *store, struct slab *slab, enum taker taker)
{
    if (!list_is_empty(&slab->roomy))
        return true;
    uint8_t *data = blocks_take(store, taker);
    if (!data)
        return false;
    struct slab_block *block = pool_block_line(store->hot.base, block_number(store, data));
    *block = (struct slab_block){.untouched = data};
    list_append(&slab->roomy, &block->link);
    slab->blocks++;
    return true;
}

void *slab_take(struct slab *slab)
{
    struct slab_block *block = LIST_FIRST_OF(&slab->roomy, struct slab_block, link);
    void *cell = block->freed;

    if (cell) {
        memcpy(&block->freed, cell, sizeof block->freed);
    } else {
        cell = block->untouched;
        block->untouched += slab->cell_size;
    }
    if (++block->in_use == BLOCK_SIZE_BYTES / slab->cell_size)
        list_remove(&block->link);
    return memset(cell, 0, slab->cell_size);
}

void slab_give(struct store *store, struct slab *slab, void *cell)
{
    uint32_t number = block_number(store, cell);
    struct slab_block *block = pool_block_line(store->hot.base, number);

    memcpy(cell, &block->freed, sizeof block->freed);
    block->freed = cell;
    if (list_is_empty(&block->link))
        list_append(&slab->roomy, &block->link);
    if (--block->in_use == 0) {
        list_remove(&block->link);
        slab->blocks--;
        blocks_give(store, number);
    }
}
