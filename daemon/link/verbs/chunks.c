#include "daemon/link/verbs/chunks.h"

#include <stdlib.h>

#include "daemon/base/log.h"
#include "proto/base/units.h"

enum { LEAST_CHUNK = 16 << 20, MOST_CHUNKS = 16384 };

/* Sessions cannot do without pinned memory and the store can, so they get their share first. */
static size_t allowance_for(const struct server *server, const struct region *memory)
{
    size_t limit = device_memlock_limit();

    if (memory->gpu || limit == SIZE_MAX)
        return SIZE_MAX;
    return limit - MIN(limit / 2, server->config.sessions_memory);
}

enum status chunks_open(struct chunks *chunks, struct nic *nic, const struct region *memory,
                        void (*on_change)(struct chunks *chunks), struct error *err)
{
    *chunks = (struct chunks){
        .on_change = on_change,
        .nic = nic,
        .memory = *memory,
        .chunk_size = LEAST_CHUNK,
        .allowance = allowance_for(nic->server_link->server, memory),
    };
    while (memory->size / chunks->chunk_size >= MOST_CHUNKS)
        chunks->chunk_size *= 2;
    chunks->count = memory->size / chunks->chunk_size + 1;
    chunks->table = calloc(chunks->count, sizeof *chunks->table);
    return chunks->table ? STATUS_OK : FAIL(err, STATUS_NO_MEMORY, "out of memory");
}

/* GPU memory does not count against the memlock limit. */
static size_t locked_bytes(const struct chunks *chunks, size_t index)
{
    size_t offset = index * chunks->chunk_size;

    return chunks->memory.gpu ? 0 : MIN(chunks->chunk_size, chunks->memory.size - offset);
}

void chunks_close(struct chunks *chunks)
{
    for (size_t i = 0; chunks->table && i < chunks->count; i++) {
        if (!chunks->table[i].mr)
            continue;
        ibv_dereg_mr(chunks->table[i].mr);
        atomic_fetch_sub(&chunks->nic->server_link->store_registered, locked_bytes(chunks, i));
    }
    free(chunks->table);
}

static void refuse(struct chunks *chunks, size_t index)
{
    chunks->table[index].refused = true;
    atomic_fetch_sub(&chunks->nic->server_link->store_registered, locked_bytes(chunks, index));
    if (!chunks->told_staging)
        log_warning("large values in %s memory go through a staging buffer over RDMA: %s",
                    chunks->memory.gpu ? "GPU" : "host", chunks->failure.text);
    chunks->told_staging = true;
}

static void register_chunk(struct offload *offload)
{
    struct chunks *chunks = CONTAINER_OF(offload, struct chunks, offload);
    size_t offset = chunks->wanted * chunks->chunk_size;
    struct region chunk = chunks->memory;

    chunk.address += offset;
    chunk.size = MIN(chunks->chunk_size, chunk.size - offset);
    pinned_register(chunks->nic->pd, &chunk, 0, &chunks->result, &chunks->route, &chunks->failure);
}

static void registered(struct offload *offload)
{
    struct chunks *chunks = CONTAINER_OF(offload, struct chunks, offload);
    struct session *asker = chunks->asker;

    chunks->table[chunks->wanted].mr = chunks->result;
    if (!chunks->result) {
        refuse(chunks, chunks->wanted);
    } else if (chunks->route && !chunks->told_route) {
        log_info("%s reaches GPU memory through %s", chunks->nic->context->device->name,
                 chunks->route);
        chunks->told_route = true;
    }
    chunks->asker = NULL;
    chunks->on_change(chunks);
    session_release(asker);
}

static void ask_for(struct chunks *chunks, size_t index, struct session *asker, struct loop *helper)
{
    struct server_link *server_link = chunks->nic->server_link;
    size_t size = locked_bytes(chunks, index);
    char limit[UNITS_TEXT_SIZE];

    if (atomic_fetch_add(&server_link->store_registered, size) + size > chunks->allowance) {
        error_set(&chunks->failure, STATUS_LIMIT,
                  "the memlock limit of %s does not cover `memory` and the sessions; raise "
                  "`ulimit -l` or LimitMEMLOCK to spare the copy",
                  units_format_bytes(limit, device_memlock_limit()));
        refuse(chunks, index);
        return;
    }
    session_retain(asker);
    chunks->asker = asker;
    chunks->wanted = index;
    offload_start(&chunks->offload, &server_link->bulk_loop, helper, register_chunk, registered);
}

enum status chunks_find(struct chunks *chunks, struct ibv_sge *piece, struct session *asker,
                        struct loop *helper)
{
    size_t offset = piece->addr - chunks->memory.address;
    size_t index = offset / chunks->chunk_size;
    const struct chunk *chunk = &chunks->table[index];

    if (!chunk->mr && !chunk->refused && !chunks->asker)
        ask_for(chunks, index, asker, helper);
    if (!chunk->mr)
        return chunk->refused ? STATUS_UNSUPPORTED : STATUS_AGAIN;
    piece->lkey = chunk->mr->lkey;
    piece->length = (uint32_t)MIN(piece->length, (index + 1) * chunks->chunk_size - offset);
    return STATUS_OK;
}
