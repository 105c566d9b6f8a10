#include "daemon/cluster/service.h"

#include <stdlib.h>

#include "daemon/base/log.h"
#include "daemon/base/offload.h"
#include "daemon/base/supervisor.h"
#include "daemon/cluster/addresses.h"
#include "daemon/cluster/membership.h"
#include "daemon/cluster/note.h"
#include "proto/base/clock.h"

#define JOIN_CHECK_NS (10 * NS_PER_MS)
#define HAND_OVER_NS (30 * NS_PER_S)

enum { LOOP_AGENT, LOOP_ETCD, LOOP_NOTE, LOOP_COUNT };

struct hosting {
    struct loop loops[LOOP_COUNT];
    uint32_t loops_open;
    struct service_host *host;
    struct agent_host agent_host;
    struct agent *agent;
    char address[WIRE_ADDRESS_SIZE];
    uint32_t published_epoch;
    struct cancel cancel;
    atomic_bool stopping;

    struct {
        struct offload offload;
        struct etcd_call call;
        enum etcd_outcome outcome;
        struct bytes value;
        struct error why;
    } etcd;

    struct {
        struct offload offload;
        struct bytes bytes;
        enum status status;
        struct error why;
        _Atomic uint64_t busy_since_ns; /* or 0 */
    } note;

    pthread_mutex_t lock;
    struct error status; /* agent_status(), for the main thread */
    _Atomic enum agent_phase phase;
    uint32_t lacking;
};

static bool is_stopping(const struct cancel *cancel)
{
    return atomic_load(&CONTAINER_OF(cancel, struct hosting, cancel)->stopping);
}

static void run_etcd_call(struct offload *offload)
{
    struct hosting *own = CONTAINER_OF(offload, struct hosting, etcd.offload);

    own->etcd.outcome = etcd_run(own->host->membership->etcd, &own->etcd.call, &own->cancel,
                                 &own->etcd.value, &own->etcd.why);
}

static void end_etcd_call(struct offload *offload)
{
    struct hosting *own = CONTAINER_OF(offload, struct hosting, etcd.offload);

    /* A call that was given up is no failure of etcd's. */
    if (!atomic_load(&own->stopping))
        agent_take_etcd(own->agent, own->etcd.outcome, own->etcd.value, &own->etcd.why);
}

static void call_etcd(struct agent_host *agent_host, const struct etcd_call *call)
{
    struct hosting *own = CONTAINER_OF(agent_host, struct hosting, agent_host);

    own->etcd.call = *call;
    if (!atomic_load(&own->stopping))
        offload_start(&own->etcd.offload, &own->loops[LOOP_AGENT], &own->loops[LOOP_ETCD],
                      run_etcd_call, end_etcd_call);
}

static void run_note_store(struct offload *offload)
{
    struct hosting *own = CONTAINER_OF(offload, struct hosting, note.offload);

    atomic_store(&own->note.busy_since_ns, clock_now_ns());
    own->note.status = note_store(own->host->disk, own->note.bytes, &own->note.why);
    atomic_store(&own->note.busy_since_ns, 0);
}

static void end_note_store(struct offload *offload)
{
    struct hosting *own = CONTAINER_OF(offload, struct hosting, note.offload);

    agent_note_stored(own->agent, own->note.status == STATUS_OK ? NULL : &own->note.why);
}

static void store_note(struct agent_host *agent_host, struct bytes note)
{
    struct hosting *own = CONTAINER_OF(agent_host, struct hosting, agent_host);

    own->note.bytes = note;
    if (!atomic_load(&own->stopping))
        offload_start(&own->note.offload, &own->loops[LOOP_AGENT], &own->loops[LOOP_NOTE],
                      run_note_store, end_note_store);
}

static void publish_members(struct hosting *own)
{
    const struct slot_map *map = agent_map(own->agent);
    struct presence *presence = &own->host->presence;
    struct members members;

    if (!map || map->epoch == own->published_epoch)
        return;
    own->published_epoch = map->epoch;
    slot_map_list_names(map, own->host->settings->cluster_node, &members);
    pthread_mutex_lock(&presence->lock);
    presence->members = members;
    pthread_mutex_unlock(&presence->lock);
}

static void publish_silent_members(struct hosting *own)
{
    const struct slot_map *map = agent_map(own->agent);
    struct presence *presence = &own->host->presence;
    uint64_t silent = 0;

    /* Only this thread changes the list, so it needs no lock to read it. */
    for (uint32_t i = 0; map && i < map->member_count; i++) {
        int listed = map->members[i].status > MEMBER_LEAVING || agent_hears(own->agent, i)
                         ? -1
                         : members_find(&presence->members, map->members[i].name);
        silent |= listed < 0 ? 0 : UINT64_C(1) << listed;
    }
    presence->silent = silent;
}

