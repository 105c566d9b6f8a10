#include "proto/link/stream.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

enum { KEEPALIVE_IDLE_S = 10, KEEPALIVE_INTERVAL_S = 5, KEEPALIVE_PROBES = 4 };
enum { FIRST_OUTPUT_SIZE = 4096 };

/* Read along with a value: enough for the next frame, and little of the values behind that. */
enum { READ_AHEAD = WIRE_MAX_FRAME };

static void set_option(int fd, int level, int name, int value)
{
    setsockopt(fd, level, name, &value, sizeof value);
}

void stream_tune_socket(int fd)
{
    set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
    set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
    set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, KEEPALIVE_IDLE_S);
    set_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, KEEPALIVE_INTERVAL_S);
    set_option(fd, IPPROTO_TCP, TCP_KEEPCNT, KEEPALIVE_PROBES);
    /* Keepalives do not run while data is unacknowledged. */
    set_option(fd, IPPROTO_TCP, TCP_USER_TIMEOUT,
               (KEEPALIVE_IDLE_S + KEEPALIVE_INTERVAL_S * KEEPALIVE_PROBES) * 1000);
}

void stream_close(struct stream *stream)
{
    if (stream->fd >= 0)
        close(stream->fd);
    tls_close(stream->tls);
    stream->tls = NULL;
    free(stream->copies.data);
    free(stream->loans.data);
    stream->fd = -1;
    stream->copies = stream->loans = (struct stream_queue){0};
}

static bool make_room(struct stream_queue *queue, size_t size)
{
    if (queue->start > 0) {
        memmove(queue->data, queue->data + queue->start, queue->end - queue->start);
        queue->end -= queue->start;
        queue->start = 0;
    }
    size_t capacity = MAX(queue->capacity, (size_t)FIRST_OUTPUT_SIZE);
    while (capacity - queue->end < size)
        capacity *= 2;
    uint8_t *data = realloc(queue->data, capacity);
    if (!data)
        return false;
    queue->data = data;
    queue->capacity = capacity;
    return true;
}

static void append(struct stream *stream, struct stream_queue *queue, struct bytes bytes)
{
    if (bytes.size > queue->capacity - queue->end && !make_room(queue, bytes.size)) {
        stream->out_of_memory = true;
    } else if (bytes.size > 0) {
        memcpy(queue->data + queue->end, bytes.data, bytes.size);
        queue->end += bytes.size;
    }
}

static void consume(struct stream_queue *queue, size_t size)
{
    queue->start += size;
    if (queue->start == queue->end)
        queue->start = queue->end = 0;
}

void stream_put(struct stream *stream, struct bytes frame)
{
    append(stream, &stream->copies, frame);
    stream->queued += frame.size;
}

static struct stream_loan *loan_at(const struct stream *stream, size_t at)
{
    return at < stream->loans.end ? (struct stream_loan *)(void *)(stream->loans.data + at) : NULL;
}

static uint64_t copies_queued(const struct stream *stream)
{
    return stream->copies_written + stream->copies.end - stream->copies.start;
}

void stream_lend(struct stream *stream, struct bytes bytes)
{
    struct stream_loan loan = {copies_queued(stream), bytes};
    struct stream_loan *last =
        stream->loans.end > 0 ? loan_at(stream, stream->loans.end - sizeof loan) : NULL;

    if (last && last->after == loan.after && last->bytes.data + last->bytes.size == bytes.data)
        last->bytes.size += bytes.size;
    else if (bytes.size >= STREAM_LEAST_LOAN)
        append(stream, &stream->loans, bytes_of(&loan, sizeof loan));
    else
        append(stream, &stream->copies, bytes);
    stream->queued += bytes.size;
}

void stream_put_message(struct stream *stream, enum frame_kind kind, struct bytes payload)
{
    uint8_t header[FRAME_HEADER_SIZE];

    frame_write_header(header,
                       &(struct frame_header){.size = (uint16_t)(sizeof header + payload.size),
                                              .kind = (uint8_t)kind});
    stream_put(stream, bytes_of(header, sizeof header));
    stream_put(stream, payload);
}

