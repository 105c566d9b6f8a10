#include "daemon/front/memcached/memcached.h"

#include <stdlib.h>

#include "daemon/base/log.h"
#include "daemon/front/engine/front.h"
#include "daemon/front/memcached/binary/binary.h"
#include "daemon/front/memcached/commands/state.h"
#include "daemon/front/memcached/text/text.h"

struct memcached {
    const struct service_host *host;
    struct front *front;
    struct mc_shared shared;
    struct mc_worker workers[];
};

static const struct front_protocol *choose_protocol(uint8_t first_byte)
{
    return first_byte == MC_BINARY_MAGIC ? &mc_binary_protocol : &mc_text_protocol;
}

static void reload(void *state, const struct settings *settings)
{
    struct memcached *memcached = state;
    /* The other half stays free for new sessions, whatever this protocol's clients do. */
    size_t budget = settings->sessions_memory / 2;

    front_set_budget(memcached->front, budget);
    memcached->shared.max_connections = settings->sessions_max;
    memcached->shared.evicts = settings->when_full == WHEN_FULL_EVICT;
    if (memcached->shared.settings->memcached_max_value >= budget)
        log_warning("the memcached protocol cannot store values as large as memcached.max_value, "
                    "because its buffers may take only half of sessions.memory; raise that");
}

static void stop(void *state)
{
    struct memcached *memcached = state;

    front_stop(memcached->front, memcached->host->running);
}

static enum status close_service(void *state, struct error *err)
{
    (void)err;
    front_close(memcached_front(state));
    free(state);
    return STATUS_OK;
}

static enum status open_service(struct service_host *host, void **state, struct error *err)
{
    const struct settings *settings = host->settings;
    uint32_t workers = host->server->config.workers;
    struct front_config config = {.name = "memcached",
                                  .clear_command = "flush_all",
                                  .refusal = "ERROR Too many open connections\r\n",
                                  .open_connections = &host->server->counters.sessions_memcached,
                                  .user = settings->memcached_user,
                                  .settings = settings,
                                  .choose = choose_protocol};

    if (settings->memcached_listen.count == 0)
        return STATUS_OK;

    struct memcached *memcached =
        aligned_alloc(CACHE_LINE, sizeof *memcached + workers * sizeof(struct mc_worker));
    if (!memcached)
        return FAIL(err, STATUS_NO_MEMORY, "memcached.listen: out of memory");
    *memcached =
        (struct memcached){.host = host, .shared = {.server = host->server, .settings = settings}};

    enum status status = front_open(host->server, &config, &settings->memcached_listen.resolved,
                                    &memcached->front, err);
    if (status != STATUS_OK) {
        error_prefix(err, "memcached.listen");
        free(memcached);
        return status;
    }
    for (uint32_t i = 0; i < workers; i++) {
        memcached->workers[i] = (struct mc_worker){.max_value = settings->memcached_max_value,
                                                   .shared = &memcached->shared};
        front_context(memcached->front, i)->state = &memcached->workers[i];
    }
    reload(memcached, settings);
    *state = memcached;
    return STATUS_OK;
}

struct front *memcached_front(void *state)
{
    return ((struct memcached *)state)->front;
}

const struct service memcached_service = {
    .open = open_service, .reload = reload, .stop = stop, .close = close_service};