static void publish_phase(struct hosting *own)
{
    char reason[SUPERVISOR_TEXT_SIZE];
    uint32_t lacking;
    enum agent_phase phase = agent_phase(own->agent, &lacking);
    enum agent_phase before = atomic_exchange(&own->phase, phase);

    if (phase == AGENT_IN_SYNC && before != phase) {
        log_info("in sync with the cluster");
        supervisor_hold_readiness(NULL);
    } else if (phase == AGENT_CATCHES_UP && (before != phase || lacking != own->lacking)) {
        snprintf(reason, sizeof reason, "not in sync: its copies of %u slots have yet to be made",
                 lacking);
        supervisor_hold_readiness(lacking > 0 ? reason
                                              : "not in sync: it has no share of the slots yet");
    }
    own->lacking = lacking;
}

static void *run_agent(void *argument)
{
    struct loop *loop = argument;
    struct hosting *own = CONTAINER_OF(loop, struct hosting, loops[LOOP_AGENT]);

    while (!atomic_load(&loop->stopping)) {
        loop_run_jobs(loop);
        loop_run_timers(loop, clock_now_ns());

        uint64_t until_ns = agent_step(own->agent);
        publish_members(own);
        publish_silent_members(own);
        publish_phase(own);
        pthread_mutex_lock(&own->lock);
        own->status.status = agent_status(own->agent, &own->status);
        pthread_mutex_unlock(&own->lock);
        loop_run_watches(loop, until_ns);
    }
    return NULL;
}

static enum status read_status(struct hosting *own, struct error *err)
{
    pthread_mutex_lock(&own->lock);
    *err = own->status;
    pthread_mutex_unlock(&own->lock);
    return err->status;
}

/* Bare hosts mean RDMA where both ends have it, and else TCP. */
static enum status find_address(struct hosting *own, struct error *err)
{
    const struct settings *settings = own->host->settings;
    struct sockaddr_storage toward_etcd = {0};
    struct node_record record = {0};
    char text[ENDPOINT_TEXT_SIZE];

    addresses_find(settings, &own->host->presence.tcp, &settings->cluster_etcd.items[0].endpoint,
                   &toward_etcd, &record);
    if (record.address_count == 0)
        return FAIL(err, STATUS_INVALID,
                    "no interface that is up has an address that other members could dial; name "
                    "one in listen or advertise");

    size_t used = (size_t)snprintf(own->address, sizeof own->address, "%s",
                                   settings->rdma_enable != RDMA_ENABLE_FALSE ? ""
                                   : settings->tls_required                   ? "tls://"
                                                                              : "tcp://");
    for (uint32_t i = 0; i < record.address_count; i++) {
        if (used + 1 + strlen(endpoint_format(text, &record.addresses[i])) < sizeof own->address)
            used += (size_t)snprintf(own->address + used, sizeof own->address - used, "%s%s",
                                     i > 0 ? "," : "", text);
    }
    return STATUS_OK;
}

/* A session between members is long-lived, so one that fell back to TCP would stay on it. */
static enum transport transport_of(const struct settings *settings)
{
    const struct socket_addresses *listen = &settings->listen.resolved;

    if (settings->tls_required)
        return TRANSPORT_TLS;
    for (uint32_t i = 0; i < listen->count && settings->rdma_enable == RDMA_ENABLE_TRUE; i++) {
        if (!sockaddr_is_loopback(&listen->items[i]))
            return TRANSPORT_RDMA;
    }
    return settings->rdma_enable == RDMA_ENABLE_FALSE ? TRANSPORT_TCP : TRANSPORT_ANY;
}

static enum status open_agent(struct hosting *own, struct error *err)
{
    const struct service_host *host = own->host;
    const struct settings *settings = host->settings;
    struct agent_config config = {
        .host = &own->agent_host,
        .server = host->server,
        .loop = &own->loops[LOOP_AGENT],
        .credentials = {.keyring = &host->server->keyring, .transport = transport_of(settings)},
        .zone = settings->cluster_zone,
        .address = own->address,
        .map_name = etcd_map_name(host->membership->etcd),
        .min_copies = (uint32_t)MAX(settings->cluster_min_copies, 0),
        .replace_after_ns = settings->cluster_replace_after * NS_PER_MS,
        .hand_over_ns = HAND_OVER_NS,
        .replicas = settings->cluster_replicas,
        .lease_ms = (uint32_t)settings->cluster_lease,
        .slot_count = SLOT_COUNT,
        .note = host->membership->note,
        .syncs_always = host->disk && settings->storage_sync == STORAGE_SYNC_ALWAYS,
    };

