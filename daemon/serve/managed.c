#include "daemon/serve/managed.h"

#include "daemon/bulk/holds.h"
#include "daemon/serve/server.h"
#include "daemon/serve/session_private.h"

/* Frames that a handle left behind in a broken session must not land after its later ones. */
static void end_older_session(struct lane_private *lane)
{
    for (size_t i = 0; i < WORKER_LANE_BUCKETS; i++) {
        for (struct lane_private *other = lane->worker->lanes[i]; other;
             other = other->same_bucket) {
            if (other->handle == lane->handle && other->user == lane->user &&
                other->handle_serial != lane->handle_serial)
                lane_end_session(other->handle_serial < lane->handle_serial ? other : lane);
        }
    }
}

static enum status take_epoch(struct lane_private *lane, struct lead *lead,
                              const struct wire_op *op)
{
    if (lane->handle == 0 && op->if_version != 0) {
        lane->handle = op->if_version;
        lane->handle_serial = op->offset;
        end_older_session(lane);
    }
    if (lane->broken || op->number > lead->epoch)
        return STATUS_AGAIN;
    lead->caller_epoch = lane->epoch = (uint32_t)op->number;
    return STATUS_OK;
}

static enum status take_change(struct lane_private *lane, struct lead *lead,
                               const struct wire_op *op, const struct lookup *lookup)
{
    bool commits = op->code == OP_COPY_PUT && (op->options & OP_HOLD);
    struct item item = {.value = op->value.data,
                        .size = (uint32_t)op->value.size,
                        .flags = op->flags,
                        .marks = op->marks,
                        .version = op->if_version,
                        .expires_at_ms = MIN(op->expires_at_ms, (uint64_t)INT64_MAX)};
    enum status status;

    if (item.size > WIRE_MAX_INLINE || item.version > INT64_MAX)
        status = STATUS_INVALID;
    else if (commits && !holds_filled(&lane->base.holder, op->hold, &item))
        status = STATUS_TRANSFER_FAILED;
    else
        status = lead->ops->take(lead, op, lookup, &item);
    if (commits && status != STATUS_AGAIN)
        holds_release(&lane->base.holder, op->hold);
    lane->mark = partition_disk_mark(lane->worker->base.partition);
    return status;
}

enum status managed_run(struct lane_private *lane, const struct wire_op *op,
                        const struct lookup *lookup, struct encoder *payload,
                        struct wire_reply *reply)
{
    struct server_desk *desk = lane->worker->base.server->desk;
    struct lead *lead = partition_lead(lane->worker->base.partition);

    if (!lead || op->code < OP_MAP || op->code > OP_AMEND)
        return STATUS_UNSUPPORTED;
    if (op->code == OP_MAP || op->code == OP_AMEND)
        return desk->answer(desk, op, payload, reply);
    if (op->code == OP_EPOCH)
        return lane->from_member ? STATUS_INVALID : take_epoch(lane, lead, op);

    /*
     * A lane that has served as a client's cannot become a member's. A member's marks count changes
     * on the disk instead, so replies that are waiting would be let go at the wrong time.
     */
    if (UNLIKELY(!lane->from_member) &&
        (!lane->base.session->own->may_be_member || lane->epoch != 0 || lane->mark != 0))
        return STATUS_DENIED;
    lane->from_member = true;
    return op->code == OP_HEARTBEAT ? desk->answer(desk, op, payload, reply)
                                    : take_change(lane, lead, op, lookup);
}
