#include "daemon/bulk/move.h"

#include "daemon/base/assert.h"

struct stretch move_next(const struct move *move, uint32_t most)
{
    struct stretch next = {extent_run(move->extent, move->offset + move->done),
                           move->pieces[move->piece]};
    uint32_t size = MIN(most, MIN(next.local.size, next.remote.size - move->piece_offset));

    next.remote.address += move->piece_offset;
    next.local.size = next.remote.size = size;
    return next;
}

void move_advance(struct move *move, uint32_t size)
{
    ASSERT(size <= move->size - move->done);
    move->done += size;
    move->piece_offset += size;
    while (move->piece < move->piece_count && move->piece_offset >= move->pieces[move->piece].size)
        move->piece_offset -= move->pieces[move->piece++].size;
}