    snprintf(config.credentials.rdma_device, sizeof config.credentials.rdma_device, "%s",
             settings->rdma_device);
    for (; own->loops_open < LOOP_COUNT; own->loops_open++) {
        if (loop_open(&own->loops[own->loops_open], err) != STATUS_OK)
            return err->status;
    }
    if (find_address(own, err) != STATUS_OK)
        return err->status;
    return agent_open(&config, &own->agent, err);
}

/* The agent's loop comes last, since the others post their results to it. */
static void close_loops(struct hosting *own)
{
    atomic_store(&own->stopping, true);
    for (; own->loops_open > LOOP_AGENT + 1; own->loops_open--)
        loop_close(&own->loops[own->loops_open - 1]);
    if (own->agent) {
        loop_run_jobs(&own->loops[LOOP_AGENT]);
        own->host->membership->last_note = agent_last_note(own->agent);
        agent_close(own->agent);
    }
    if (own->loops_open > 0)
        loop_close(&own->loops[LOOP_AGENT]);
}

static enum status close_service(void *state, struct error *err)
{
    (void)err;
    close_loops(state);
    free(state);
    return STATUS_OK;
}

static enum status open_service(struct service_host *host, void **state, struct error *err)
{
    if (!host->membership)
        return STATUS_OK;

    struct hosting *own = aligned_alloc(CACHE_LINE, sizeof *own);
    if (!own)
        return FAIL(err, STATUS_NO_MEMORY, "no memory to join the cluster; free some");
    *own = (struct hosting){
        .host = host,
        .agent_host = {.call_etcd = call_etcd, .store_note = host->disk ? store_note : NULL},
        .cancel.wanted = is_stopping,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .status = {STATUS_PENDING, "the agent has not run yet"},
        .lacking = UINT32_MAX,
    };

    enum status status = open_agent(own, err);
    if (status == STATUS_OK)
        *state = own;
    else
        close_service(own, err);
    return status;
}

static enum status start(void *state, struct error *err)
{
    struct hosting *own = state;
    struct waiting waiting = {0};

    if (loop_start(&own->loops[LOOP_ETCD], "kvd-etcd", err) ||
        (own->host->disk && loop_start(&own->loops[LOOP_NOTE], "kvd-note", err)) ||
        loop_start_with(&own->loops[LOOP_AGENT], "kvd-agent", run_agent, err))
        return err->status;
    log_info("joining the cluster \"%s\" as \"%s\", at %s", own->host->settings->cluster_name,
             own->host->settings->cluster_node, own->address);
    while (read_status(own, err) == STATUS_PENDING) {
        if (!membership_wait(&waiting, err->text, JOIN_CHECK_NS))
            return STATUS_CANCELLED;
    }
    return err->status;
}

static void check(void *state)
{
    struct hosting *own = state;
    uint64_t since_ns = atomic_load(&own->note.busy_since_ns);
    struct error err;

    agent_set_disk_hangs(own->agent,
                         atomic_load(&own->host->disk_hangs) ||
                             (since_ns != 0 && since_ns + DISK_HUNG_NS < clock_now_ns()));
    if (read_status(own, &err) == STATUS_CANCELLED) {
        log_info("%s", err.text);
        own->host->is_done = true;
    } else if (err.status != STATUS_OK && err.status != STATUS_PENDING) {
        log_error("%s", err.text);
        own->host->gave_up = true;
    }
}

/* A second signal cuts it short. */
static void hand_over(void *state)
{
    struct hosting *own = state;

    supervisor_progress("handing its slots over");
    agent_begin_stop(own->agent);
    while (atomic_load(&own->phase) != AGENT_MAY_STOP && !supervisor_wants_stop())
        nanosleep(&(struct timespec){.tv_nsec = JOIN_CHECK_NS}, NULL);
}

/* Before the workers stop, so that nothing is posted to a loop that no longer runs. */
static void stop(void *state)
{
    struct hosting *own = state;

    atomic_store(&own->stopping, true);
    loop_stop(&own->loops[LOOP_AGENT]);
}

const struct service agent_service = {
    .open = open_service,
    .start = start,
    .check = check,
    .hand_over = hand_over,
    .stop = stop,
    .close = close_service,
};
