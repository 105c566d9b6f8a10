#include "daemon/cluster/publisher.h"

#include <errno.h>
#include <stdlib.h>

#include "daemon/base/log.h"
#include "daemon/cluster/addresses.h"
#include "daemon/cluster/peers.h"
#include "proto/base/clock.h"

enum {
    REPUBLISH_MS = 1000,
    FIRST_ROUND_WAIT_MS = 2500 /* how long a silent memcached may hold up the start */
};

enum server_state { SERVER_UNTRIED, SERVER_UP, SERVER_DOWN };

struct publisher {
    struct service_host *host;
    pthread_t thread;
    bool started;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    bool stopping;
    bool tried_once;

    /* The thread's own. */
    struct registry *registry;
    struct node_record record;
    struct peers peers;
    struct sockaddr_storage toward_registry; /* AF_UNSPEC until it is known */
    enum server_state servers[SETTING_MAX_ENDPOINTS];
};

/* Each round, since interfaces come and go and the verbs link may remake its queue pairs. */
static void refresh_record(struct publisher *publisher)
{
    struct presence *presence = &publisher->host->presence;
    const struct settings *settings = publisher->host->settings;

    pthread_mutex_lock(&presence->lock);
    struct socket_addresses bound = presence->tcp;
    publisher->record.rdma = presence->rdma;
    publisher->record.members = presence->members;
    pthread_mutex_unlock(&presence->lock);

    addresses_find(settings, &bound, &settings->registry_servers.items[0],
                   &publisher->toward_registry, &publisher->record);
}

static void log_server_changes(struct publisher *publisher)
{
    const struct settings *settings = publisher->host->settings;

    for (uint32_t i = 0; i < settings->registry_servers.count; i++) {
        const struct error *trouble = registry_server_state(publisher->registry, i);
        enum server_state state = trouble->status == STATUS_OK ? SERVER_UP : SERVER_DOWN;
        char name[ENDPOINT_TEXT_SIZE];

        if (state == publisher->servers[i])
            continue;
        if (state == SERVER_DOWN)
            log_warning("%s. Open sessions go on, and publishing resumes when it answers",
                        trouble->text);
        else
            log_info("published as \"%s\" at registry://%s/%s%s", publisher->record.name,
                     endpoint_format(name, &settings->registry_servers.items[i]),
                     settings->cluster_name,
                     publisher->servers[i] == SERVER_DOWN ? ", which answers again" : "");
        publisher->servers[i] = state;
    }
}

/* A fixed cluster's members know of each other only through the registry. */
static void count_health(struct publisher *publisher)
{
    struct service_host *host = publisher->host;
    uint32_t down = 0;

    for (uint32_t i = 0; i < host->settings->registry_servers.count; i++)
        down += publisher->servers[i] == SERVER_DOWN;
    counter_set(&host->server->counters.registry_down, down);
    if (!settings_are_managed(host->settings)) {
        host->presence.silent = publisher->peers.missing;
        counter_set(&host->server->counters.cluster_peers_down,
                    (uint64_t)__builtin_popcountll(publisher->peers.missing));
    }
}

static void publish_once(struct publisher *publisher)
{
    struct error ignored; /* each server's own state says more */

    struct secret_pair secrets = keyring_read(&publisher->host->server->keyring);

    registry_set_secrets(publisher->registry, &secrets);
    refresh_record(publisher);
    /*
     * Looking comes first, because publishing overwrites what a namesake or a stranger wrote. A
     * managed cluster's map rules those out, and its lists differ for a moment at every join.
     */
    if (!settings_are_managed(publisher->host->settings))
        peers_check(&publisher->peers, publisher->registry, &publisher->record);
    if (registry_publish_node(publisher->registry, &publisher->record, &ignored) == STATUS_OK)
        publisher->peers.published = true;
    else
        counter_add_shared(&publisher->host->server->counters.registry_failures, 1);
    log_server_changes(publisher);
    count_health(publisher);
}

