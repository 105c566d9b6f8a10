/*
 * A session's control channel: messages on an RC queue pair. They travel as a stream of small
 * SENDs, so that a session pins one page for them and not room for the largest message.
 *
 * Threads: one at a time. After a failure, only channel_close() is of use.
 */
#pragma once

#include "proto/link/verbs/pinned.h"
#include "proto/link/verbs/queue_pair.h"
#include "proto/link/verbs/spool.h"

enum { CHANNEL_FRAGMENT = 256, CHANNEL_SENDS = 8 };

struct channel {
    struct ibv_cq *cq;
    struct queue_pair queue;
    struct pinned slots; /* those to send from, then those to receive into */
    uint32_t receives;
    uint32_t posted;
    uint32_t completed;
    bool probing;
    struct spool out;
    struct spool in;
};

/* context comes back with the events of the CQ and the queue pair. Close it even on failure. */
enum status channel_open(struct channel *channel, struct ibv_pd *pd, uint32_t receives,
                         struct ibv_comp_channel *events, void *context, struct error *err);
void channel_close(struct channel *channel, bool forked);

/* May block for a second. The peer can then write to whatever memory the PD opens to it. */
enum status channel_connect(struct channel *channel, const struct path *path,
                            const struct qp_end *peer, struct error *err);

/* Never waits. What finds no room leaves in a later channel_receive(). */
enum status channel_send(struct channel *channel, struct bytes message, struct error *err);

/* The next message, valid until the next such call, or STATUS_AGAIN once the CQ is empty. */
enum status channel_receive(struct channel *channel, struct bytes *message, struct error *err);

/* Writes nothing to the peer, which takes none of its CPU. If it is gone, receiving will fail. */
enum status channel_probe(struct channel *channel, struct error *err);

/* Whether the peer's NIC has taken all that was sent. */
static inline bool channel_is_drained(const struct channel *channel)
{
    return channel->posted == channel->completed && spool_size(&channel->out) == 0;
}
