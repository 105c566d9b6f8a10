#include "proto/link/stream.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

enum { KEEPALIVE_IDLE_S = 10, KEEPALIVE_INTERVAL_S = 5, KEEPALIVE_PROBES = 4 };
enum { FIRST_OUTPUT_SIZE = 4096 };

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
    free(stream->out);
    stream->fd = -1;
    stream->out = NULL;
}

static bool make_room(struct stream *stream, size_t size)
{
    if (stream->out_start > 0) {
        memmove(stream->out, stream->out + stream->out_start, stream->out_end - stream->out_start);
        stream->out_end -= stream->out_start;
        stream->pushed_at -= stream->out_start;
        stream->out_start = 0;
    }
    size_t capacity = MAX(stream->out_capacity, (size_t)FIRST_OUTPUT_SIZE);
    while (capacity - stream->out_end < size)
        capacity *= 2;
    uint8_t *out = realloc(stream->out, capacity);
    if (!out)
        return false;
    stream->out = out;
    stream->out_capacity = capacity;
    return true;
}

void stream_put(struct stream *stream, struct bytes frame)
{
    if (frame.size > stream->out_capacity - stream->out_end && !make_room(stream, frame.size)) {
        stream->out_of_memory = true;
    } else if (frame.size > 0) {
        memcpy(stream->out + stream->out_end, frame.data, frame.size);
        stream->out_end += frame.size;
    }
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

void stream_push(struct stream *stream, const struct piece *piece, const void *data)
{
    uint8_t payload[PIECE_SIZE];

    piece_encode(payload, piece);
    stream_put_message(stream, FRAME_PUSH, bytes_of(payload, sizeof payload));
    stream->pushed = bytes_of(data, piece->size);
    stream->pushed_at = stream->out_end;
}

static enum status connection_lost(struct error *err)
{
    return FAIL(err, STATUS_UNAVAILABLE, "the connection was lost: %m");
}

enum status stream_flush(struct stream *stream, struct error *err)
{
    if (stream->out_of_memory)
        return FAIL(err, STATUS_NO_MEMORY, "out of memory for frames to send");
    if (stream_backlog(stream) == 0)
        return STATUS_OK;

    size_t split = stream->pushed.size > 0 ? stream->pushed_at : stream->out_end;
    struct iovec parts[] = {{stream->out + stream->out_start, split - stream->out_start},
                            {(void *)stream->pushed.data, stream->pushed.size},
                            {stream->out + split, stream->out_end - split}};
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = stream->pushed.size > 0 ? 3 : 1};
    ssize_t sent = sendmsg(stream->fd, &message, MSG_NOSIGNAL | MSG_DONTWAIT);
    if (sent < 0)
        return errno == EAGAIN || errno == EINTR ? STATUS_AGAIN : connection_lost(err);

    size_t borrowed = (size_t)sent - MIN((size_t)sent, parts[0].iov_len);
    borrowed = MIN(borrowed, stream->pushed.size);
    if (borrowed > 0)
        stream->pushed = bytes_of(stream->pushed.data + borrowed, stream->pushed.size - borrowed);
    stream->out_start += (size_t)sent - borrowed;
    if (stream_backlog(stream) > 0)
        return STATUS_AGAIN;
    stream->out_start = stream->out_end = 0;
    return STATUS_OK;
}

static enum status receive(struct stream *stream, void *to, size_t size, size_t *got,
                           struct error *err)
{
    if (stream->drained)
        return STATUS_AGAIN;
    ssize_t result = recv(stream->fd, to, size, MSG_DONTWAIT);
    stream->drained = result < (ssize_t)size;
    if (result == 0)
        return FAIL(err, STATUS_UNAVAILABLE, "the peer closed the connection");
    if (result < 0)
        return errno == EAGAIN || errno == EINTR ? STATUS_AGAIN : connection_lost(err);
    *got = (size_t)result;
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
                header.kind < FRAME_WHOLE || header.kind > FRAME_PULL)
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
        size_t got = 0;
        enum status status =
            receive(stream, stream->in + held, sizeof stream->in - held, &got, err);
        if (status != STATUS_OK)
            return status;
        stream->in_end += got;
    }
}

enum status stream_read(struct stream *stream, void *to, size_t size, size_t *got,
                        struct error *err)
{
    *got = MIN(size, stream->in_end - stream->in_start);
    if (*got == 0)
        return receive(stream, to, size, got, err);
    memcpy(to, stream->in + stream->in_start, *got);
    stream->in_start += *got;
    return STATUS_OK;
}
