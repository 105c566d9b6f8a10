#include "daemon/link/verbs/chunks.h"

#include <stdlib.h>

#include "daemon/base/log.h"
#include "proto/base/units.h"
#include "proto/link/verbs/pinned.h"
#include "proto/memory/pcie.h"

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
                        struct error *err)
{
    *chunks = (struct chunks){
        .nic = nic,
        .memory = *memory,
        .chunk_size = LEAST_CHUNK,
        .allowance = allowance_for(nic->server_link->server, memory),
    };
    while (memory->size / chunks->chunk_size >= MOST_CHUNKS)
        chunks->chunk_size *= 2;
    chunks->count = ROUND_UP(memory->size, chunks->chunk_size) / chunks->chunk_size;
    chunks->table = calloc(chunks->count + 1, sizeof *chunks->table);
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

static void take_result(struct chunks *chunks)
{
    chunks->table[chunks->wanted].mr = chunks->result;
    if (!chunks->result) {
        refuse(chunks, chunks->wanted);
    } else if (chunks->route && !chunks->told_route) {
        log_info("%s reaches GPU memory through %s", chunks->nic->port->device, chunks->route);
        chunks->told_route = true;
    }
}

/* Sets chunks->wanted, or else refuses the chunk. */
static bool admit(struct chunks *chunks, size_t index)
{
    struct server_link *server_link = chunks->nic->server_link;
    const struct server_port *port = chunks->nic->port;
    enum gpu_direct rule = (enum gpu_direct)server_link->settings->gpu_direct;
    size_t size = locked_bytes(chunks, index);
    char limit[UNITS_TEXT_SIZE];

    chunks->wanted = index;
    if (atomic_fetch_add(&server_link->store_registered, size) + size > chunks->allowance)
        error_set(&chunks->failure, STATUS_LIMIT,
                  "the memlock limit of %s does not cover `memory` on each NIC and the sessions; "
                  "raise `ulimit -l` or LimitMEMLOCK to spare the copy",
                  units_format_bytes(limit, device_memlock_limit()));
    else if (chunks->memory.gpu && !pcie_allows_direct(port->gpu_distance, rule))
        error_set(&chunks->failure, STATUS_UNSUPPORTED, "%s %s; gpu.direct decides", port->device,
                  rule == GPU_DIRECT_NEVER ? "may not reach the GPU"
                                           : "shares no PCIe switch with the GPU");
    else
        return true;
    refuse(chunks, index);
    return false;
}

void chunks_register_now(struct chunks *chunks, size_t index)
{
    if (admit(chunks, index)) {
        register_chunk(&chunks->offload);
        take_result(chunks);
    }
}

static void registered(struct offload *offload)
{
    struct chunks *chunks = CONTAINER_OF(offload, struct chunks, offload);
    struct chunk_asker *asker = chunks->asker;

    take_result(chunks);
    chunks->asker = NULL;
    asker->waits--;
    asker->answered(asker);
}

static void ask_for(struct chunks *chunks, size_t index, struct chunk_asker *asker)
{
    const struct chunk *chunk = &chunks->table[index];

    if (LIKELY(chunk->mr) || chunk->refused || chunks->asker || !admit(chunks, index))
        return;
    asker->waits++;
    chunks->asker = asker;
    offload_start(&chunks->offload, &chunks->nic->port->bulk.loop,
                  &chunks->nic->server_link->helpers[STORE_HELPER], register_chunk, registered);
}

enum status chunks_find(struct chunks *chunks, struct ibv_sge *piece, struct chunk_asker *asker)
{
    size_t offset = piece->addr - chunks->memory.address;
    size_t index = offset / chunks->chunk_size;
    const struct chunk *chunk = &chunks->table[index];

    ask_for(chunks, index, asker);
    if (!chunk->mr)
        return chunk->refused ? STATUS_UNSUPPORTED : STATUS_AGAIN;
    /*
     * A growing store will soon need the next chunk, so register that ahead of time. Under a
     * memlock limit, or on a GPU, whose BAR1 is limited too, only the chunks in use are worth the
     * room.
     */
    if (index + 1 < chunks->count && chunks->allowance == SIZE_MAX && !chunks->memory.gpu)
        ask_for(chunks, index + 1, asker);
    piece->lkey = chunk->mr->lkey;
    piece->length = (uint32_t)MIN(piece->length, (index + 1) * chunks->chunk_size - offset);
    return STATUS_OK;
}