static void put_piece(struct stream *stream, enum frame_kind kind, const struct piece *piece)
{
    uint8_t payload[PIECE_SIZE];

    piece_encode(payload, piece);
    stream_put_message(stream, kind, bytes_of(payload, sizeof payload));
}

void stream_push(struct stream *stream, const struct piece *piece, const void *data)
{
    put_piece(stream, FRAME_PUSH, piece);
    stream_lend(stream, bytes_of(data, piece->size));
}

void stream_fill_inbox(struct stream *stream, uint32_t offset, struct bytes bytes)
{
    struct piece *piece = &stream->inbox_piece;

    if (stream->inbox_end == stream->queued && stream->inbox_piece_at > stream->copies_written &&
        piece->address + piece->size == offset && !stream->out_of_memory && stream->sealed == 0) {
        size_t ahead = (size_t)(stream->inbox_piece_at - stream->copies_written);

        piece->size += (uint32_t)bytes.size;
        piece_encode(stream->copies.data + stream->copies.start + ahead, piece);
    } else {
        *piece = (struct piece){.address = offset, .size = (uint32_t)bytes.size};
        put_piece(stream, FRAME_INBOX, piece);
        stream->inbox_piece_at = copies_queued(stream) - PIECE_SIZE;
    }
    stream_lend(stream, bytes);
    stream->inbox_end = stream->queued;
}

static enum status connection_lost(struct error *err)
{
    return FAIL(err, STATUS_UNAVAILABLE, "the connection was lost: %m");
}

/* How many of the copied bytes that wait go before a loan, which is NULL after the last. */
static size_t copies_before(const struct stream *stream, const struct stream_loan *loan)
{
    return loan ? (size_t)(loan->after - stream->copies_written)
                : stream->copies.end - stream->copies.start;
}

/* Lists the start of the backlog, and returns its size. */
static size_t list_output(const struct stream *stream, struct msghdr *message)
{
    size_t copied = 0;
    size_t lent = 0;

    for (size_t at = stream->loans.start; message->msg_iovlen + 2 <= STREAM_MAX_PARTS;
         at += sizeof(struct stream_loan)) {
        const struct stream_loan *loan = loan_at(stream, at);
        size_t before = copies_before(stream, loan);

        if (before > copied)
            message->msg_iov[message->msg_iovlen++] = (struct iovec){
                stream->copies.data + stream->copies.start + copied, before - copied};
        copied = before;
        if (!loan)
            break;
        message->msg_iov[message->msg_iovlen++] =
            (struct iovec){(void *)loan->bytes.data, loan->bytes.size};
        lent += loan->bytes.size;
    }
    return copied + lent;
}

static void note_written(struct stream *stream, size_t size)
{
    stream->written += size;
    while (size > 0) {
        struct stream_loan *loan = loan_at(stream, stream->loans.start);
        size_t copied = MIN(size, copies_before(stream, loan));

        consume(&stream->copies, copied);
        stream->copies_written += copied;
        if (!loan)
            return;
        size_t lent = MIN(size - copied, loan->bytes.size);
        loan->bytes = bytes_of(loan->bytes.data + lent, loan->bytes.size - lent);
        if (loan->bytes.size == 0)
            consume(&stream->loans, sizeof *loan);
        size -= copied + lent;
    }
}

static enum status flush_sealed(struct stream *stream, struct error *err)
{
    enum status status = STATUS_OK;

    while (status == STATUS_OK && stream_backlog(stream) > 0) {
        struct iovec parts[STREAM_MAX_PARTS];
        struct msghdr message = {.msg_iov = parts};

        if (stream->sealed == 0) {
            list_output(stream, &message);
            status = tls_seal(stream->tls, parts, message.msg_iovlen, &stream->sealed, err);
        }
        if (status == STATUS_OK && (status = tls_send(stream->tls, err)) == STATUS_OK) {
            note_written(stream, stream->sealed);
            stream->sealed = 0;
        }
    }
    return status;
}

