/* A large value: a body of whole blocks, then a tail of pages in blocks that tails share. */
#pragma once

#include "daemon/store/shared.h"
#include "daemon/store/stub.h"

enum {
    TAIL_PAGE_SIZE = BLOCK_SIZE_BYTES / SPAN_UNITS,
    TAIL_PIECES = 4,
    EXTENT_INLINE_RUNS = 3,
    EXTENT_MAX_SIZE = 1 << 30
};

/* For a block on the host this lies in its line of the pool, and otherwise among the extents. */
struct tail_block {
    struct page_span span;
    struct tail_piece *pieces; /* only on the host, where they may be packed */
    uint32_t block;
};

/* Adjacent pages of a tail. Reading or freeing them takes no look at the block's other pieces. */
struct tail_piece {
    union {
        struct tail_piece *next; /* in the same block of the host */
        struct tail_block *device_block;
    };
    struct tail_piece **link; /* what points to it there */
    uint32_t block;
    uint8_t first;
    uint8_t pages;
    uint8_t position; /* among its extent's pieces */
};

/* The runs of a body that has too many for its extent. */
struct run_list {
    struct list link;
    uint16_t left; /* the runs still to give back, once it has outlived its extent */
    uint8_t tier;  /* set with that */
    struct block_run runs[];
};

struct extent {
    uint64_t base;  /* the address of its tier's first block */
    uint64_t stamp; /* when its record joined its queue, by the pool's clock */
    uint32_t size;
    uint32_t pins;
    uint16_t reader_pins; /* among pins */
    uint8_t records;      /* 2 while its record moves */
    bool has_place : 1;
    bool leaving : 1; /* only readers of changes still want it */
    uint16_t run_count;
    uint8_t piece_count;
    uint8_t tier;
    union {
        struct block_run few[EXTENT_INLINE_RUNS];
        struct run_list *many;
    } runs;
    struct tail_piece pieces[TAIL_PIECES];
    /* Of its copy on disk, which may have gone since. Only a store with a disk tier has room. */
    struct disk_place place[];
};

static inline uint32_t extent_body_blocks(const struct extent *extent)
{
    return extent->size / BLOCK_SIZE_BYTES;
}

static inline uint32_t extent_tail_pages(const struct extent *extent)
{
    return (extent->size % BLOCK_SIZE_BYTES + TAIL_PAGE_SIZE - 1) / TAIL_PAGE_SIZE;
}
