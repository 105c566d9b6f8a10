#include "client/lib/link/tcp/tcp.h"

#include <linux/sockios.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "client/lib/link/tcp/socket_private.h"
#include "proto/link/stream.h"

_Static_assert((int)LINK_MOST_PARTS <= (int)STREAM_MAX_PARTS, "they are read in one call");

enum { MOST_SHARES = 1024, MOST_PULLED = STREAM_PULLS * WIRE_MAX_PIECES, READ_A_CALL = 1 << 20 };

struct tcp_lane {
    void *memory;
    struct ring replies;
    const uint32_t *done;
};

/* What large values need; made at the first share. */
struct tcp_bulk {
    struct bytes shares[MOST_SHARES]; /* by key */
    uint32_t pulled_first;
    uint32_t pulled_count;
    struct piece pulled[MOST_PULLED]; /* that we have yet to push */
};

/* Places in the connection's two streams of bytes, from which flow() tells progress. */
struct tcp_flow {
    uint64_t push_end;     /* where our latest push ends */
    uint64_t taken;        /* of the server's frames, and the values attached to them */
    uint64_t pushes_taken; /* of the bytes that follow its FRAME_PUSHes */

    /* As of the last flow(). */
    uint64_t offered; /* all that we had to send */
    uint64_t acknowledged;
    uint64_t received;
    uint64_t queued;
};

struct tcp_link {
    struct link link;
    struct bytes control;  /* held in the stream's buffer until it is taken */
    struct bytes arriving; /* what is left of the push that is being read */
    struct bytes early;    /* a reply frame, held there until its ring has room */
    bool cannot_send;      /* the server has gone, so receive() reads on to its last words */
    bool needs_no_acks;    /* the server sends replies as fast as we read them */
    uint64_t frames_end;   /* where the last frame that we have queued ends */
    struct error failure;  /* of read_attached() */
    struct tcp_bulk *bulk;
    struct tcp_flow flow;
    struct tcp_lane lanes[WIRE_MAX_WORKERS];
    struct stream stream;
};

static struct tcp_link *tcp_of(struct link *link)
{
    return CONTAINER_OF(link, struct tcp_link, link);
}

/* The server names our memory, so it reaches only what has been shared. */
static enum status resolve(const struct tcp_link *tcp, const struct piece *piece,
                           struct bytes *memory, struct error *err)
{
    struct bytes whole =
        tcp->bulk && piece->key < MOST_SHARES ? tcp->bulk->shares[piece->key] : bytes_of(NULL, 0);

    if (piece->size == 0 || piece->address > whole.size ||
        piece->size > whole.size - piece->address)
        return FAIL(err, STATUS_PROTOCOL, "the server named memory that was not shared with it");
    *memory = bytes_of(whole.data + piece->address, piece->size);
    return STATUS_OK;
}

static enum status push_next(struct tcp_link *tcp, struct error *err)
{
    struct tcp_bulk *bulk = tcp->bulk;
    struct piece *pulled = &bulk->pulled[bulk->pulled_first];
    struct piece part = {pulled->address, MIN(pulled->size, (uint32_t)STREAM_MAX_PUSH),
                         pulled->key};
    struct bytes memory;
    enum status status = resolve(tcp, &part, &memory, err);
    if (status != STATUS_OK)
        return status;

    stream_push(&tcp->stream, &part, memory.data);
    tcp->flow.push_end = tcp->stream.queued;
    pulled->address += part.size;
    pulled->size -= part.size;
    if (pulled->size == 0) {
        bulk->pulled_first = (bulk->pulled_first + 1) % MOST_PULLED;
        bulk->pulled_count--;
    }
    return STATUS_OK;
}

static bool is_pulled(const struct tcp_link *tcp)
{
    return tcp->bulk && tcp->bulk->pulled_count > 0;
}

static enum status flush(struct link *link, struct error *err)
{
    struct tcp_link *tcp = tcp_of(link);
    enum status status = STATUS_OK;