/* With the lock held. Waits until the flag is set or the time is up. */
static void wait_for(struct publisher *publisher, const bool *flag, uint64_t ms)
{
    uint64_t deadline_ns = clock_now_ns() + ms * NS_PER_MS;
    struct timespec deadline = {(time_t)(deadline_ns / NS_PER_S), (long)(deadline_ns % NS_PER_S)};

    while (!*flag && pthread_cond_clockwait(&publisher->changed, &publisher->lock, CLOCK_MONOTONIC,
                                            &deadline) != ETIMEDOUT) {
    }
}

static void *publisher_run(void *state)
{
    struct publisher *publisher = state;

    pthread_setname_np(pthread_self(), "kvd-publisher");
    for (bool stopping = false; !stopping;) {
        publish_once(publisher);
        pthread_mutex_lock(&publisher->lock);
        publisher->tried_once = true;
        pthread_cond_broadcast(&publisher->changed);
        wait_for(publisher, &publisher->stopping, REPUBLISH_MS);
        stopping = publisher->stopping;
        pthread_mutex_unlock(&publisher->lock);
    }
    if (publisher->peers.published)
        registry_withdraw_node(publisher->registry, publisher->record.name);
    return NULL;
}

static enum status publisher_open(struct service_host *host, void **state, struct error *err)
{
    const struct settings *settings = host->settings;
    const struct endpoints *servers = &settings->registry_servers;
    uint64_t instance;

    if (servers->count == 0)
        return STATUS_OK;
    if (!secret_random(&instance, sizeof instance))
        return FAIL(err, STATUS_SYSTEM, "cannot draw random bytes: %m; allow getrandom()");
    struct publisher *publisher = malloc(sizeof *publisher);
    if (!publisher)
        return FAIL(err, STATUS_NO_MEMORY, "out of memory for the publisher");

    *publisher = (struct publisher){.host = host,
                                    .lock = PTHREAD_MUTEX_INITIALIZER,
                                    .changed = PTHREAD_COND_INITIALIZER,
                                    .record = {.instance = instance}};
    memcpy(publisher->record.name, settings->cluster_node, sizeof publisher->record.name);
    enum status status = registry_open(servers->items, servers->count, settings->cluster_name, NULL,
                                       &publisher->registry, err);
    if (status != STATUS_OK) {
        free(publisher);
        return status;
    }
    if (settings->auth_allow_anonymous)
        registry_allow_anonymous(publisher->registry);
    *state = publisher;
    return STATUS_OK;
}

static enum status publisher_start(void *state, struct error *err)
{
    struct publisher *publisher = state;

    errno = pthread_create(&publisher->thread, NULL, publisher_run, publisher);
    if (errno != 0)
        return FAIL(err, STATUS_SYSTEM, "cannot start the publisher's thread: %m; check ulimit -u");
    publisher->started = true;

    /* A client that starts as soon as we are ready should find the record. */
    pthread_mutex_lock(&publisher->lock);
    wait_for(publisher, &publisher->tried_once, FIRST_ROUND_WAIT_MS);
    pthread_mutex_unlock(&publisher->lock);
    return STATUS_OK;
}

static void publisher_stop(void *state)
{
    struct publisher *publisher = state;

    pthread_mutex_lock(&publisher->lock);
    publisher->stopping = true;
    pthread_cond_broadcast(&publisher->changed);
    pthread_mutex_unlock(&publisher->lock);
}

/* The join waits until here, so that a hung memcached does not delay the other services' stop. */
static enum status publisher_close(void *state, struct error *err)
{
    struct publisher *publisher = state;

    (void)err;
    if (publisher->started)
        pthread_join(publisher->thread, NULL);
    registry_close(publisher->registry);
    free(publisher);
    return STATUS_OK;
}

const struct service publisher_service = {
    .open = publisher_open,
    .start = publisher_start,
    .stop = publisher_stop,
    .close = publisher_close,
};
