#include "daemon/link/tcp/session.h"

#include <errno.h>
#include <linux/sockios.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "daemon/base/log.h"
#include "daemon/bulk/carry.h"
#include "daemon/link/in_process.h"
#include "daemon/link/tcp/moves.h"
#include "daemon/serve/greeting.h"

enum {
    /* Replies wait in their rings while the stream holds this much. */
    FORWARD_LIMIT = 12 << 10,
    /* Enough for those replies, pulls and control messages. A client that needs more is ended. */
    OUTPUT_LIMIT = 64 << 10,
    READ_A_TURN = 256 << 10
};

/* What has passed through one lane. */
struct traffic {
    uint32_t forwarded; /* the last reply frame */
    uint32_t executed;  /* the last request frame that one of those acknowledges */
    uint32_t acked;     /* the last reply frame whose slot the worker may use again */
};

/* How far a connection has come before its first frame. */
enum opening {
    OPENING_DONE,
    OPENING_SILENT,        /* its first byte will tell whether it speaks TLS */
    OPENING_AWAITS_CLIENT, /* its TLS handshake waits for the socket */
    OPENING_ON_HANDSHAKER  /* that thread is using the socket, which must therefore stay open */
};

struct tcp_session {
    struct session session;
    struct worker *home;
    struct job start_job;
    struct job send_job;
    struct watch watch;
    enum opening opening;
    struct tls_handshake handshake;
    struct tcp_moves moves;
    char peer[ENDPOINT_TEXT_SIZE];
    struct iovec inbox_part; /* what is left of the FRAME_INBOX that is being read */
    uint64_t batch_end;      /* where the replies in the stream end, or 0 if it has none */
    uint32_t next_lane;
    struct traffic traffic[WIRE_MAX_WORKERS];
    struct stream stream;
};

static struct tcp_session *tcp_of(struct session *session)
{
    return CONTAINER_OF(session, struct tcp_session, session);
}

static void lend(void *stream, struct bytes bytes)
{
    stream_lend(stream, bytes);
}

/* The stream borrows the frame from its ring, and its values from the store. */
static void forward_frame(struct tcp_session *tcp, const struct lane *lane, struct traffic *traffic)
{
    const uint8_t *frame = ring_slot(&lane->rings.replies, ++traffic->forwarded);
    struct frame_header header = frame_read_header(frame);
    uint32_t attached = carry_size_of(&lane->holder, traffic->forwarded);
    uint8_t first[sizeof attached];
    size_t replaced = attached > 0 ? sizeof first : 0;

    store_u32(first + FRAME_AT_ATTACHED, attached);
    stream_put(&tcp->stream, bytes_of(first, replaced));
    stream_lend(&tcp->stream, bytes_of(frame + replaced, header.size - replaced));
    carry_take(&lane->holder, traffic->forwarded, lend, &tcp->stream);
    traffic->executed = header.ack;
    tcp->batch_end = tcp->stream.queued;
}

/* Returns whether it stopped for lack of room. Lanes take turns to go first. */
static bool forward_replies(struct tcp_session *tcp)
{
    uint32_t workers = tcp->session.server->config.workers;
    uint64_t start = tcp->stream.queued; /* what moves have queued must not keep replies back */

    for (uint32_t i = 0; i < workers; i++) {
        const struct lane *lane = tcp->session.lanes[tcp->next_lane];
        struct traffic *traffic = &tcp->traffic[tcp->next_lane];

        tcp->next_lane = tcp->next_lane + 1 == workers ? 0 : tcp->next_lane + 1;
        while (lane && ring_has(&lane->rings.replies, traffic->forwarded + 1)) {
            if (stream_held(&tcp->stream) >= FORWARD_LIMIT ||
                tcp->stream.queued - start >= STREAM_BATCH_SIZE)
                return true;
            forward_frame(tcp, lane, traffic);
        }
    }
    return false;
}

/*
 * The socket has taken all the replies that were forwarded. A client that carries values reads them
 * only as it has room, so TCP's own window takes the place of its acks.
 */
static void end_batch(struct tcp_session *tcp)
{
    tcp->batch_end = 0;
    for (uint32_t i = 0; i < tcp->session.server->config.workers && tcp->session.carries; i++) {
        struct lane *lane = tcp->session.lanes[i];
        struct traffic *traffic = &tcp->traffic[i];

        if (lane && (carry_give_back(&lane->holder) ||
                     traffic->forwarded - traffic->acked >= lane->rings.replies.slots / 2)) {
            traffic->acked = traffic->forwarded;
            in_process_acknowledge(lane, traffic->acked);
        }
    }
}

