/*
 * Frames on a TCP connection, for both ends. They follow each other with nothing between, except
 * that a FRAME_PUSH, whose payload is one piece, is followed by that piece's bytes. A FRAME_PULL
 * lists pieces for the client to push. No call waits.
 */
#pragma once

#include "proto/base/error.h"
#include "proto/wire/frame.h"
#include "proto/wire/op.h"

enum {
    STREAM_MAX_FRAME = FRAME_HEADER_SIZE + WIRE_MAX_CONTROL,
    STREAM_INPUT_SIZE = 32 << 10,
    STREAM_MAX_PUSH = 256 << 10, /* so that small frames do not wait long behind one */
    STREAM_PULLS = 4             /* FRAME_PULLs that may be unanswered */
};

struct stream {
    int fd;
    bool drained; /* the last read found no more than it took */
    bool out_of_memory;
    size_t in_start;
    size_t in_end;
    uint8_t *out;
    size_t out_start;
    size_t out_end;
    size_t out_capacity;
    struct bytes pushed; /* what is left of the borrowed bytes, which go at out + pushed_at */
    size_t pushed_at;
    uint8_t in[STREAM_INPUT_SIZE];
};

/* Turns off delay, and turns on keepalives that find a dead host within about half a minute. */
void stream_tune_socket(int fd);

/* Closes the descriptor too. A stream starts zeroed, with fd set. */
void stream_close(struct stream *stream);

/* These queue a copy. Running out of memory fails the next flush. */
void stream_put(struct stream *stream, struct bytes frame);
void stream_put_message(struct stream *stream, enum frame_kind kind, struct bytes payload);

/* Queues a push of the piece's size, borrowing data until `pushed` is empty, as it must be now. */
void stream_push(struct stream *stream, const struct piece *piece, const void *data);

static inline size_t stream_backlog(const struct stream *stream)
{
    return stream->out_end - stream->out_start + stream->pushed.size;
}

/* STATUS_AGAIN if the socket took only part. */
enum status stream_flush(struct stream *stream, struct error *err);

/*
 * The next frame, valid until the next call, or STATUS_AGAIN. Both this and stream_read() spare
 * the system call while `drained` is set: clear it when there may be more.
 */
enum status stream_next(struct stream *stream, struct bytes *frame, struct error *err);

/* Reads some of a push's bytes. STATUS_AGAIN if there are none yet. */
enum status stream_read(struct stream *stream, void *to, size_t size, size_t *got,
                        struct error *err);
