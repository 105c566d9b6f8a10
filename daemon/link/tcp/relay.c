#include "daemon/link/tcp/relay.h"

#include <stdlib.h>
#include <unistd.h>

#include "daemon/base/log.h"
#include "proto/link/stream.h"

enum { RELAY_SIZE = 2 * STREAM_MAX_PUSH };

static enum status logged(enum status status, const struct error *err)
{
    if (status == STATUS_OK)
        return STATUS_OK;
    log_warning("%s", err->text);
    return STATUS_TRANSFER_FAILED;
}

enum status relay_open(struct relay *relay, struct server *server)
{
    struct gpu *gpu = server->device_memory.gpu;
    struct error err;

    if (relay->server)
        return STATUS_OK;
    if (!server_charge(server, RELAY_SIZE))
        return STATUS_LIMIT;
    relay->server = server;
    relay->memory = aligned_alloc((size_t)sysconf(_SC_PAGESIZE), RELAY_SIZE);

    enum status status =
        relay->memory ? logged(gpu_stream_open(gpu, &relay->stream, &err), &err) : STATUS_LIMIT;
    if (status == STATUS_OK)
        relay->pinned = gpu_pin_host(gpu, relay->memory, RELAY_SIZE);
    else
        relay_close(relay);
    return status;
}

void relay_close(struct relay *relay)
{
    if (!relay->server)
        return;
    gpu_stream_close(relay->stream);
    if (relay->pinned)
        gpu_unpin_host(relay->server->device_memory.gpu, relay->memory);
    free(relay->memory);
    server_refund(relay->server, RELAY_SIZE);
    *relay = (struct relay){0};
}

uint8_t *relay_half(const struct relay *relay)
{
    return relay->memory + (relay->flipped ? STREAM_MAX_PUSH : 0);
}

enum status relay_start(struct relay *relay, uint64_t to, uint64_t from, size_t size)
{
    struct error err;
    enum status status = logged(gpu_stream_copy(relay->stream, to, from, size, &err), &err);

    counter_add_shared(&relay->server->counters.bulk_bytes_staged, (int64_t)size);
    if (status != STATUS_OK)
        relay_wait(relay);
    return status;
}

enum status relay_wait(struct relay *relay)
{
    struct error err;

    return relay->stream ? logged(gpu_stream_wait(relay->stream, &err), &err) : STATUS_OK;
}
