/* Which buffers the session's node can reach, and the staging buffer for all other memory. */
#include <pthread.h>
#include <stdlib.h>

#include "client/lib/link/verbs/verbs.h"
#include "client/lib/session/private.h"

static enum status share(struct client_session *session, struct shared_buffer *shared,
                         const struct region *region, struct error *err)
{
    if (shared->state == SHARE_READY || shared->state == SHARE_REFUSED)
        return shared->state == SHARE_READY ? STATUS_OK : STATUS_CANCELLED;

    enum status status = session->link->ops->share(session->link, region, &shared->share, err);
    if (status == STATUS_OK && shared->state == SHARE_PENDING)
        session->progress_ns = client_session_now_ns(session);
    if (status == STATUS_UNSUPPORTED || status == STATUS_LIMIT)
        *shared = (struct shared_buffer){.state = SHARE_REFUSED};
    else if (status != STATUS_AGAIN)
        shared->state = status == STATUS_OK        ? SHARE_READY
                        : status == STATUS_PENDING ? SHARE_PENDING
                                                   : SHARE_NONE;
    return status;
}

static enum status find_on_rail(struct link *link, struct exposed *memory, struct move_plan *plan,
                                struct share *found, struct error *err)
{
    const struct rail_ops *rails = link->ops->rails;
    enum status status =
        plan->list.size == 0 ? rails->choose(link, memory, &plan->choice, err) : STATUS_OK;

    found->address = memory->region.address;
    if (status == STATUS_OK && !rails->find_key(link, memory, &plan->choice, &found->key))
        return STATUS_CANCELLED;
    return status;
}

/* `shared` is NULL on a link with rails. Above, STATUS_CANCELLED is a refusal with nothing to say.
 */
static enum status reach(struct client_session *session, struct shared_buffer *shared,
                         struct exposed *memory, kvd_piece part, struct move_plan *plan,
                         struct error *err)
{
    struct share found = {0};
    enum status status = shared ? share(session, shared, &memory->region, err)
                                : find_on_rail(session->link, memory, plan, &found, err);

    if (status == STATUS_PENDING || status == STATUS_AGAIN)
        session->expects_control = true;
    if (status == STATUS_UNSUPPORTED || status == STATUS_LIMIT)
        *buffers_error(session->group->buffers) = *err;
    if (status != STATUS_OK)
        return status == STATUS_LIMIT || status == STATUS_CANCELLED ? STATUS_UNSUPPORTED : status;

    if (shared)
        found = shared->share;
    piece_encode(plan->list.data + plan->list.size,
                 &(struct piece){found.address + (address_of(part.data) - memory->region.address),
                                 (uint32_t)part.size, found.key});
    plan->list.size += PIECE_SIZE;
    return STATUS_OK;
}

enum status shared_buffer_reach(struct client_session *session, const struct buffer *buffer,
                                kvd_piece part, struct move_plan *plan, struct error *err)
{
    if (session->link->ops->rails)
        return reach(session, NULL, buffer_backing(buffer), part, plan, err);
    if (!session->shares && !(session->shares = calloc(BUFFERS_MOST, sizeof *session->shares))) {
        error_set(buffers_error(session->group->buffers), STATUS_NO_MEMORY,
                  "out of memory to share a buffer");
        return STATUS_UNSUPPORTED;
    }
    return reach(session, &session->shares[buffer_id(buffer)], buffer_backing(buffer), part, plan,
                 err);
}

void client_session_prepare(struct client_session *session, const struct buffer *buffer)
{
    if (session->link->ops->rails)
        session->link->ops->rails->prepare(session->link, buffer_backing(buffer));
}

uint8_t *staging_slot_at(const struct client_session *session, int slot)
{
    return pointer_to(session->staging.memory.region.address) + (size_t)slot * STAGING_SLOT_SIZE;
}

enum status staging_slot_reach(struct client_session *session, int slot, uint32_t size,
                               struct move_plan *plan, struct error *err)
{
    struct staging *staging = &session->staging;

    if (staging->memory.region.address == 0) {
        struct region region;
        if (region_create_shared(&region, "kvd-staging", (size_t)STAGING_SLOTS * STAGING_SLOT_SIZE,
                                 buffers_error(session->group->buffers)) != STATUS_OK)
            return STATUS_UNSUPPORTED;
        staging->memory = (struct exposed){
            .region = region, .is_last_resort = true, .lock = PTHREAD_MUTEX_INITIALIZER};
    }
    /* There is nothing to fall back on, so each operation asks the node afresh. */
    if (staging->shared.state == SHARE_REFUSED)
        staging->shared.state = SHARE_NONE;
    return reach(session, session->link->ops->rails ? NULL : &staging->shared, &staging->memory,
                 (kvd_piece){staging_slot_at(session, slot), size}, plan, err);
}

void staging_pin_for(struct client_session *session, const void *served)
{
    struct staging *staging = &session->staging;

    if (!staging->pinned_for &&
        buffers_locate(session->group->buffers, served, true, &staging->pinned_for) == STATUS_OK &&
        staging->pinned_for)
        gpu_pin_host(staging->pinned_for, staging_slot_at(session, 0), staging->memory.region.size);
}

/* Returns false while the node has yet to let go. */
static bool end_share(struct link *link, struct shared_buffer *shared)
{
    if (shared->state == SHARE_PENDING || shared->state == SHARE_READY) {
        enum status status = link->ops->unshare(link, &shared->share);
        if (status == STATUS_PENDING || status == STATUS_AGAIN)
            return false;
    }
    *shared = (struct shared_buffer){.state = SHARE_NONE};
    return true;
}

bool client_session_withdraw(struct client_session *session, const struct buffer *buffer)
{
    return !session->shares || end_share(session->link, &session->shares[buffer_id(buffer)]);
}

void shared_buffers_end(struct client_session *session, bool forked)
{
    struct staging *staging = &session->staging;

    for (uint32_t id = 0; session->shares && !forked && id < BUFFERS_MOST; id++)
        end_share(session->link, &session->shares[id]);
    free(session->shares);
    session->shares = NULL;

    if (!forked)
        end_share(session->link, &staging->shared);
    if (staging->pinned_for)
        gpu_unpin_host(staging->pinned_for, staging_slot_at(session, 0));
    verbs_deregister(&staging->memory);
    /* A copy that the server finishes late lands in its own mapping of this memory. */
    region_unmap(&staging->memory.region);
    *staging = (struct staging){0};
}
