/*
 * A worker's entries on their way to one member. A send counts as done only if all before it went
 * well. After any failure the session ends, and the next one gets all that is not done, in order.
 */
#include <stdlib.h>

#include "daemon/base/log.h"
#include "daemon/replicate/private.h"

#define LEAST_PAUSE_NS NS_PER_MS
#define MOST_PAUSE_NS (100 * NS_PER_MS)

/* How often a stream is flushed while no reply waits for it. */
#define UNHURRIED_NS (250 * NS_PER_US)

static bool is_unhurried(const struct send *send)
{
    return send->entry->outruns_learner && send == send->entry->sends + send->entry->send_count - 1;
}

static void finish(struct stream *stream, struct send *send)
{
    stream->unhurried -= is_unhurried(send);
    send->state = SEND_DONE;
    send->entry->waiting--;
    stream->doubts -= send->entry->code == OP_DOUBT;
    stream->waiting--;
}

/*
 * Clients' uploads take a backup's memory before their puts are judged, and give it back when those
 * are refused. So a backup that is full gets a lease to take the change, before it loses its
 * copies.
 */
static bool may_find_room(const struct stream *stream, enum status status)
{
    const struct replicator *replicator = stream->replicator;
    uint64_t now_ns = replicator->worker->now_ns;

    return status == STATUS_FULL &&
           now_ns - MIN(now_ns, stream->failing_ns) < NS_PER_MS * map_of(replicator)->lease_ms;
}

static void take_refusal(struct stream *stream, struct send *send, enum status status)
{
    struct replicator *replicator = stream->replicator;
    const struct holding *holding = &replicator->holdings[send->entry->slot];

    error_set(&stream->peer.cause, status, "%s", status_text(status));
    if (status != STATUS_FULL && status != STATUS_STORAGE)
        return;
    if (send->entry->code == OP_COPY_PUT && partition_evicts(replicator->partition))
        send->drops = true;
    else if (holding_has_backup(holding, stream->member))
        stream->is_stuck |= !may_find_room(stream, status);
    else
        stream->spoils_lessons = true;
}

static void returned(struct peer *peer, struct call *call, bool answered)
{
    struct stream *stream = CONTAINER_OF(peer, struct stream, peer);
    struct send *send = CONTAINER_OF(call, struct send, call);

    if (LIKELY(answered && call->op.status == KVD_OK && !stream->is_spoilt)) {
        finish(stream, send);
        stream->failing_ns = NEVER;
        stream->pause_ns = 0;
        return;
    }
    send->state = SEND_QUEUED;
    if (answered && !stream->is_spoilt)
        take_refusal(stream, send, (enum status)call->op.status);
    stream->is_spoilt = true;
}

bool streams_open(struct replicator *replicator, member_set members)
{
    EACH_MEMBER (member, members) {
        struct stream *stream = replicator->streams[member];

        if (stream)
            continue;
        if (!(stream = replicator->streams[member] = malloc(sizeof *stream)))
            return false;
        *stream = (struct stream){.peer = {.loop = &replicator->worker->loop,
                                           .group = &replicator->group,
                                           .returned = returned},
                                  .replicator = replicator,
                                  .member = member,
                                  .failing_ns = NEVER};
    }
    return true;
}

static void hang_up(struct stream *stream)
{
    stream->is_spoilt = true;
    peer_close(&stream->peer);
    stream->is_spoilt = false;
}

void streams_close(struct replicator *replicator)
{
    for (uint32_t member = 0; member < MOST_MEMBERS; member++) {
        if (replicator->streams[member])
            hang_up(replicator->streams[member]);
        free(replicator->streams[member]);
    }
}

