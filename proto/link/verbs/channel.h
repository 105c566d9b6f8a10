/*
 * A session's control channel: messages on an RC queue pair. They travel as a stream of small
 * SENDs, so that a session pins one page for them and not room for the largest message.
 *
 * A *spare* channel, between two other ports, can take the stream over, and no message is lost or
 * comes twice. Either end may begin that, or both at once. Each end's first SEND on the spare says
 * at which byte of its stream the following ones start.
 *
 * Threads: one at a time.
 */
#pragma once

#include "proto/link/verbs/pinned.h"
#include "proto/link/verbs/queue_pair.h"
#include "proto/link/verbs/spool.h"

enum { CHANNEL_FRAGMENT = 256, CHANNEL_SENDS = 8 };

/* What passes from a channel to its spare. */
struct channel_stream {
    struct spool out;   /* until the peer's NIC has taken it */
    struct spool in;    /* until it makes a whole message */
    uint64_t delivered; /* the bytes that have left `out` */
    uint64_t arrived;   /* the bytes that have entered `in` */
};

struct channel {
    uint64_t probed_ns; /* when the probe that has no answer yet was sent, or 0 */
    bool proven;        /* some probe has had one */

    /* The rest is the channel's own. */
    struct ibv_cq *cq;
    struct queue_pair queue;
    struct pinned slots; /* those to send from, then those to receive into */
    uint32_t receives;
    uint32_t posted;
    uint32_t completed;
    uint16_t sizes[CHANNEL_SENDS]; /* the stream's bytes in each send */
    size_t in_flight;              /* and in all of them */
    enum ibv_wc_status failure;
    bool is_spare;
    bool knows_position;
    uint64_t position; /* in the peer's stream, of the next byte to come */
    struct channel_stream stream;
};

struct channel_shape {
    uint32_t receives;
    bool is_spare;
    struct ibv_comp_channel *events;
    void *context; /* comes back with the events of the CQ and the queue pair */
};

/* Close it even on failure. */
enum status channel_open(struct channel *channel, struct ibv_pd *pd,
                         const struct channel_shape *wanted, struct error *err);
void channel_close(struct channel *channel, bool forked);

/* May block for a second. The peer can then write to whatever memory the PD opens to it. */
enum status channel_connect(struct channel *channel, const struct path *path,
                            const struct qp_end *peer, struct error *err);

/* Never waits. What finds no room leaves in a later channel_receive(), or on the spare. */
enum status channel_send(struct channel *channel, struct bytes message, struct error *err);

/*
 * The next message, valid until the next such call, or STATUS_AGAIN once the CQ is empty.
 * STATUS_UNAVAILABLE: the queue pair has failed, and a spare may take over. On a spare,
 * STATUS_PENDING: the peer has begun to take over, and this end must too.
 */
enum status channel_receive(struct channel *channel, struct bytes *message, struct error *err);

/* Writes nothing to the peer, which takes none of its CPU. If it is gone, receiving will fail. */
void channel_probe(struct channel *channel, uint64_t now_ns);

/* Stops a channel, which is then only fit to be closed, and goes on with its stream on a spare. */
void channel_take_over(struct channel *spare, struct channel *old);

/* Whether the peer's NIC has taken all that was sent. */
static inline bool channel_is_drained(const struct channel *channel)
{
    return spool_size(&channel->stream.out) == 0;
}
