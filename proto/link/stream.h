/*
 * Frames on a TCP connection, for both ends. They follow each other with nothing between, except
 * for the bytes of values. Those follow a FRAME_PUSH or FRAME_INBOX, whose payload is the one piece
 * that they fill, and a reply frame that has values attached. A FRAME_PULL lists pieces for the
 * client to push. No call waits.
 */
#pragma once

#include <sys/uio.h>

#include "proto/base/error.h"
#include "proto/link/tls.h"
#include "proto/wire/frame.h"
#include "proto/wire/op.h"

enum {
    STREAM_MAX_FRAME = FRAME_HEADER_SIZE + WIRE_MAX_CONTROL,
    STREAM_INPUT_SIZE = 32 << 10,
    STREAM_MAX_PUSH = 256 << 10,
    STREAM_BATCH_SIZE = 512 << 10, /* is queued at a time, so that small frames do not wait long */
    STREAM_PULLS = 4,              /* FRAME_PULLs that may be unanswered */
    STREAM_MAX_PARTS = 256,        /* of memory, in one system call */
    STREAM_LEAST_LOAN = 128        /* fewer bytes are quicker to copy than to send where they lie */
};

/* Bytes that are sent from where they lie, after so many of the copied ones. */
struct stream_loan {
    uint64_t after;
    struct bytes bytes;
};

/* Output that waits, from `start` to `end`. */
struct stream_queue {
    uint8_t *data;
    size_t start;
    size_t end;
    size_t capacity;
};

struct stream {
    int fd;
    struct tls *tls; /* that has shaken hands, and that the stream owns; or NULL */
    size_t sealed;   /* the start of the backlog that it has encrypted, and has yet to send */
    bool drained;    /* the last read found no more than it took */
    bool out_of_memory;
    size_t in_start;
    size_t in_end;
    struct stream_queue copies;
    struct stream_queue loans;
    uint64_t copies_written;
    /* Places in the output. A loan has ended once `written` reaches what `queued` was after it. */
    uint64_t queued;
    uint64_t written;
    struct piece inbox_piece; /* of the last FRAME_INBOX, */
    uint64_t inbox_piece_at;  /* where it lies among the copies, */
    uint64_t inbox_end;       /* and where its bytes end in the output */
    uint8_t in[STREAM_INPUT_SIZE];
};

/* Turns off delay, and turns on keepalives that find a dead host within about half a minute. */
void stream_tune_socket(int fd);

/* Closes the descriptor too. A stream starts zeroed, with fd set. */
void stream_close(struct stream *stream);

/* These queue a copy. Running out of memory fails the next flush. */
void stream_put(struct stream *stream, struct bytes frame);
void stream_put_message(struct stream *stream, enum frame_kind kind, struct bytes payload);

/* These may borrow the bytes until they are written, or the stream is closed. */
void stream_lend(struct stream *stream, struct bytes bytes);
void stream_push(struct stream *stream, const struct piece *piece, const void *data);

/* The same for bytes of the inbox. Neighbours share a frame, so that they are read in one go. */
void stream_fill_inbox(struct stream *stream, uint32_t offset, struct bytes bytes);

static inline size_t stream_backlog(const struct stream *stream)
{
    return (size_t)(stream->queued - stream->written);
}

/* About how much of the output the socket has taken. Under TLS, `written` grows in large steps. */
static inline uint64_t stream_sent(const struct stream *stream)
{
    size_t unsent = stream->tls ? tls_unsent(stream->tls) : 0;

    return stream->written + stream->sealed - MIN(stream->sealed, unsent);
}

/* The memory that the backlog takes in the stream itself. */
static inline size_t stream_held(const struct stream *stream)
{
    return stream->copies.end - stream->copies.start + stream->loans.end - stream->loans.start;
}

/* STATUS_AGAIN if the socket took only part. */
enum status stream_flush(struct stream *stream, struct error *err);

/*
 * The next frame, valid until the next call, or STATUS_AGAIN. Both this and stream_read() spare
 * the system call while `drained` is set: clear it when there may be more.
 */
enum status stream_next(struct stream *stream, struct bytes *frame, struct error *err);

/*
 * Reads some of the bytes that follow a frame, into at most STREAM_MAX_PARTS parts, none of them
 * empty. STATUS_AGAIN if there are none yet.
 */
enum status stream_read(struct stream *stream, const struct iovec *parts, size_t count, size_t *got,
                        struct error *err);
