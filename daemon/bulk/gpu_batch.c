#include "daemon/bulk/gpu_batch.h"

#include <stdlib.h>

#include "daemon/base/assert.h"

enum status gpu_batch_find(struct list *batches, const struct gpu *gpu, struct gpu_batch **batch,
                           struct error *err)
{
    LIST_EACH (node, batches) {
        *batch = CONTAINER_OF(node, struct gpu_batch, listed);
        if (gpu_ordinal((*batch)->copier.gpu) == gpu_ordinal(gpu))
            return STATUS_OK;
    }

    struct gpu_batch *added = calloc(1, sizeof *added);
    if (!added)
        return FAIL(err, STATUS_NO_MEMORY, "out of memory for a GPU's copies");
    enum status status = copier_open(&added->copier, gpu, err);
    if (status != STATUS_OK) {
        free(added);
        return status;
    }
    list_append(batches, &added->listed);
    *batch = added;
    return STATUS_OK;
}

bool gpu_batch_add(struct gpu_batch *batch, struct loan loan, uint64_t to, uint64_t from)
{
    ASSERT(gpu_batch_has_room(batch));
    batch->loans[batch->count++] = loan;
    batch->bytes += loan.piece.size;
    return copier_start(&batch->copier, to, from, loan.piece.size);
}

void gpu_batch_poll(struct gpu_batch *batch,
                    void (*ended)(const struct loan *loan, enum status status))
{
    enum status status = copier_poll(&batch->copier);

    if (status == STATUS_PENDING)
        return;
    for (uint32_t i = 0; i < batch->count; i++)
        ended(&batch->loans[i], status);
    batch->count = 0;
    batch->bytes = 0;
}

void gpu_batch_close_all(struct list *batches)
{
    LIST_EACH (node, batches) {
        struct gpu_batch *batch = CONTAINER_OF(node, struct gpu_batch, listed);

        copier_close(&batch->copier);
        free(batch);
    }
    list_init(batches);
}
