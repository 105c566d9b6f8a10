#include "daemon/bulk/pinning.h"

#include <stdlib.h>
#include <unistd.h>

#include "daemon/base/log.h"

enum { CHUNK_SIZE = 32 << 20 };
enum chunk_state { UNUSED, WANTED, PINNED, REFUSED };

/* Over the store and all clients' buffers. */
static _Atomic size_t pinned_bytes;

struct pinning {
    struct region memory;
    struct loop *slow;
    struct job job;
    atomic_int ordinal; /* of a GPU that asked */
    struct gpu *gpu;    /* our own reference, since a pin goes with its context */
    bool closed;
    size_t count;
    _Atomic uint8_t chunks[];
};

static uint8_t *chunk_start(const struct pinning *pinning, size_t chunk)
{
    return pointer_to(pinning->memory.address + chunk * CHUNK_SIZE);
}

static size_t chunk_size(const struct pinning *pinning, size_t chunk)
{
    return MIN((size_t)CHUNK_SIZE, pinning->memory.size - chunk * CHUNK_SIZE);
}

static bool pin(struct pinning *pinning, size_t chunk)
{
    static atomic_bool warned;
    size_t most = (size_t)sysconf(_SC_PHYS_PAGES) / 4 * 3 * (size_t)sysconf(_SC_PAGESIZE);
    size_t size = chunk_size(pinning, chunk);
    struct error err;

    if (pinned_bytes + size <= most &&
        (pinning->gpu || gpu_open(pinning->ordinal, &pinning->gpu, &err) == STATUS_OK) &&
        gpu_pin_host(pinning->gpu, chunk_start(pinning, chunk), size)) {
        pinned_bytes += size;
        return true;
    }
    if (!atomic_exchange(&warned, true))
        log_warning("cannot pin more host memory for the GPU, so some copies are slower; keep "
                    "kvd's memory and its clients' buffers within 3/4 of the host's");
    return false;
}

static void pin_wanted(struct job *job)
{
    struct pinning *pinning = CONTAINER_OF(job, struct pinning, job);

    if (pinning->closed) {
        free(pinning);
        return;
    }
    for (size_t i = 0; i < pinning->count; i++)
        if (pinning->chunks[i] == WANTED)
            pinning->chunks[i] = pin(pinning, i) ? PINNED : REFUSED;
}

struct pinning *pinning_open(const struct region *memory, struct loop *slow)
{
    size_t count = ROUND_UP(memory->size, CHUNK_SIZE) / CHUNK_SIZE;
    struct pinning *pinning = calloc(1, sizeof *pinning + count * sizeof pinning->chunks[0]);

    if (pinning) {
        pinning->memory = *memory;
        pinning->slow = slow;
        pinning->job.run = pin_wanted;
        pinning->count = count;
    }
    return pinning;
}

void pinning_close(struct pinning *pinning)
{
    if (!pinning)
        return;
    for (size_t i = 0; i < pinning->count; i++) {
        if (pinning->chunks[i] == PINNED) {
            gpu_unpin_host(pinning->gpu, chunk_start(pinning, i));
            pinned_bytes -= chunk_size(pinning, i);
        }
    }
    gpu_close(pinning->gpu);
    pinning->closed = true;
    /* A job cannot be taken back, so one that is waiting does the freeing. */
    if (!atomic_load(&pinning->job.queued))
        free(pinning);
}

bool pinning_covers(struct pinning *pinning, uint64_t address, uint32_t *size,
                    const struct gpu *gpu)
{
    if (!pinning)
        return false;

    uint64_t offset = address - pinning->memory.address;
    _Atomic uint8_t *chunk = &pinning->chunks[offset / CHUNK_SIZE];
    uint8_t state = *chunk;

    *size = MIN(*size, (uint32_t)(CHUNK_SIZE - offset % CHUNK_SIZE));
    if (state == UNUSED) {
        pinning->ordinal = gpu_ordinal(gpu);
        if (atomic_compare_exchange_strong(chunk, &state, WANTED))
            loop_post(pinning->slow, &pinning->job);
    }
    return state == PINNED;
}