    while (status == STATUS_OK) {
        while (status == STATUS_OK && is_pulled(tcp) &&
               tcp->flow.push_end < tcp->stream.written + STREAM_BATCH_SIZE)
            status = push_next(tcp, err);
        if (status != STATUS_OK ||
            (stream_backlog(&tcp->stream) == 0 && !tcp->stream.out_of_memory))
            break;
        link->counters.doorbells++;
        status = stream_flush(&tcp->stream, err);
    }
    link->written = tcp->stream.written;
    tcp->cannot_send |= status == STATUS_UNAVAILABLE;
    link->blocked = status == STATUS_AGAIN;
    return link->blocked ? STATUS_OK : status;
}

static enum status send_control(struct link *link, struct bytes message, struct error *err)
{
    stream_put_message(&tcp_of(link)->stream, FRAME_CONTROL, message);
    return flush(link, err);
}

static enum status receive_control(struct link *link, struct bytes *message, struct error *err)
{
    struct tcp_link *tcp = tcp_of(link);

    (void)err;
    *message = tcp->control;
    tcp->control.size = 0;
    return message->size > 0 ? STATUS_OK : STATUS_AGAIN;
}

static enum status open_lane(struct link *link, const struct lane_grant *grant,
                             const uint32_t *done, struct rings *rings, struct error *err)
{
    struct tcp_lane *lane = &tcp_of(link)->lanes[grant->worker];

    lane->memory = rings_allocate(rings);
    if (!lane->memory)
        return FAIL(err, STATUS_NO_MEMORY, "out of memory for a lane");
    lane->replies = rings->replies;
    lane->done = done;
    tcp_of(link)->needs_no_acks = grant->carries.attached > 0;
    return STATUS_OK;
}

static void send_frame(struct link *link, uint32_t worker, struct bytes frame)
{
    struct tcp_link *tcp = tcp_of(link);

    (void)worker;
    stream_lend(&tcp->stream, frame);
    tcp->frames_end = tcp->stream.queued;
}

static uint64_t attach(struct link *link, uint32_t offset, struct bytes bytes)
{
    stream_fill_inbox(&tcp_of(link)->stream, offset, bytes);
    return tcp_of(link)->stream.queued;
}

static void send_nudge(struct link *link, const struct frame_header *nudge)
{
    struct tcp_link *tcp = tcp_of(link);
    uint8_t frame[FRAME_HEADER_SIZE];

    if (tcp->needs_no_acks)
        return;
    frame_write_header(frame, nudge);
    stream_put(&tcp->stream, bytes_of(frame, sizeof frame));
    tcp->frames_end = tcp->stream.queued;
}

static bool take_pull(struct tcp_bulk *bulk, struct bytes list)
{
    if (!bulk || list.size % PIECE_SIZE != 0 ||
        list.size / PIECE_SIZE > MOST_PULLED - bulk->pulled_count)
        return false;
    for (size_t at = 0; at < list.size; at += PIECE_SIZE)
        bulk->pulled[(bulk->pulled_first + bulk->pulled_count++) % MOST_PULLED] =
            piece_decode(list.data + at);
    return true;
}

static bool take_replies(struct tcp_link *tcp, struct bytes frame)
{
    struct frame_header header = frame_read_header(frame.data);
    const struct tcp_lane *lane = &tcp->lanes[header.worker];
    uint32_t attached = load_u32(frame.data + FRAME_AT_ATTACHED);

    if (!lane->memory || (attached > 0 && header.kind != FRAME_WHOLE))
        return false;
    tcp->early = header.seq - *lane->done - 1 == lane->replies.slots ? frame : bytes_of(NULL, 0);
    if (tcp->early.size > 0)
        return true;
    tcp->link.attached = (struct link_attached){header.worker, header.seq, attached, 0};
    return ring_deliver(&lane->replies, *lane->done, frame);
}

static enum status take_frame(struct tcp_link *tcp, struct bytes frame, struct error *err)
{
    struct bytes payload = bytes_of(frame.data + FRAME_HEADER_SIZE, frame.size - FRAME_HEADER_SIZE);
    bool good;

