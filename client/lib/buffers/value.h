/* The caller's memory for one operation: a list of pieces, each on the host or on a GPU. */
#pragma once

#include "client/lib/buffers/buffers.h"

struct value {
    const kvd_piece *pieces; /* or NULL for `whole` */
    uint32_t count;
    kvd_piece whole;
    bool ask_driver; /* whether memory outside the handle's buffers may be a GPU's */
};

static inline struct value value_of(const kvd_op *op)
{
    return (struct value){
        .pieces = op->pieces,
        .count = op->pieces ? op->piece_count : 1,
        .whole = {op->value, op->flags & KVD_ALLOCATE ? op->value_size : op->size},
        .ask_driver = (op->flags & KVD_DEVICE_MEMORY) != 0,
    };
}

static inline kvd_piece value_piece(const struct value *value, uint32_t index)
{
    return value->pieces ? value->pieces[index] : value->whole;
}

/* Stops at SIZE_MAX. */
size_t value_size(const struct value *value);

/* Walks the pieces that hold some range of the value. */
struct value_walk {
    const struct value *value;
    size_t skip;
    size_t left;
    uint32_t index;
};

static inline struct value_walk value_walk(const struct value *value, size_t offset, size_t size)
{
    return (struct value_walk){value, offset, size, 0};
}

/* The next part, which is never empty. False at the end. */
bool value_next(struct value_walk *walk, kvd_piece *part);

enum value_direction { VALUE_TO_CALLER, VALUE_FROM_CALLER };

/* Copies between a range of the value and the library's host memory. */
enum status value_copy(struct buffers *buffers, const struct value *value, size_t offset,
                       uint8_t *ours, size_t size, enum value_direction direction);

/* Whether the operation has a value with a piece that overlaps the region. */
bool value_touches(const kvd_op *op, const struct region *region);
