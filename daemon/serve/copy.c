#include "daemon/serve/copy.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "daemon/base/log.h"
#include "daemon/serve/flight.h"
#include "daemon/serve/lane.h"
#include "daemon/serve/pinning.h"
#include "daemon/serve/server.h"

/* Handing a copy to the GPU takes about as long as the CPU needs for this many bytes. */
enum { LAUNCH_COST = 16 << 10 };

/* A value of this size would push the index out of the cache, so it is written past it. */
enum { STREAMED_SIZE = 256 << 10 };

/* Also spares the CPU reading each line that it is about to overwrite. */
static void copy_past_cache(uint8_t *to, const uint8_t *from, size_t size)
{
    size_t done = 0;

#ifdef __SSE2__
    done = MIN(size, -(uintptr_t)to % CACHE_LINE);
    memcpy(to, from, done);
    for (; size - done >= CACHE_LINE; done += CACHE_LINE) {
#pragma GCC unroll 4
        for (size_t at = done; at < done + CACHE_LINE; at += sizeof(__m128i))
            _mm_stream_si128((__m128i *)(to + at), _mm_loadu_si128((const __m128i *)(from + at)));
    }
    _mm_sfence();
#endif
    memcpy(to + done, from + done, size - done);
}

void copy_start(struct move *move)
{
    list_append(&move->lane->worker->copies, &move->queued);
}

static void give_back(struct lane *lane, const struct piece *piece)
{
    if (lane->link->give_back)
        lane->link->give_back(lane, piece);
}

static void finish_if_idle(struct move *move)
{
    if (move->outstanding == 0 && list_is_empty(&move->queued))
        move_finish(move, move->status);
}

static void take_landed(const struct loan *loan, bool copied)
{
    struct move *move = loan->move;

    give_back(move->lane, &loan->piece);
    move->outstanding--;
    if (!copied)
        move->status = STATUS_TRANSFER_FAILED;
    finish_if_idle(move);
}

/* Whether the GPU can copy without the CPU. May shorten *size to where that stops being so. */
static bool gpu_copies_alone(struct lane *lane, const struct stretch *next,
                             const struct region *theirs, uint32_t *size)
{
    struct server *server = lane->worker->server;

    if (!next->local.on_device)
        return pinning_covers(server->pinning, next->local.address, size, theirs->gpu);
    return theirs->gpu || (lane->link->pinning_of &&
                           pinning_covers(lane->link->pinning_of(lane, &next->remote),
                                          theirs->address, size, server->device_memory.gpu));
}

/* Passes the borrowed piece on to a flight, or gives it back. STATUS_AGAIN if that is full. */
static enum status launch(struct move *move, struct stretch next, const struct region *theirs,
                          uint32_t *budget)
{
    struct worker *worker = move->lane->worker;
    uint64_t to = move->to_client ? theirs->address : next.local.address;
    uint64_t from = move->to_client ? next.local.address : theirs->address;
    struct flight *flight;
    struct error err;

    enum status status =
        flight_find(&worker->flights, theirs->gpu ? theirs->gpu : worker->server->device_memory.gpu,
                    &flight, &err);
    if (status == STATUS_OK && !flight_has_room(flight))
        status = STATUS_AGAIN;
    if (status == STATUS_OK) {
        uint32_t size = next.remote.size;
        bool alone = gpu_copies_alone(move->lane, &next, theirs, &size);

        next.remote.size = alone ? size : MIN(size, *budget);
        *budget -= MIN(*budget, MAX(alone ? 0 : next.remote.size, (uint32_t)LAUNCH_COST));
        move->outstanding++;
        move_advance(move, next.remote.size);
        status = flight_add(flight, (struct loan){move, next.remote}, to, from, &err);
    } else {
        give_back(move->lane, &next.remote);
    }
    if (status == STATUS_OK || status == STATUS_AGAIN)
        return status;
    log_warning("%s", err.text);
    return STATUS_TRANSFER_FAILED;
}

static enum status copy_stretch(struct move *move, uint32_t *budget)
{
    struct lane *lane = move->lane;
    struct stretch next = move_next(move, UINT32_MAX);
    struct region theirs;

    enum status status =
        lane->broken ? STATUS_TRANSFER_FAILED : lane->link->borrow(lane, &next.remote, &theirs);
    if (status != STATUS_OK)
        return status;
    if (next.local.on_device || theirs.gpu)
        return launch(move, next, &theirs, budget);

    uint32_t size = MIN(next.local.size, *budget);
    if (move->to_client)
        memcpy(pointer_to(theirs.address), pointer_to(next.local.address), size);
    else if (move->size >= STREAMED_SIZE)
        copy_past_cache(pointer_to(next.local.address), pointer_to(theirs.address), size);
    else
        memcpy(pointer_to(next.local.address), pointer_to(theirs.address), size);
    give_back(lane, &next.remote);
    move_advance(move, size);
    *budget -= size;
    return STATUS_OK;
}

static void copy_some(struct worker *worker)
{
    for (uint32_t budget = COPY_STEP_SIZE; budget > 0 && !list_is_empty(&worker->copies);) {
        struct move *move = LIST_FIRST_OF(&worker->copies, struct move, queued);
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

bool copy_step(struct worker *worker)
{
    bool busy = !list_is_empty(&worker->copies);

    if (UNLIKELY(busy))
        copy_some(worker);
    LIST_EACH (node, &worker->flights) {
        struct flight *flight = CONTAINER_OF(node, struct flight, listed);

        busy |= flight->count > 0;
        flight_land(flight, take_landed);
    }
    return busy;
}
