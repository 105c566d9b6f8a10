/* The moves of a transfer: straight to the caller's memory where the node can, or staged. */
#include "client/lib/buffers/value.h"
#include "client/lib/session/moves_private.h"

static enum status copy_staged(struct client_session *session, const struct motion *motion)
{
    struct value value = value_of(motion->transfer->op);

    value.ask_driver = true;
    staging_pin_for(session, value_piece(&value, 0).data);
    session->group->counters.bytes_staged += motion->size;
    return value_copy(session->group->buffers, &value, motion->offset,
                      staging_slot_at(session, motion->slot), motion->size,
                      is_upload(motion->transfer) ? VALUE_FROM_CALLER : VALUE_TO_CALLER);
}

static void rewind_to_gap(struct transfer *transfer)
{
    transfer->has_gap = false;
    if (transfer->status == STATUS_OK && ++transfer->rewinds > MOST_REWINDS)
        transfer->status = STATUS_TRANSFER_FAILED;
    transfer->asked = transfer->gap;
}

bool transfers_take_move(struct client_lane *lane, const struct wire_reply *reply)
{
    struct client_session *session = lane->session;

    if (!lane->transfers || reply->number >= WIRE_MOVES)
        return false;
    struct motion *motion = &lane->transfers->motions[reply->number];
    struct transfer *transfer = motion->transfer;
    if (!transfer || transfer->phase == PHASE_ASKED)
        return false;

    if (session->link->ops->rails)
        session->link->ops->rails->arrive(session->link, &motion->choice, motion->size, reply);
    /* A move that was sent along with a get finds nothing to do if the value is small. */
    if (transfer->held && transfer->status == STATUS_OK) {
        if (reply->status == STATUS_UNAVAILABLE && motion->choice.name != 0) {
            transfer->gap = transfer->has_gap ? MIN(transfer->gap, motion->offset) : motion->offset;
            transfer->has_gap = true;
        } else if (reply->status == STATUS_NOT_FOUND && (reply->fields & REPLY_LOST) &&
                   !is_upload(transfer)) {
            transfer->status = STATUS_NOT_FOUND;
            transfer->op->value_size = 0;
            transfer->op->version = 0;
        } else if (reply->status != STATUS_OK) {
            transfer->status =
                reply->status == STATUS_LIMIT ? STATUS_LIMIT : STATUS_TRANSFER_FAILED;
        } else if (motion->slot == DIRECT) {
            session->group->counters.bytes_direct +=
                MIN(motion->size, transfer->size - motion->offset);
        } else if (!is_upload(transfer)) {
            transfer->status = copy_staged(session, motion);
        }
    }
    /* The server's closing READ proves that the bytes are in memory, not that kernels see them. */
    if (motion->slot == DIRECT && !is_upload(transfer) && session->link->ops->lossy)
        buffers_flush_devices(session->group->buffers);
    if (motion->slot != DIRECT)
        session->staging.used &= ~(1U << motion->slot);
    motion->transfer = NULL;
    transfer->awaits_disk = false;
    transfer->moves--;
    lane->transfers->moves--;
    if (transfer->has_gap && transfer->moves == 0)
        rewind_to_gap(transfer);
    return true;
}

/*
 * Lists the caller's own memory. STATUS_UNSUPPORTED if the server cannot reach all of it. On rails
 * a move ends where the memory passes to another device: that has another nearest NIC, and the READ
 * that closes a move proves nothing about a second path on PCIe.
 */
static enum status plan_direct(struct client_session *session, struct motion *motion,
                               struct move_plan *plan, struct error *err)
{
    struct value value = value_of(motion->transfer->op);
    struct value_walk walk = value_walk(&value, motion->offset, motion->size);
    const struct gpu *gpu = NULL;
    size_t listed = 0;

    if (motion->transfer->op->flags & KVD_ALLOCATE)
        return STATUS_UNSUPPORTED;
    for (kvd_piece part; value_next(&walk, &part); listed += part.size) {
        struct buffer *buffer = buffers_find(session->group->buffers, part.data, part.size);
        if (!buffer)
            return STATUS_UNSUPPORTED;

        bool may_end = listed > 0 && session->link->ops->rails;
        if (may_end && buffer_region(buffer)->gpu != gpu)
            break;
        enum status status = shared_buffer_reach(session, buffer, part, plan, err);
        if (status == STATUS_UNSUPPORTED && may_end)
            break;
        if (status != STATUS_OK)
            return status;
        gpu = buffer_region(buffer)->gpu;
    }
    motion->size = (uint32_t)listed;
    return STATUS_OK;
}

enum { SLOTS_NOT_FOR_DISK = 2 };