    switch (frame.data[FRAME_AT_KIND]) {
    case FRAME_CONTROL:
        tcp->control = payload;
        return STATUS_OK;
    case FRAME_PUSH:
        if (payload.size == PIECE_SIZE) {
            struct piece piece = piece_decode(payload.data);
            return resolve(tcp, &piece, &tcp->arriving, err);
        }
        good = false;
        break;
    case FRAME_PULL:
        good = take_pull(tcp->bulk, payload);
        break;
    default:
        good = take_replies(tcp, frame);
    }
    return good ? STATUS_OK : FAIL(err, STATUS_PROTOCOL, "the server sent a frame out of turn");
}

/* Whether the library must take something before more can be read. */
static bool is_paused(const struct tcp_link *tcp)
{
    return tcp->control.size > 0 || tcp->early.size > 0 || tcp->link.attached.size > 0;
}

static enum status receive(struct link *link, bool thorough, struct error *err)
{
    struct tcp_link *tcp = tcp_of(link);

    (void)thorough;
    if (tcp->failure.status != STATUS_OK) {
        *err = tcp->failure;
        return err->status;
    }
    enum status status = tcp->early.size > 0 ? take_frame(tcp, tcp->early, err) : STATUS_OK;
    tcp->stream.drained = false;
    for (size_t total = 0, got = 0; status == STATUS_OK && !is_paused(tcp); total += got) {
        struct bytes frame;

        tcp->stream.drained |= total >= READ_A_CALL && !tcp->cannot_send;
        if (tcp->arriving.size > 0) {
            struct iovec part = {(void *)tcp->arriving.data, tcp->arriving.size};

            status = stream_read(&tcp->stream, &part, 1, &got, err);
            if (status == STATUS_OK) {
                tcp->arriving = bytes_of(tcp->arriving.data + got, tcp->arriving.size - got);
                tcp->flow.pushes_taken += got;
            }
        } else if ((status = stream_next(&tcp->stream, &frame, err)) == STATUS_OK) {
            got = frame.size;
            tcp->flow.taken += got;
            status = take_frame(tcp, frame, err);
        }
    }
    if (status != STATUS_OK && status != STATUS_AGAIN)
        return status;
    /* Attached bytes wait for their frame, and share its system call. */
    bool is_due = link->blocked || is_pulled(tcp) || tcp->stream.written < tcp->frames_end;
    return tcp->control.size == 0 && is_due ? flush(link, err) : STATUS_OK;
}

static size_t read_attached(struct link *link, const struct iovec *parts, size_t count)
{
    struct tcp_link *tcp = tcp_of(link);
    size_t got;

    if (tcp->failure.status != STATUS_OK ||
        stream_read(&tcp->stream, parts, count, &got, &tcp->failure) != STATUS_OK)
        return 0;
    tcp->flow.taken += got;
    return got;
}

/*
 * Bytes that we send count once the server's host has acknowledged them. The host of a stopped
 * server acknowledges bytes too, until its socket is full. But it takes them as fast as they come,
 * so they never wait in a queue, and do not count as `queued`.
 */
static struct link_flow measure_flow(struct link *link)
{
    struct tcp_link *tcp = tcp_of(link);
    struct tcp_flow *flow = &tcp->flow;
    size_t unfinished = tcp->stream.in_end - tcp->stream.in_start;
    uint64_t received = flow->taken + flow->pushes_taken + unfinished;
    uint64_t acknowledged = flow->acknowledged;
    int in_socket;

    /* Under TLS the socket holds a little more than was sent. */
    if (ioctl(link->fd, SIOCOUTQ, &in_socket) == 0 &&
        stream_sent(&tcp->stream) > acknowledged + (uint64_t)in_socket)
        acknowledged = stream_sent(&tcp->stream) - (uint64_t)in_socket;
    /* What we had to send at the last look has still not all arrived. */
    if (acknowledged < flow->offered)
        flow->queued += acknowledged - flow->acknowledged;
    /* The socket is empty in the middle of a frame or a push, so the rest is on its way. */
    if (unfinished > 0 || tcp->arriving.size > 0 || link->attached.size > 0)
        flow->queued += received - flow->received;
    flow->offered = tcp->stream.queued;
    flow->acknowledged = acknowledged;
    flow->received = received;
    return (struct link_flow){flow->pushes_taken + MIN(acknowledged, flow->push_end), flow->queued};
}