enum status stream_flush(struct stream *stream, struct error *err)
{
    if (stream->out_of_memory)
        return FAIL(err, STATUS_NO_MEMORY, "out of memory for frames to send");
    if (stream->tls)
        return flush_sealed(stream, err);
    while (stream_backlog(stream) > 0) {
        struct iovec parts[STREAM_MAX_PARTS];
        struct msghdr message = {.msg_iov = parts};
        size_t size = list_output(stream, &message);
        ssize_t sent = sendmsg(stream->fd, &message, MSG_NOSIGNAL | MSG_DONTWAIT);

        if (sent < 0)
            return errno == EAGAIN || errno == EINTR ? STATUS_AGAIN : connection_lost(err);
        note_written(stream, (size_t)sent);
        if ((size_t)sent < size)
            return STATUS_AGAIN;
    }
    return STATUS_OK;
}

/* The parts have room for `size` bytes. */
static enum status receive(struct stream *stream, struct iovec *parts, size_t count, size_t size,
                           size_t *got, struct error *err)
{
    if (stream->tls)
        return tls_read(stream->tls, parts, count, &stream->drained, got, err);
    if (stream->drained)
        return STATUS_AGAIN;

    struct msghdr message = {.msg_iov = parts, .msg_iovlen = count};
    ssize_t result = count == 1 ? recv(stream->fd, parts->iov_base, size, MSG_DONTWAIT)
                                : recvmsg(stream->fd, &message, MSG_DONTWAIT);
    *got = (size_t)MAX(result, 0);
    stream->drained = *got < size;
    if (result == 0)
        return FAIL(err, STATUS_UNAVAILABLE, "the peer closed the connection");
    if (result < 0)
        return errno == EAGAIN || errno == EINTR ? STATUS_AGAIN : connection_lost(err);
    return STATUS_OK;
}

enum status stream_next(struct stream *stream, struct bytes *frame, struct error *err)
{
    for (;;) {
        uint8_t *start = stream->in + stream->in_start;
        size_t held = stream->in_end - stream->in_start;
        if (held >= FRAME_HEADER_SIZE) {
            struct frame_header header = frame_read_header(start);
            if (header.size < FRAME_HEADER_SIZE || header.size > STREAM_MAX_FRAME ||
                header.kind < FRAME_WHOLE || header.kind > FRAME_INBOX)
                return FAIL(err, STATUS_PROTOCOL, "the peer does not speak kvd's protocol");
            if (header.size <= held) {
                *frame = bytes_of(start, header.size);
                stream->in_start += header.size;
                return STATUS_OK;
            }
        }

        memmove(stream->in, start, held);
        stream->in_start = 0;
        stream->in_end = held;
        struct iovec room = {stream->in + held, sizeof stream->in - held};
        size_t got;
        enum status status = receive(stream, &room, 1, room.iov_len, &got, err);
        if (status != STATUS_OK)
            return status;
        stream->in_end += got;
    }
}

static size_t take_buffered(struct stream *stream, const struct iovec *parts, size_t count)
{
    size_t start = stream->in_start;

    for (size_t i = 0; i < count && stream->in_start < stream->in_end; i++) {
        size_t size = MIN(parts[i].iov_len, stream->in_end - stream->in_start);

        memcpy(parts[i].iov_base, stream->in + stream->in_start, size);
        stream->in_start += size;
    }
    return stream->in_start - start;
}

enum status stream_read(struct stream *stream, const struct iovec *parts, size_t count, size_t *got,
                        struct error *err)
{
    struct iovec all[STREAM_MAX_PARTS + 1];
    size_t wanted = 0;

    *got = take_buffered(stream, parts, count);
    if (*got > 0)
        return STATUS_OK;
    for (size_t i = 0; i < count; i++) {
        all[i] = parts[i];
        wanted += parts[i].iov_len;
    }
    all[count] = (struct iovec){stream->in, READ_AHEAD};

    size_t whole;
    enum status status = receive(stream, all, count + 1, wanted + READ_AHEAD, &whole, err);
    if (status != STATUS_OK)
        return status;
    *got = MIN(whole, wanted);
    stream->in_start = 0;
    stream->in_end = whole - *got;
    return STATUS_OK;
}