static enum status plan_staged(struct client_session *session, struct motion *motion,
                               struct move_plan *plan, struct error *err)
{
    motion->slot = __builtin_ctz(~session->staging.used);
    motion->size = MIN(motion->size, (uint32_t)STAGING_SLOT_SIZE);
    /* A load may need the memory that other transfers hold, so those must be able to go on. */
    if (motion->slot >= STAGING_SLOTS - (motion->transfer->awaits_disk ? SLOTS_NOT_FOR_DISK : 0))
        return STATUS_AGAIN;
    plan->list.size = 0;
    return staging_slot_reach(session, motion->slot, motion->size, plan, err);
}

/*
 * STATUS_PENDING: a buffer is being shared. STATUS_AGAIN: the move cannot be planned yet.
 * STATUS_UNSUPPORTED: it never can, and buffers_error() says why.
 */
static enum status plan_move(struct client_session *session, struct motion *motion,
                             struct move_plan *plan, struct error *err)
{
    const struct transfer *transfer = motion->transfer;
    enum status status = plan_direct(session, motion, plan, err);

    if (status != STATUS_UNSUPPORTED)
        return status;
    /* Most gets into ordinary memory find a small value, and need no staging. */
    if (transfer->phase == PHASE_ASKED && !is_upload(transfer))
        return STATUS_AGAIN;
    return plan_staged(session, motion, plan, err);
}

/*
 * Returns STATUS_OK if it has sent the next move or has failed the transfer. Any other status comes
 * from plan_move() or from the link.
 */
static enum status send_move(struct client_lane *lane, struct transfer *transfer, struct error *err)
{
    struct client_session *session = lane->session;
    uint8_t pieces[WIRE_MAX_PIECES * PIECE_SIZE];
    struct move_plan plan = {.list = {.data = pieces, .capacity = sizeof pieces},
                             .choice.to_client = !is_upload(transfer)};
    struct motion motion = {.transfer = transfer,
                            .offset = transfer->asked,
                            .size = MIN(transfer->size - transfer->asked, (uint32_t)WIRE_MAX_MOVE),
                            .slot = DIRECT};
    enum status status = plan_move(session, &motion, &plan, err);
    if (status == STATUS_UNSUPPORTED) {
        transfer->status = buffers_error(session->group->buffers)->status;
        return STATUS_OK;
    }
    if (status != STATUS_OK)
        return status;

    uint32_t id = 0;
    while (lane->transfers->motions[id].transfer)
        id++;
    motion.choice = plan.choice;
    /* A move that names its rail may have to be sent again, so the hold must outlast it. */
    bool last = !is_upload(transfer) && motion.offset + motion.size == transfer->size &&
                motion.choice.name == 0;
    struct wire_op wire = {.code = OP_MOVE,
                           .options = OP_HOLD | OP_RANGE | OP_NUMBER | OP_VALUE |
                                      (last ? OP_LAST : 0) | (motion.choice.name ? OP_FLAGS : 0),
                           .value = encoded(&plan.list),
                           .flags = motion.choice.name,
                           .number = id,
                           .offset = transfer->start + motion.offset,
                           .length = motion.size,
                           .hold = hold_of(lane, transfer)};
    if (!packer_fits(&lane->requester.requests, op_size(&wire)))
        return STATUS_AGAIN;
    if (motion.slot != DIRECT && is_upload(transfer) &&
        (transfer->status = copy_staged(session, &motion)) != STATUS_OK)
        return STATUS_OK;

    client_lane_write(lane, &wire, NULL);
    if (session->link->ops->rails)
        session->link->ops->rails->depart(session->link, &motion.choice, motion.size);
    if (motion.slot != DIRECT) {
        session->staging.used |= 1U << motion.slot;
        /* The worker can start on this slot while we fill the next. */
        client_lane_send(lane);
    }
    lane->transfers->motions[id] = motion;
    lane->transfers->moves++;
    transfer->moves++;
    transfer->asked += motion.size;
    transfer->released = last;
    return STATUS_OK;
}

static bool may_move(const struct client_lane *lane, const struct transfer *transfer)
{
    bool size_is_known = is_upload(transfer) || transfer->phase != PHASE_ASKED;

    if (transfer->phase == PHASE_IN_LINE || transfer->phase == PHASE_ASKED_AGAIN ||
        transfer->has_gap)
        return false;
    return transfer->status == STATUS_OK && transfer->asked < transfer->size &&
           transfer->moves < (size_is_known && !transfer->awaits_disk ? MOVES_A_TRANSFER : 1) &&
           lane->transfers->moves < WIRE_MOVES;
}

enum status transfer_send_moves(struct client_lane *lane, struct transfer *transfer,
                                struct error *err)
{
    enum status status = STATUS_OK;

    while (status == STATUS_OK && may_move(lane, transfer))
        status = send_move(lane, transfer, err);
    return status == STATUS_AGAIN || status == STATUS_PENDING ? STATUS_OK : status;
}