static enum status share(struct link *link, const struct region *region, struct share *share,
                         struct error *err)
{
    struct tcp_link *tcp = tcp_of(link);

    if (region->gpu)
        return FAIL(err, STATUS_UNSUPPORTED, "a socket cannot reach GPU memory");
    if (!tcp->bulk)
        tcp->bulk = calloc(1, sizeof *tcp->bulk);
    for (uint32_t key = 0; tcp->bulk && key < MOST_SHARES; key++) {
        if (!tcp->bulk->shares[key].data) {
            tcp->bulk->shares[key] = bytes_of(pointer_to(region->address), region->size);
            *share = (struct share){.key = key};
            return STATUS_OK;
        }
    }
    return FAIL(err, STATUS_LIMIT, "there is no room to share another buffer");
}

static enum status unshare_buffer(struct link *link, struct share *share)
{
    tcp_of(link)->bulk->shares[share->key] = bytes_of(NULL, 0);
    return STATUS_OK;
}

static void close_link(struct link *link, bool forked)
{
    struct tcp_link *tcp = tcp_of(link);

    /* A child's copy of the descriptor would keep the session open. */
    if (!forked)
        shutdown(link->fd, SHUT_RDWR);
    stream_close(&tcp->stream);
    for (int i = 0; i < WIRE_MAX_WORKERS; i++)
        free(tcp->lanes[i].memory);
    free(tcp->bulk);
    free(tcp);
}

static enum status bind_to_tls(struct link *link, struct transcript *transcript, struct error *err)
{
    return tls_bind(tcp_of(link)->stream.tls, transcript, err);
}

#define STREAM_OPS                                                                                 \
    .send_control = send_control, .receive_control = receive_control, .open_lane = open_lane,      \
    .send_frame = send_frame, .send_nudge = send_nudge, .flush = flush, .receive = receive,        \
    .attach = attach, .read_attached = read_attached, .flow = measure_flow, .share = share,        \
    .unshare = unshare_buffer, .close = close_link

static const struct link_ops tcp_ops = {.transport = TRANSPORT_TCP, STREAM_OPS};
static const struct link_ops tls_ops = {
    .transport = TRANSPORT_TLS, .bind = bind_to_tls, STREAM_OPS};

static enum status dial_stream(const struct link_ops *ops, const struct endpoint *endpoint,
                               const struct dial *dial, struct link **link, struct error *err)
{
    const char *scheme = transport_name(ops->transport);
    char name[ENDPOINT_TEXT_SIZE];
    struct resolved resolved;
    int fd = -1;
    enum status status = endpoint_resolve(endpoint, &resolved, err);
    if (status != STATUS_OK)
        return status;

    endpoint_format(name, endpoint);
    status = tcp_socket_connect(&resolved, dial, &fd, err);
    if (status != STATUS_OK) {
        error_prefix(err, "cannot connect to %s://%s", scheme, name);
        return status;
    }
    struct tcp_link *tcp = calloc(1, sizeof *tcp);
    if (!tcp) {
        close(fd);
        return FAIL(err, STATUS_NO_MEMORY, "out of memory for a link");
    }
    tcp->link = (struct link){.ops = ops, .fd = fd, .reply_bytes = WIRE_MAX_REPLY_RING};
    tcp->stream.fd = fd;
    snprintf(tcp->link.address, sizeof tcp->link.address, "%s://%s", scheme, name);
    *link = &tcp->link;
    return STATUS_OK;
}

enum status tcp_dial(const struct endpoint *endpoint, const struct dial *dial, struct link **link,
                     struct error *err)
{
    return dial_stream(&tcp_ops, endpoint, dial, link, err);
}

enum status tcp_dial_tls(const struct endpoint *endpoint, const struct dial *dial,
                         struct link **link, struct error *err)
{
    struct link *made;

    if (dial_stream(&tls_ops, endpoint, dial, &made, err) != STATUS_OK)
        return err->status;
    if (tcp_socket_start_tls(&tcp_of(made)->stream, dial, err) != STATUS_OK) {
        error_prefix(err, "%s", made->address);
        close_link(made, false);
        return err->status;
    }
    *link = made;
    return STATUS_OK;
}