static bool list_pieces(struct entry *entry)
{
    const struct item *item = &entry->item;
    uint32_t count = 0;

    for (uint32_t at = 0; at < item->size; count++)
        at += extent_run(item->extent, at).size;
    entry->pieces = malloc(MAX(count, 1U) * sizeof *entry->pieces);
    for (uint32_t at = 0; at < item->size && entry->pieces;) {
        struct run run = extent_run(item->extent, at);

        entry->pieces[entry->piece_count++] =
            (kvd_piece){pointer_to(run.address), MIN(run.size, item->size - at)};
        at += run.size;
    }
    return entry->pieces != NULL;
}

static struct wire_op request_of(const struct stream *stream, const struct send *send)
{
    const struct replicator *replicator = stream->replicator;
    const struct entry *entry = send->entry;
    const struct item *item = &entry->item;
    uint64_t oldest = replicator->outbox.tail;
    struct stamp stamp = {
        .member = replicator->orders.view->self,
        .worker = replicator->worker->index,
        .epoch = entry->epoch,
        .session = stream->session,
        .serial = entry->serial,
        .doubtful = entry->send_count > 1 ? outbox_next(&replicator->outbox, &oldest)->serial : 0};
    struct wire_op op = {.code = send->drops ? OP_COPY_DELETE : entry->code,
                         .key = entry->key,
                         .if_version = item->version,
                         .expires_at_ms = item->expires_at_ms,
                         .flags = item->flags,
                         .marks = item->marks};

    op.options =
        (uint16_t)((item->version ? OP_IF_VERSION : 0) | (item->expires_at_ms ? OP_EXPIRES_AT : 0) |
                   (item->flags || item->marks ? OP_FLAGS : 0) | (entry->answers ? OP_ANSWERS : 0) |
                   (send->drops ? OP_LEAVES_HOLE : 0));
    if (op.code == OP_COPY_PUT && !item->extent) {
        op.options |= OP_VALUE;
        op.value = bytes_of(item->value, item->size);
    }
    stamp_put(&op, &stamp);
    return op;
}

static void submit(struct stream *stream, struct send *send)
{
    struct entry *entry = send->entry;
    bool uploads = entry->item.extent && !send->drops;

    if (UNLIKELY(uploads) && !entry->pieces && !list_pieces(entry)) {
        error_set(&stream->peer.cause, STATUS_NO_MEMORY, "this node is out of memory");
        stream->is_spoilt = true;
        return;
    }
    send->state = SEND_OUT;
    send->call.op =
        (kvd_op){.pieces = uploads ? entry->pieces : NULL, .piece_count = entry->piece_count};
    send->call.worker = entry->code == OP_COPY_END ? entry->worker : CALL_OWNER_OF_KEY;
    send->call.request = request_of(stream, send);
    peer_submit(&stream->peer, &send->call);
}

static bool takes_sends(const struct stream *stream)
{
    return peer_is_open(&stream->peer) && !stream->is_spoilt &&
           stream->incarnation == stream->replicator->incarnations[stream->member];
}

void stream_add(struct stream *stream, struct send *send)
{
    send->state = SEND_QUEUED;
    send->drops = false;
    stream->waiting++;
    stream->unhurried += is_unhurried(send);
    stream->doubts += send->entry->code == OP_DOUBT;
    member_add(&stream->replicator->live_streams, stream->member);
    counter_add(&stream->replicator->worker->counters.replication_changes, 1);
    if (LIKELY(takes_sends(stream)))
        submit(stream, send);
}

void stream_cancel(struct stream *stream, struct send *send)
{
    /* A session cannot cancel one call, and must not go on using an entry that is released. */
    if (send->state == SEND_OUT)
        hang_up(stream);
    finish(stream, send);
}

static void dial(struct stream *stream)
{
    struct replicator *replicator = stream->replicator;
    uint64_t position = replicator->outbox.tail;

    stream->session++;
    stream->incarnation = replicator->incarnations[stream->member];
    peer_dial(&stream->peer, &map_of(replicator)->members[stream->member]);
    for (struct entry *entry; (entry = outbox_next(&replicator->outbox, &position));)
        for (struct send *send = entry->sends; send < entry->sends + entry->send_count; send++)
            if (send->member == stream->member && send->state == SEND_QUEUED && takes_sends(stream))
                submit(stream, send);
}

