/* Which buffers the session's node can reach, and the staging buffer for all other memory. */
#include <stdlib.h>

#include "client/lib/session/private.h"

static enum status reach(struct client_session *session, struct shared_buffer *shared,
                         const struct region *region, kvd_piece part, struct piece *piece,
                         struct error *err)
{
    if (shared->state == SHARE_REFUSED)
        return STATUS_UNSUPPORTED;
    if (shared->state != SHARE_READY) {
        enum status status = session->link->ops->share(session->link, region, &shared->share, err);
        if (status == STATUS_PENDING)
            shared->state = SHARE_PENDING;
        if (status == STATUS_PENDING || status == STATUS_AGAIN) {
            session->expects_control = true;
            return status;
        }
        if (status == STATUS_UNSUPPORTED || status == STATUS_LIMIT) {
            *shared = (struct shared_buffer){.state = SHARE_REFUSED};
            *buffers_error(session->group->buffers) = *err;
            return STATUS_UNSUPPORTED;
        }
        if (status == STATUS_OK && shared->state == SHARE_PENDING)
            session->progress_ns = client_session_now_ns(session);
        shared->state = status == STATUS_OK ? SHARE_READY : SHARE_NONE;
        if (status != STATUS_OK)
            return status;
    }
    *piece = (struct piece){shared->share.address + (address_of(part.data) - region->address),
                            (uint32_t)part.size, shared->share.key};
    return STATUS_OK;
}

enum status shared_buffer_reach(struct client_session *session, const struct buffer *buffer,
                                kvd_piece part, struct piece *piece, struct error *err)
{
    if (!session->shares && !(session->shares = calloc(BUFFERS_MOST, sizeof *session->shares))) {
        error_set(buffers_error(session->group->buffers), STATUS_NO_MEMORY,
                  "out of memory to share a buffer");
        return STATUS_UNSUPPORTED;
    }
    return reach(session, &session->shares[buffer_id(buffer)], buffer_region(buffer), part, piece,
                 err);
}

uint8_t *staging_slot_at(const struct client_session *session, int slot)
{
    return pointer_to(session->staging.region.address) + (size_t)slot * STAGING_SLOT_SIZE;
}

enum status staging_slot_reach(struct client_session *session, int slot, uint32_t size,
                               struct piece *piece, struct error *err)
{
    struct staging *staging = &session->staging;

    if (staging->region.address == 0) {
        struct region region;
        if (region_create_shared(&region, "kvd-staging", (size_t)STAGING_SLOTS * STAGING_SLOT_SIZE,
                                 buffers_error(session->group->buffers)) != STATUS_OK)
            return STATUS_UNSUPPORTED;
        staging->region = region;
    }
    /* There is nothing to fall back on, so each operation asks the node afresh. */
    if (staging->shared.state == SHARE_REFUSED)
        staging->shared.state = SHARE_NONE;
    return reach(session, &staging->shared, &staging->region,
                 (kvd_piece){staging_slot_at(session, slot), size}, piece, err);
}

void staging_pin_for(struct client_session *session, const void *served)
{
    struct staging *staging = &session->staging;

    if (!staging->pinned_for &&
        buffers_locate(session->group->buffers, served, true, &staging->pinned_for) == STATUS_OK &&
        staging->pinned_for)
        gpu_pin_host(staging->pinned_for, pointer_to(staging->region.address),
                     staging->region.size);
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
        gpu_unpin_host(staging->pinned_for, pointer_to(staging->region.address));
    /* A copy that the server finishes late lands in its own mapping of this memory. */
    region_unmap(&staging->region);
    *staging = (struct staging){0};
}