static void send_output(struct tcp_session *tcp)
{
    struct error err;
    bool more = tcp_moves_send(&tcp->moves);

    more |= tcp->batch_end != 0 || forward_replies(tcp);
    enum status status = stream_flush(&tcp->stream, &err);
    if (tcp->batch_end != 0 && tcp->stream.written >= tcp->batch_end)
        end_batch(tcp);
    if (status == STATUS_OK && more)
        session_post(&tcp->session, &tcp->send_job);
    if (status == STATUS_OK || status == STATUS_AGAIN)
        status = loop_watch(tcp->session.owner, &tcp->watch,
                            status == STATUS_AGAIN ? EPOLLIN | EPOLLOUT : EPOLLIN, &err);
    if (status != STATUS_OK)
        session_end(&tcp->session, err.text);
}

static void send_now(struct job *job)
{
    struct tcp_session *tcp = CONTAINER_OF(job, struct tcp_session, send_job);

    if (tcp->session.state != SESSION_ENDED)
        send_output(tcp);
    session_release(&tcp->session);
}

static enum status take_inbox_frame(struct tcp_session *tcp, struct bytes payload,
                                    struct error *err)
{
    struct piece piece =
        payload.size == PIECE_SIZE ? piece_decode(payload.data) : (struct piece){0};
    uint8_t *to = session_inbox_at(&tcp->session, piece.address, piece.size);

    if (!to || piece.size == 0)
        return FAIL(err, STATUS_PROTOCOL, "it sent bytes that are outside its inbox");
    tcp->inbox_part = (struct iovec){to, piece.size};
    return STATUS_OK;
}

static enum status read_into_inbox(struct tcp_session *tcp, size_t *got, struct error *err)
{
    struct iovec *part = &tcp->inbox_part;
    enum status status = stream_read(&tcp->stream, part, 1, got, err);

    if (status == STATUS_OK)
        *part = (struct iovec){(uint8_t *)part->iov_base + *got, part->iov_len - *got};
    return status;
}

static enum status take_frame(struct tcp_session *tcp, struct bytes frame, struct error *err)
{
    struct session *session = &tcp->session;
    struct frame_header header = frame_read_header(frame.data);
    struct bytes payload = bytes_of(frame.data + FRAME_HEADER_SIZE, frame.size - FRAME_HEADER_SIZE);

    if (header.kind == FRAME_CONTROL) {
        session_receive(session, payload);
        if (tcp->stream.tls && session->state == SESSION_OPEN)
            tls_trust(tcp->stream.tls);
        return STATUS_OK;
    }
    if (header.kind == FRAME_PUSH)
        return tcp_moves_take_push(&tcp->moves, payload, err);
    if (header.kind == FRAME_INBOX)
        return take_inbox_frame(tcp, payload, err);

    struct lane *lane =
        header.worker < session->server->config.workers ? session->lanes[header.worker] : NULL;
    struct traffic *traffic = &tcp->traffic[header.worker];
    if (!lane || seq_after(header.ack, traffic->forwarded) ||
        (header.kind != FRAME_WAKE &&
         !ring_deliver(&lane->rings.requests, traffic->executed, frame)))
        return FAIL(err, STATUS_PROTOCOL, "it sent a frame out of turn");
    if (seq_after(header.ack, traffic->acked))
        traffic->acked = header.ack;
    in_process_acknowledge(lane, traffic->acked);
    return STATUS_OK;
}

static enum status read_input(struct tcp_session *tcp, struct error *err)
{
    enum status status = STATUS_OK;

    tcp->stream.drained = false;
    for (size_t total = 0, got = 0; status == STATUS_OK && tcp->session.state != SESSION_ENDED;
         total += got) {
        struct bytes frame;

        /* This stops only the system calls. epoll would not wake us for what is buffered. */
        tcp->stream.drained |= total >= READ_A_TURN;
        if (tcp->moves.arriving > 0) {
            status = tcp_moves_read(&tcp->moves, &got, err);
        } else if (tcp->inbox_part.iov_len > 0) {
            status = read_into_inbox(tcp, &got, err);
        } else if ((status = stream_next(&tcp->stream, &frame, err)) == STATUS_OK) {
            got = frame.size;
            status = take_frame(tcp, frame, err);
        }
    }
    return status == STATUS_AGAIN ? STATUS_OK : status;
}

