/* Carries bytes one way between a socket and the GPU's pool, which the socket cannot reach. */
#pragma once

#include "daemon/serve/server.h"

/* The socket uses one half of the pinned memory while the GPU copies the other. Zero at first. */
struct relay {
    struct server *server; /* NULL until it is open */
    struct gpu_stream *stream;
    uint8_t *memory;
    bool pinned;
    bool flipped;
};

/* Does nothing to one that is open. STATUS_LIMIT if sessions.memory has no room. */
enum status relay_open(struct relay *relay, struct server *server);
void relay_close(struct relay *relay);

/* The half that is next, of STREAM_MAX_PUSH bytes. */
uint8_t *relay_half(const struct relay *relay);

/* These log a failure, and give STATUS_TRANSFER_FAILED. After a failed start no copy runs. */
enum status relay_start(struct relay *relay, uint64_t to, uint64_t from, size_t size);
enum status relay_wait(struct relay *relay);

static inline void relay_flip(struct relay *relay)
{
    relay->flipped = !relay->flipped;
}
