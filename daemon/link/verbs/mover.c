#include "daemon/link/verbs/mover.h"

#include <stdlib.h>
#include <sys/epoll.h>

#include "daemon/base/assert.h"
#include "daemon/base/supervisor.h"
#include "proto/base/clock.h"

enum {
    LEAST_SLOT = 4 << 10,
    MOST_SLOT = 256 << 10,
    MEMLOCK_SHARE = 8 /* staging on all ports takes at most this part of the limit */
};

uint8_t mover_take_slot(struct mover *mover)
{
    return mover->free_count > 0 ? mover->free_slots[--mover->free_count] : MOVER_NO_SLOT;
}

void mover_give_back_slot(struct mover *mover, uint8_t slot)
{
    ASSERT(mover->free_count < MOVER_SLOTS);
    mover->free_slots[mover->free_count++] = slot;
}

struct ibv_sge mover_slot_piece(const struct mover *mover, uint8_t slot, uint32_t size)
{
    return pinned_piece(&mover->slots, (size_t)slot * mover->staging.config.slot_size, size);
}

static enum status open_staging(struct mover *mover, struct error *err)
{
    struct server *server = mover->nic->server_link->server;
    struct staging_config config = {
        .slots = MOVER_SLOTS, .gpu = server->device_memory.gpu, .counters = &server->counters};
    size_t share = (size_t)MEMLOCK_SHARE * MOVER_SLOTS * mover->nic->server_link->memlock_ports;
    enum status status;

    for (unsigned slot = 0; slot < MOVER_SLOTS; slot++)
        mover_give_back_slot(mover, (uint8_t)slot);
    config.slot_size = device_affordable_bytes(MOST_SLOT, LEAST_SLOT, share);
    /* Sessions may have taken most of the limit by now. */
    while ((status = pinned_open(&mover->slots, mover->nic->pd,
                                 (size_t)MOVER_SLOTS * config.slot_size + CACHE_LINE,
                                 "pin a staging buffer", err)) == STATUS_LIMIT &&
           config.slot_size > LEAST_SLOT)
        config.slot_size /= 2;
    if (status != STATUS_OK)
        return status;
    config.memory = pinned_at(&mover->slots, 0);
    return staging_open(&mover->staging, &config, err);
}

/* A user cannot be freed during this: destroying its CQ waits for the acknowledgement. */
static void on_completions(struct watch *watch, uint32_t ready)
{
    struct mover *mover = CONTAINER_OF(watch, struct mover, watch);
    struct ibv_cq *cq;
    void *armed;

    (void)ready;
    if (ibv_get_cq_event(mover->events, &cq, &armed) != 0)
        return;
    *(bool *)armed = false;
    ibv_ack_cq_events(cq, 1);
}

enum status mover_join(struct mover *mover, struct error *err)
{
    mover->users++;
    return loop_watch(&mover->nic->port->bulk.loop, &mover->watch, EPOLLIN, err);
}

void mover_leave(struct mover *mover)
{
    if (--mover->users == 0)
        loop_unwatch(&mover->nic->port->bulk.loop, &mover->watch);
}

static enum status open_mover(struct nic *nic, struct error *err)
{
    const struct server *server = nic->server_link->server;
    struct mover *mover = calloc(1, sizeof *mover);

    if (!mover)
        return FAIL(err, STATUS_NO_MEMORY, "out of memory");
    mover->nic = nic;
    if (cq_open_events(nic->context, &mover->events, err) != STATUS_OK ||
        chunks_open(&mover->host, nic, &server->memory, err) != STATUS_OK ||
        chunks_open(&mover->device, nic, &server->device_memory, err) != STATUS_OK ||
        open_staging(mover, err) != STATUS_OK) {
        mover_close(mover);
        return err->status;
    }
    mover->watch = (struct watch){.ready = on_completions, .fd = mover->events->fd};
    nic->mover = mover;
    return STATUS_OK;
}

enum status mover_get(struct nic *nic, struct mover **mover, struct error *err)
{
    pthread_mutex_lock(&nic->lock);
    enum status status = nic->mover ? STATUS_OK : open_mover(nic, err);

    *mover = nic->mover;
    pthread_mutex_unlock(&nic->lock);
    return status;
}

static enum status register_all(struct chunks *chunks)
{
    uint64_t told_ns = clock_now_ns();

    for (size_t i = 0; i < chunks->count; i++) {
        if (supervisor_wants_stop())
            return STATUS_CANCELLED;
        chunks_register_now(chunks, i);
        if (clock_now_ns() - told_ns >= NS_PER_S) {
            told_ns = clock_now_ns();
            supervisor_progress("registering memory with %s: %zu%%", chunks->nic->port->device,
                                100 * i / chunks->count);
        }
    }
    return STATUS_OK;
}

enum status mover_register_store(struct mover *mover)
{
    enum status status = register_all(&mover->host);

    return status == STATUS_OK ? register_all(&mover->device) : status;
}

void mover_close(struct mover *mover)
{
    if (!mover)
        return;
    staging_close(&mover->staging);
    pinned_close(&mover->slots, false);
    chunks_close(&mover->device);
    chunks_close(&mover->host);
    if (mover->events)
        ibv_destroy_comp_channel(mover->events);
    free(mover);
}