static void on_socket(struct watch *watch, uint32_t events)
{
    struct tcp_session *tcp = CONTAINER_OF(watch, struct tcp_session, watch);
    struct error err;
    enum status status = events == EPOLLOUT ? STATUS_OK : read_input(tcp, &err);

    if (status != STATUS_OK && status != STATUS_UNAVAILABLE) {
        log_warning("ended the session of %s: %s", tcp->peer, err.text);
        counter_add(&tcp->home->counters.bad_frames, 1);
    }
    if (status != STATUS_OK)
        session_end(&tcp->session, err.text);
    else if (tcp->session.state != SESSION_ENDED &&
             ((events & EPOLLOUT) || !list_is_empty(&tcp->moves.unasked)))
        send_output(tcp);
}

static enum status begin_tls(struct tcp_session *tcp, struct error *err)
{
    tcp->opening = OPENING_DONE;
    tcp->watch.ready = on_socket;
    tcp->stream.tls = tcp->handshake.tls;
    tcp->handshake.tls = NULL;
    if (greeting_bind(&tcp->session, tcp->stream.tls, err) ||
        loop_watch(tcp->session.owner, &tcp->watch, EPOLLIN, err))
        return err->status;
    /* The HELLO may have been read already, with the end of the handshake. */
    on_socket(&tcp->watch, EPOLLIN);
    return STATUS_OK;
}

static void take_tls_step(struct tcp_session *tcp)
{
    struct error *err = &tcp->handshake.outcome;
    enum status status = err->status;

    if (status == STATUS_AGAIN)
        status = loop_watch(tcp->session.owner, &tcp->watch,
                            tls_unsent(tcp->handshake.tls) > 0 ? EPOLLOUT : EPOLLIN, err);
    else if (status == STATUS_OK)
        status = begin_tls(tcp, err);
    if (status == STATUS_OK)
        return;
    if (status != STATUS_UNAVAILABLE) {
        log_warning("refused a client on tls from %s: %s", tcp->peer, err->text);
        counter_add_shared(&tcp->session.server->counters.sessions_refused, 1);
    }
    session_end(&tcp->session, err->text);
}

static void tls_step_done(struct offload *offload)
{
    struct tcp_session *tcp = CONTAINER_OF(offload, struct tcp_session, handshake.offload);

    tcp->opening = OPENING_AWAITS_CLIENT;
    if (tcp->session.state != SESSION_ENDED)
        take_tls_step(tcp);
    session_release(&tcp->session);
}

static void on_opening_socket(struct watch *watch, uint32_t events)
{
    struct tcp_session *tcp = CONTAINER_OF(watch, struct tcp_session, watch);
    uint8_t first = 0;

    if (tcp->opening == OPENING_SILENT && recv(watch->fd, &first, 1, MSG_PEEK | MSG_DONTWAIT) < 0 &&
        errno == EAGAIN)
        return;
    if (tcp->opening == OPENING_SILENT && first != TLS_FIRST_BYTE) {
        tcp->opening = OPENING_DONE;
        watch->ready = on_socket;
        on_socket(watch, events);
        return;
    }
    tcp->opening = OPENING_ON_HANDSHAKER;
    loop_unwatch(tcp->session.owner, watch);
    session_retain(&tcp->session);
    tls_handshake_step(&tcp->handshake, tcp->session.owner, tls_step_done);
}

static bool send_control(struct session *session, struct bytes message)
{
    struct tcp_session *tcp = tcp_of(session);
    struct error ignored;

    if (tcp->opening == OPENING_AWAITS_CLIENT || tcp->opening == OPENING_ON_HANDSHAKER)
        return false;
    if (stream_held(&tcp->stream) + FRAME_HEADER_SIZE + message.size > OUTPUT_LIMIT)
        return false;
    stream_put_message(&tcp->stream, FRAME_CONTROL, message);
    /*
     * Flush now, since the session ends right after a refusal, and a later job would not send it.
     */
    if (stream_flush(&tcp->stream, &ignored) != STATUS_OK || tcp->batch_end != 0)
        session_post(session, &tcp->send_job);
    return true;
}

