#include "daemon/link/verbs/mover.h"

#include <stdlib.h>
#include <sys/epoll.h>

#include "daemon/base/assert.h"

enum {
    LEAST_SLOT = 4 << 10,
    MOST_SLOT = 256 << 10,
    MEMLOCK_SHARE = 8 /* staging takes at most this part of the limit */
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
    struct staging_config config = {.slots = MOVER_SLOTS,
                                    .slot_size = MOST_SLOT,
                                    .gpu = server->device_memory.gpu,
                                    .counters = &server->counters};
    size_t share = device_memlock_limit() / MEMLOCK_SHARE;
    enum status status;

    for (unsigned slot = 0; slot < MOVER_SLOTS; slot++)
        mover_give_back_slot(mover, (uint8_t)slot);
    while ((size_t)MOVER_SLOTS * config.slot_size > share && config.slot_size > LEAST_SLOT)
        config.slot_size /= 2;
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

void mover_wait(struct mover *mover, struct mover_user *user)
{
    if (list_is_empty(&user->waiting))
        list_append(&mover->waiting, &user->waiting);
}

void mover_resume_all(struct mover *mover)
{
    struct list line;

    /* One that must wait on joins a new line, so this ends. */
    list_init(&line);
    LIST_EACH (node, &mover->waiting) {
        list_remove(node);
        list_append(&line, node);
    }
    while (!list_is_empty(&line)) {
        struct mover_user *user = LIST_FIRST_OF(&line, struct mover_user, waiting);

        list_remove(&user->waiting);
        user->resume(user);
    }
}

static void on_host_change(struct chunks *chunks)
{
    mover_resume_all(CONTAINER_OF(chunks, struct mover, host));
}

static void on_device_change(struct chunks *chunks)
{
    mover_resume_all(CONTAINER_OF(chunks, struct mover, device));
}

/*
 * Takes one event at a time, so that new moves get their turn. The user cannot be freed during the
 * call, because destroying its completion queue waits until the event has been acknowledged.
 */
static void on_completions(struct watch *watch, uint32_t ready)
{
    struct mover *mover = CONTAINER_OF(watch, struct mover, watch);
    struct ibv_cq *cq;
    void *context;

    (void)ready;
    if (ibv_get_cq_event(mover->events, &cq, &context) != 0)
        return;

    struct mover_user *user = context;

    user->completed(user);
    ibv_ack_cq_events(cq, 1);
}

enum status mover_join(struct mover *mover, struct mover_user *user, struct error *err)
{
    list_init(&user->waiting);
    mover->users++;
    return loop_watch(&mover->nic->server_link->bulk_loop, &mover->watch, EPOLLIN, err);
}

void mover_leave(struct mover *mover, struct mover_user *user)
{
    list_remove(&user->waiting);
    if (--mover->users == 0)
        loop_unwatch(&mover->nic->server_link->bulk_loop, &mover->watch);
}

static enum status open_mover(struct nic *nic, struct error *err)
{
    const struct server *server = nic->server_link->server;
    struct mover *mover = calloc(1, sizeof *mover);

    if (!mover)
        return FAIL(err, STATUS_NO_MEMORY, "out of memory");
    mover->nic = nic;
    list_init(&mover->waiting);
    if (cq_open_events(nic->context, &mover->events, err) != STATUS_OK ||
        chunks_open(&mover->host, nic, &server->memory, on_host_change, err) != STATUS_OK ||
        chunks_open(&mover->device, nic, &server->device_memory, on_device_change, err) !=
            STATUS_OK ||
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
