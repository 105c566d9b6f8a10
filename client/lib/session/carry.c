#include "client/lib/session/carry_private.h"

#include <stdlib.h>

#include "client/lib/buffers/value.h"
#include "client/lib/session/transfers_private.h"

/* A frame is full once this much is attached to it, so that the worker starts on it. */
enum { FRAME_ATTACHED = 256 << 10 };

/* A smaller put always goes in the frames. */
enum { LEAST_ATTACHED = 513 };

static bool is_on_host(struct client_session *session, const kvd_op *op)
{
    struct value value = value_of(op);
    struct value_walk walk = value_walk(&value, 0, SIZE_MAX);
    struct gpu *gpu = NULL;

    if (op->flags & KVD_ALLOCATE)
        return true;
    for (kvd_piece part; !gpu && value_next(&walk, &part);)
        if (buffers_locate(session->group->buffers, part.data, true, &gpu) != STATUS_OK)
            return false;
    return !gpu;
}

static bool start_get(struct client_lane *lane, kvd_op *op, size_t capacity)
{
    struct wire_op wire = request_encode(op);

    wire.options |= OP_CARRY | OP_NUMBER;
    wire.number = capacity;
    return client_lane_write(lane, &wire, op);
}

static bool put_in_frames(struct client_lane *lane, kvd_op *op, size_t size)
{
    struct wire_op wire = request_encode(op);
    struct value value = value_of(op);
    uint8_t joined[WIRE_MAX_IN_FRAMES];

    wire.options |= OP_CARRY | OP_VALUE;
    wire.value = bytes_of(op->pieces ? joined : op->value, size);
    if (!packer_fits(&lane->requester.requests, op_size(&wire)))
        return false;
    value.ask_driver = false;
    if (op->pieces)
        value_copy(lane->session->group->buffers, &value, 0, joined, size, VALUE_FROM_CALLER);
    return client_lane_write(lane, &wire, op);
}

/* Moves on to the first free part if need be, so that few are in use and those stay in cache. */
static bool find_room(struct inbox *inbox, size_t size)
{
    if (size > inbox->part_size)
        return false;
    if (inbox->users[inbox->part] > 0 && size <= inbox->part_size - inbox->used)
        return true;
    for (uint32_t part = 0; part < INBOX_PARTS; part++) {
        if (inbox->users[part] == 0) {
            inbox->part = part;
            inbox->used = 0;
            return true;
        }
    }
    return false;
}

static bool put_attached(struct client_lane *lane, kvd_op *op, size_t size)
{
    struct link *link = lane->session->link;
    struct inbox *inbox = &lane->session->inbox;
    struct wire_op wire = request_encode(op);
    struct value value = value_of(op);
    struct value_walk walk = value_walk(&value, 0, size);
    uint64_t place = 0;

    wire.options |= OP_CARRY | OP_RANGE;
    if (!packer_fits(&lane->requester.requests, op_size(&wire)))
        return false;
    wire.offset = inbox->part * inbox->part_size + inbox->used;
    wire.length = (uint32_t)size;
    for (kvd_piece part; value_next(&walk, &part); inbox->used += (uint32_t)part.size)
        place = link->ops->attach(link, inbox->part * inbox->part_size + inbox->used,
                                  bytes_of(part.data, part.size));
    inbox->users[inbox->part]++;
    lane->session->group->counters.bytes_direct += size;

    lane->frame_attached = (lane->frame_ops > 0 ? lane->frame_attached : 0) + (uint32_t)size;
    client_lane_write(lane, &wire, op);
    op->reserved[0] = (SENT_FIRST_PART + inbox->part) | place << SENT_PLACE_SHIFT;
    if (lane->frame_attached >= FRAME_ATTACHED)
        client_lane_send(lane);
    return true;
}

static bool start_put(struct client_lane *lane, kvd_op *op, size_t size)
{
    struct inbox *inbox = &lane->session->inbox;

    if (size <= lane->carries.attached && inbox->state != INBOX_ANSWERED) {
        inbox->state = MAX(inbox->state, INBOX_WANTED);
        return false;
    }
    if (size <= lane->carries.attached && find_room(inbox, size))
        return put_attached(lane, op, size);
    /* Stalled lanes may fill the inbox, so this one waits no longer than for its own replies. */
    if (size <= lane->carries.attached && size <= inbox->part_size && lane->sent.head)
        return false;
    return size <= lane->carries.in_frames ? put_in_frames(lane, op, size)
                                           : transfers_start(lane, op, false);
}

bool carry_suits_small_put(struct client_lane *lane, const kvd_op *op)
{
    struct inbox *inbox = &lane->session->inbox;

    return op->type == KVD_PUT && op->size >= LEAST_ATTACHED &&
           op->size <= lane->carries.attached && request_is_plain(op) &&
           *lane->session->device_buffers == 0 &&
           (inbox->state != INBOX_ANSWERED || find_room(inbox, op->size));
}

