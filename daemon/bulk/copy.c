#include "daemon/bulk/copy.h"

#include "daemon/base/log.h"
#include "daemon/bulk/gpu_batch.h"
#include "daemon/bulk/private.h"
#include "proto/memory/copy.h"

enum { COPY_STEP_SIZE = 256 << 10 };

/* Handing a copy to the GPU takes about as long as the CPU needs for this many bytes. */
enum { LAUNCH_COST = 16 << 10 };

void copy_to_store(uint8_t *to, struct bytes part, size_t whole_size)
{
    if (whole_size >= STREAMED_SIZE)
        copy_past_cache(to, part.data, part.size);
    else
        memcpy(to, part.data, part.size);
}

void copy_start(struct move *move)
{
    list_append(&move->holder->bulk->copies, &move->queued);
}

static void give_back(struct holder *holder, const struct piece *piece)
{
    if (holder->link->give_back)
        holder->link->give_back(holder, piece);
}

static void finish_if_idle(struct move *move)
{
    if (move->outstanding == 0 && list_is_empty(&move->queued))
        move_finish(move, move->status);
}

static void end_loan(const struct loan *loan, enum status status)
{
    struct move *move = loan->move;

    give_back(move->holder, &loan->piece);
    move->outstanding--;
    if (status != STATUS_OK)
        move->status = status;
    finish_if_idle(move);
}

/* Whether the GPU can copy without the CPU. May shorten *size to where that stops being so. */
static bool gpu_copies_alone(struct holder *holder, const struct stretch *next,
                             const struct region *theirs, uint32_t *size)
{
    const struct bulk_config *config = &holder->bulk->config;

    if (!next->local.on_device)
        return pinning_covers(config->store_pinning, next->local.address, size, theirs->gpu);
    return theirs->gpu || (holder->link->pinning_of &&
                           pinning_covers(holder->link->pinning_of(holder, &next->remote),
                                          theirs->address, size, config->store_gpu));
}

static enum status find_batch(struct bulk *bulk, const struct region *theirs,
                              struct gpu_batch **batch)
{
    const struct gpu *gpu = theirs->gpu ? theirs->gpu : bulk->config.store_gpu;
    struct error err;

    if (gpu_batch_find(&bulk->gpu_batches, gpu, batch, &err) == STATUS_OK)
        return gpu_batch_has_room(*batch) ? STATUS_OK : STATUS_AGAIN;
    log_warning("%s", err.text);
    return STATUS_TRANSFER_FAILED;
}

/* Passes the borrowed piece on to a GPU's batch, or gives it back. STATUS_AGAIN if that is full. */
static enum status launch(struct move *move, struct stretch next, const struct region *theirs,
                          uint32_t *budget)
{
    uint64_t to = move->to_client ? theirs->address : next.local.address;
    uint64_t from = move->to_client ? next.local.address : theirs->address;
    struct gpu_batch *batch;
    enum status status = find_batch(move->holder->bulk, theirs, &batch);

    if (status != STATUS_OK) {
        give_back(move->holder, &next.remote);
        return status;
    }

    uint32_t size = next.remote.size;
    bool alone = gpu_copies_alone(move->holder, &next, theirs, &size);
    next.remote.size = alone ? size : MIN(size, *budget);
    *budget -= MIN(*budget, MAX(alone ? 0 : next.remote.size, (uint32_t)LAUNCH_COST));
    move->outstanding++;
    move_advance(move, next.remote.size);
    return gpu_batch_add(batch, (struct loan){move, next.remote}, to, from)
               ? STATUS_OK
               : STATUS_TRANSFER_FAILED;
}

/* Whether it is a large move, and now at a short piece. Such pieces are the pages of a pool. */
static bool is_scattered(const struct move *move)
{
    return move->size >= STREAMED_SIZE && move->pieces[move->piece].size <= SHORT_PIECE_SIZE;
}

/* Where the piece after the current one lies here, if it is worth prefetching. Else NULL. */
static const uint8_t *piece_after(const struct move *move, const struct region *current)
{
    const struct piece *piece = &move->pieces[move->piece];

    if (!is_scattered(move) || move->piece + 1 == move->piece_count || piece[1].key != piece->key)
        return NULL;
    return pointer_to(current->address + (piece[1].address - piece->address));
}

static enum status copy_stretch(struct move *move, uint32_t *budget)
{
    struct holder *holder = move->holder;
    struct stretch next = move_next(move, UINT32_MAX);
    struct region theirs;

    enum status status = holder->ended ? STATUS_TRANSFER_FAILED
                                       : holder->link->borrow(holder, &next.remote, &theirs);
    if (status != STATUS_OK)
        return status;
    if (next.local.on_device || theirs.gpu)
        return launch(move, next, &theirs, budget);

    uint32_t size = MIN(next.local.size, *budget);
    const uint8_t *after = piece_after(move, &theirs);
    if (move->to_client && is_scattered(move))
        copy_past_cache(pointer_to(theirs.address), pointer_to(next.local.address), size);
    else if (move->to_client)
        memcpy(pointer_to(theirs.address), pointer_to(next.local.address), size);
    else if (after)
        copy_piece_past_cache(pointer_to(next.local.address), pointer_to(theirs.address), size,
                              after);
    else
        copy_to_store(pointer_to(next.local.address), bytes_of(pointer_to(theirs.address), size),
                      move->size);
    give_back(holder, &next.remote);
    move_advance(move, size);
    *budget -= size;
    return STATUS_OK;
}

static void copy_some(struct bulk *bulk)
{
    for (uint32_t budget = COPY_STEP_SIZE; budget > 0 && !list_is_empty(&bulk->copies);) {
        struct move *move = LIST_FIRST_OF(&bulk->copies, struct move, queued);
        enum status status = move->status == STATUS_OK ? copy_stretch(move, &budget) : move->status;

        if (status == STATUS_AGAIN)
            return;
        move->status = status;
        if (status != STATUS_OK || move->done == move->size) {
            list_remove(&move->queued);
            finish_if_idle(move);
        }
    }
}

bool copy_step(struct bulk *bulk)
{
    bool busy = !list_is_empty(&bulk->copies);

    if (UNLIKELY(busy))
        copy_some(bulk);
    LIST_EACH (node, &bulk->gpu_batches) {
        struct gpu_batch *batch = CONTAINER_OF(node, struct gpu_batch, listed);

        busy |= batch->count > 0;
        gpu_batch_poll(batch, end_loan);
    }
    return busy;
}