static void announce_reply(struct lane *lane, struct bytes frame)
{
    (void)frame;
    session_post(lane->session, &tcp_of(lane->session)->send_job);
}

static void take_move(struct job *job)
{
    struct move *move = CONTAINER_OF(job, struct move, job);
    struct tcp_session *tcp = tcp_of(lane_of_move(move)->session);

    if (tcp->session.state == SESSION_ENDED) {
        move_finish(move, STATUS_TRANSFER_FAILED);
        return;
    }
    tcp_moves_add(&tcp->moves, move);
    session_post(&tcp->session, &tcp->send_job);
}

static void start_move(struct move *move)
{
    move->job.run = take_move;
    loop_post(lane_of_move(move)->session->owner, &move->job);
}

/*
 * Closing a socket with unread input resets the connection, and so does input that comes later. The
 * client can still read what its host has acknowledged by then, but the rest is lost.
 */
static bool is_sending(struct session *session)
{
    const struct tcp_session *tcp = tcp_of(session);
    int in_socket = 0;

    for (uint32_t i = 0; i < session->server->config.workers; i++)
        if (session->lanes[i] &&
            ring_has(&session->lanes[i]->rings.replies, tcp->traffic[i].forwarded + 1))
            return true;
    ioctl(tcp->stream.fd, SIOCOUTQ, &in_socket);
    return stream_backlog(&tcp->stream) > 0 || in_socket > 0;
}

static void stop(struct session *session)
{
    struct tcp_session *tcp = tcp_of(session);

    loop_unwatch(session->owner, &tcp->watch);
    tcp->home->sockets--;
    tcp->handshake.is_unwanted = true;
    if (tcp->opening != OPENING_ON_HANDSHAKER)
        stream_close(&tcp->stream);
    tcp_moves_close(&tcp->moves);
}

static void destroy(struct session *session)
{
    stream_close(&tcp_of(session)->stream);
    tls_close(tcp_of(session)->handshake.tls);
    in_process_free_lanes(session);
    free(tcp_of(session));
}

static const struct session_link tcp_link = {
    .transport = TRANSPORT_TCP,
    .attaches = true,
    .park_ns = IN_PROCESS_PARK_NS,
    .send_control = send_control,
    .open_lane = in_process_open_lane,
    .is_sending = is_sending,
    .stop = stop,
    .destroy = destroy,
    .send_reply = announce_reply,
    .bulk.start_move = start_move,
};

static void start_now(struct job *job)
{
    struct tcp_session *tcp = CONTAINER_OF(job, struct tcp_session, start_job);
    struct session_config config = {.link = &tcp_link,
                                    .owner = &tcp->home->loop,
                                    .frame_size = WIRE_MAX_FRAME,
                                    .link_bytes = sizeof *tcp + OUTPUT_LIMIT,
                                    .peer = tcp->peer};
    struct error err;

    if (session_start(&tcp->session, tcp->home->server, &config, &err) != STATUS_OK) {
        log_warning("turned %s away: %s", tcp->peer, err.text);
        stream_close(&tcp->stream);
        free(tcp);
        return;
    }
    tcp->home->sockets++;
    if (loop_watch(config.owner, &tcp->watch, EPOLLIN, &err) != STATUS_OK)
        session_end(&tcp->session, err.text);
}

void tcp_session_start(struct worker *home, struct tls_handshaker *handshaker, int socket,
                       const char *peer)
{
    struct tcp_session *tcp = calloc(1, sizeof *tcp);

    if (!tcp) {
        log_warning("turned %s away: out of memory", peer);
        close(socket);
        return;
    }
    tcp->home = home;
    tcp->start_job.run = start_now;
    tcp->send_job.run = send_now;
    tcp->opening = handshaker ? OPENING_SILENT : OPENING_DONE;
    tcp->handshake.handshaker = handshaker;
    tcp->handshake.fd = socket;
    tcp->watch = (struct watch){.ready = handshaker ? on_opening_socket : on_socket, .fd = socket};
    tcp->stream.fd = socket;
    tcp_moves_init(&tcp->moves, home->server, &tcp->stream);
    snprintf(tcp->peer, sizeof tcp->peer, "%s", peer);
    loop_post(&home->loop, &tcp->start_job);
}
