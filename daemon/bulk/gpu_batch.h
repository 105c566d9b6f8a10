/*
 * The copies that one worker has given to one GPU, and the clients' pieces that are borrowed for
 * them. The GPU says only when all of them have ended, so they end together.
 */
#pragma once

#include "daemon/bulk/copier.h"
#include "daemon/bulk/move.h"

enum {
    GPU_BATCH_COPIES = 256,
    GPU_BATCH_BYTES = 8 << 20 /* bounds how long a finished move waits for the others */
};

struct gpu_batch {
    struct list listed;
    struct copier copier;
    uint32_t count;
    size_t bytes;
    struct loan {
        struct move *move;
        struct piece piece;
    } loans[GPU_BATCH_COPIES];
};

/* The batch for a GPU's device, which is added to the list at first use. */
enum status gpu_batch_find(struct list *batches, const struct gpu *gpu, struct gpu_batch **batch,
                           struct error *err);

static inline bool gpu_batch_has_room(const struct gpu_batch *batch)
{
    return batch->count < GPU_BATCH_COPIES && batch->bytes < GPU_BATCH_BYTES;
}

/*
 * Starts a copy of as many bytes as the loan's piece has. It returns false if the copy has failed,
 * and even then the loan stays in the batch until that ends.
 */
bool gpu_batch_add(struct gpu_batch *batch, struct loan loan, uint64_t to, uint64_t from);

/* If no copy runs any more, hands each loan to `ended` with the outcome, and empties the batch. */
void gpu_batch_poll(struct gpu_batch *batch,
                    void (*ended)(const struct loan *loan, enum status status));

/* Waits for the copies, and frees the batches. */
void gpu_batch_close_all(struct list *batches);