bool carry_start(struct client_lane *lane, kvd_op *op)
{
    struct value value = value_of(op);
    size_t size = op->flags & KVD_ALLOCATE ? KVD_MAX_VALUE_SIZE : value_size(&value);
    uint32_t most = MAX(lane->carries.in_frames, lane->carries.attached);
    bool suits = op->type == KVD_GET ? most > 0 && !(op->flags & KVD_RANGE)
                                     : op->type == KVD_PUT && size <= most;

    if (!suits || (size > WIRE_MAX_INLINE && !is_on_host(lane->session, op)))
        return transfers_start(lane, op, false);
    if (op->type == KVD_PUT)
        return start_put(lane, op, size);
    return size <= most ? start_get(lane, op, size) : transfers_start(lane, op, true);
}

enum status carry_ask_for_inbox(struct client_session *session, struct error *err)
{
    uint8_t buffer[WIRE_MAX_CONTROL];
    bool wanted = session->inbox.state == INBOX_WANTED;

    session->expects_control |= wanted || session->inbox.state == INBOX_ASKED;
    if (!wanted)
        return STATUS_OK;
    session->inbox.state = INBOX_ASKED;
    struct control request = {.type = CONTROL_INBOX, .inbox_size = WIRE_INBOX_SIZE};
    return session->link->ops->send_control(session->link, control_encode(buffer, &request), err);
}

bool carry_take_inbox(struct client_session *session, uint32_t size)
{
    if (session->inbox.state != INBOX_ASKED || size > WIRE_INBOX_SIZE)
        return false;
    session->inbox.state = INBOX_ANSWERED;
    session->inbox.part_size = size / INBOX_PARTS;
    return true;
}

bool carry_end_put(struct client_session *session, uint64_t sent)
{
    uint64_t written = session->link->written << SENT_PLACE_SHIFT;

    session->inbox.users[(sent & SENT_KIND) - SENT_FIRST_PART]--;
    return (int64_t)(written - (sent >> SENT_PLACE_SHIFT << SENT_PLACE_SHIFT)) >= 0;
}

/* The parts of callers' memory that the next bytes of a group's values go to. */
struct destination {
    size_t skip; /* of the bytes that have been read */
    size_t size; /* of all the values */
    size_t count;
    struct iovec parts[LINK_MOST_PARTS];
};

static enum status add_value(struct destination *to, kvd_op *op, uint32_t size)
{
    if (op->type != KVD_GET || !(op->reserved[0] & SENT_CARRIES) || size > WIRE_MAX_ATTACHED)
        return STATUS_PROTOCOL;
    if ((op->flags & KVD_ALLOCATE) && !op->value) {
        op->value_size = size;
        if (!(op->value = malloc(MAX(size, 1))))
            return STATUS_NO_MEMORY;
    }
    struct value value = value_of(op);
    if (size > value_size(&value))
        return STATUS_PROTOCOL;

    size_t skipped = MIN(to->skip, size);
    struct value_walk walk = value_walk(&value, skipped, size - skipped);
    for (kvd_piece part; to->count < LINK_MOST_PARTS && value_next(&walk, &part);)
        to->parts[to->count++] = (struct iovec){part.data, part.size};
    to->skip -= skipped;
    to->size += size;
    return STATUS_OK;
}

/* The replies are only looked at. They are taken once all their values are there. */
static enum status find_destination(const struct client_lane *lane, struct bytes replies,
                                    struct destination *to)
{
    enum status status = STATUS_OK;

    to->skip = lane->session->link->attached.read;
    to->size = to->count = 0;
    for (kvd_op *op = lane->sent.head; replies.size > 0 && status == STATUS_OK;) {
        struct wire_reply reply;
        size_t size = reply_decode(replies, &reply);

        if (size == 0 || (!op && !(reply.fields & REPLY_MOVED)))
            return STATUS_PROTOCOL;
        replies = bytes_of(replies.data + size, replies.size - size);
        if (reply.fields & REPLY_MOVED)
            continue;
        if (reply.fields & REPLY_ATTACHED)
            status = reply.fields & REPLY_SIZE ? add_value(to, op, reply.size) : STATUS_PROTOCOL;
        op = op->internal;
    }
    return status;
}

enum status carry_receive(struct client_lane *lane, const struct group *group, struct error *err)
{
    struct link *link = lane->session->link;
    struct destination to;

    while (link->attached.read < link->attached.size) {
        enum status status = find_destination(lane, group->payload, &to);
        if (status == STATUS_NO_MEMORY)
            return FAIL(err, status, "out of memory for a value");
        if (status != STATUS_OK || to.size != link->attached.size)
            return FAIL(err, STATUS_PROTOCOL, "the server attached values that were not asked for");
        size_t got = link->ops->read_attached(link, to.parts, to.count);
        if (got == 0)
            return STATUS_AGAIN;
        link->attached.read += (uint32_t)got;
    }
    lane->session->group->counters.bytes_direct += link->attached.size;
    link->attached = (struct link_attached){0};
    return STATUS_OK;
}