static void take_failure(struct stream *stream)
{
    struct replicator *replicator = stream->replicator;
    uint64_t now_ns = replicator->worker->now_ns;
    bool was_stuck = member_has(&replicator->report.stuck, stream->member);

    hang_up(stream);
    if (stream->waiting == 0)
        return;
    stream->failing_ns = MIN(stream->failing_ns, now_ns);
    stream->retry_ns = now_ns + stream->pause_ns;
    stream->pause_ns = MIN(2 * stream->pause_ns + LEAST_PAUSE_NS, MOST_PAUSE_NS);
    stream->is_stuck |= stream->peer.cause.status == STATUS_TIMEOUT ||
                        now_ns - stream->failing_ns >= replicator->group.timeout_ns;
    if (!stream->is_stuck && !stream->spoils_lessons)
        return;
    if (!was_stuck)
        log_warning("node %s does not take changes: %s", stream->peer.name,
                    stream->peer.cause.text);
    stream->spoils_lessons = false;
    lessons_give_up(replicator, stream->member);
}

/* A worker that is about to sleep sends all that it has, so nothing gathers for long. */
static bool may_gather(const struct stream *stream)
{
    return stream->unhurried > 0 && stream->unhurried == stream->waiting &&
           worker_is_polling(stream->replicator->worker) &&
           stream->replicator->worker->now_ns - stream->polled_ns < UNHURRIED_NS;
}

static bool step(struct stream *stream)
{
    struct replicator *replicator = stream->replicator;
    bool worked = false;

    if (UNLIKELY(!stream->peer.session) && !stream->peer.ended && stream->waiting > 0 &&
        replicator->worker->now_ns >= stream->retry_ns)
        dial(stream);
    if (LIKELY(takes_sends(stream)) && !may_gather(stream)) {
        stream->polled_ns = replicator->worker->now_ns;
        worked = peer_poll(&stream->peer, replicator->worker->now_ns);
    }
    if (UNLIKELY(stream->peer.ended || stream->is_spoilt)) {
        take_failure(stream);
        worked = true;
    } else if (UNLIKELY(stream->peer.session && !takes_sends(stream))) {
        hang_up(stream); /* the member has restarted */
        worked = true;
    }

    if (stream->waiting == 0) {
        stream->is_stuck = false;
        stream->failing_ns = NEVER;
        stream->retry_ns = stream->pause_ns = 0;
        if (!stream->peer.session)
            member_put(&replicator->live_streams, stream->member, false);
    }
    if (UNLIKELY(member_has(&replicator->report.stuck, stream->member) != stream->is_stuck)) {
        member_put(&replicator->report.stuck, stream->member, stream->is_stuck);
        replicator->report_changed = true;
    }
    return worked;
}

bool streams_step(struct replicator *replicator)
{
    bool worked = false;

    EACH_MEMBER (member, replicator->live_streams)
        worked |= step(replicator->streams[member]);
    return worked;
}

bool streams_arm(struct replicator *replicator)
{
    bool may_sleep = true;

    EACH_MEMBER (member, replicator->live_streams) {
        struct stream *stream = replicator->streams[member];

        if (takes_sends(stream))
            may_sleep &= peer_arm(&stream->peer);
    }
    return may_sleep;
}

uint64_t streams_next_step_ns(const struct replicator *replicator)
{
    uint64_t next_ns = NEVER;

    EACH_MEMBER (member, replicator->live_streams) {
        const struct stream *stream = replicator->streams[member];

        if (stream->peer.session || stream->peer.ended)
            next_ns = MIN(next_ns, takes_sends(stream) ? stream->peer.due_ns : 0);
        else
            next_ns = MIN(next_ns, stream->retry_ns);
    }
    return next_ns;
}
