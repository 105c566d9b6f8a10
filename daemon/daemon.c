#include "daemon/daemon.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

#include "daemon/allowance.h"
#include "daemon/base/log.h"
#include "daemon/base/process.h"
#include "daemon/base/supervisor.h"
#include "daemon/cluster/membership.h"
#include "daemon/cluster/publisher.h"
#include "daemon/cluster/service.h"
#include "daemon/front/memcached/memcached.h"
#include "daemon/front/metrics/metrics.h"
#include "daemon/link/shm/service.h"
#include "daemon/link/tcp/service.h"
#include "daemon/link/verbs/service.h"
#include "daemon/persist/files/disk.h"
#include "daemon/persist/service.h"
#include "daemon/reloader.h"
#include "daemon/serve/service.h"
#include "daemon/serve/users.h"
#include "daemon/start_log.h"
#include "daemon/tier/service.h"
#include "proto/base/clock.h"

/*
 * Metrics is first, to answer probes throughout. Membership may refuse storage.dir, so it comes
 * before persistence, which fills the stores. The disk tier gives its keys back first, and is saved
 * after persistence. The agent needs the links, through which other members answer. The publisher
 * is last, because it tells the world about the others.
 */
static const struct service *const services[] = {
    &metrics_service, &membership_service, &tier_service,  &persist_service,
    &shm_service,     &tcp_service,        &verbs_service, &memcached_service,
    &agent_service,   &publisher_service,  NULL,
};

enum { SERVICE_COUNT = COUNT_OF(services) - 1 };

#define HEALTH_INTERVAL_NS NS_PER_S
#define STALL_NS (5 * NS_PER_S)

struct daemon {
    struct service_host host;
    void *states[COUNT_OF(services)];
    struct reloader reloader;
    struct allowance allowance;
    uint64_t progress_ns;
};

/* The registries in the form that clients are told. Those that do not fit are left out. */
static void list_registries(char out[WIRE_ADDRESS_SIZE], const struct endpoints *servers)
{
    char text[ENDPOINT_TEXT_SIZE];
    size_t used = 0;

    for (uint32_t i = 0; i < servers->count; i++) {
        if (used + 1 + strlen(endpoint_format(text, &servers->items[i])) < WIRE_ADDRESS_SIZE)
            used += (size_t)snprintf(out + used, WIRE_ADDRESS_SIZE - used, "%s%s",
                                     used > 0 ? "," : "", text);
    }
}

static enum status open_server(struct service_host *host, struct error *err)
{
    const struct settings *settings = host->settings;
    struct server_config config = {
        .memory = settings->memory,
        .evict = settings->when_full == WHEN_FULL_EVICT,
        .workers = settings->workers == SETTING_AUTO ? 0 : (uint32_t)settings->workers,
        .cpus = settings->cpus,
        .millicpus = host->limits.millicpus,
        .max_sessions = settings->sessions_max,
        .sessions_memory = settings->sessions_memory,
        .secrets = settings->secrets,
        .tls_required = settings->tls_required,
        .allow_anonymous = settings->auth_allow_anonymous,
        .members = settings->cluster_members,
        .node = (uint32_t)members_find(&settings->cluster_members, settings->cluster_node),
        .managed = settings_are_managed(settings),
        .gpu_memory = settings->gpu_memory,
        .gpu_device = (int)settings->gpu_device,
        .gpu_min_value = (uint32_t)settings->gpu_min_value,
        .disk_min_value = settings->disk_dir[0] ? (uint32_t)settings->disk_min_value : 0,
    };

    memcpy(config.cluster, settings->cluster_name, sizeof config.cluster);
    list_registries(config.registry, &settings->registry_servers);
    if (server_open(&config, &host->server, err) != STATUS_OK)
        return err->status;
    if (users_set(host->server, &settings->users, err) == STATUS_OK)
        return STATUS_OK;
    server_close(host->server);
    return err->status;
}

/* False if the daemon was told to stop meanwhile. */
static bool prefault(struct server *server)
{
    uint64_t told_ns = clock_now_ns();

    for (size_t done = 0, more; (more = server_prefault(server)) > 0; done += more) {
        if (supervisor_wants_stop())
            return false;
        if (clock_now_ns() - told_ns >= NS_PER_S) {
            told_ns = clock_now_ns();
            supervisor_progress("touching memory: %zu%%", 100 * done / server->config.memory);
        }
    }
    return true;
}

static bool is_open(const struct daemon *daemon, const struct service *service)
{
    for (size_t i = 0; services[i]; i++) {
        if (services[i] == service)
            return daemon->states[i] != NULL;
    }
    return false;
}

static enum status open_disk(struct service_host *host, struct error *err)
{
    const char *path = host->settings->storage_dir;

    return path[0] ? disk_open("storage.dir", path, &host->disk, err) : STATUS_OK;
}

static void close_host(struct service_host *host)
{
    if (host->disk)
        disk_close(host->disk);
    server_close(host->server);
}

static enum status open_service(struct daemon *daemon, size_t index, struct error *err)
{
    void *state = NULL;
    enum status status = services[index]->open(&daemon->host, &state, err);

    if (status == STATUS_OK)
        daemon->states[index] = state;
    return status;
}

static enum status start(struct daemon *daemon, struct error *err)
{
    struct service_host *host = &daemon->host;

    start_log_write(host);
    /* Metrics opens before the memory is touched, which may take long, so as to answer probes. */
    if (open_service(daemon, 0, err))
        return err->status;
    if (host->settings->prefault && !prefault(host->server))
        return STATUS_CANCELLED;
    if (open_disk(host, err))
        return err->status;
    for (size_t i = 1; services[i]; i++) {
        enum status status = open_service(daemon, i, err);
        if (status != STATUS_OK)
            return status;
    }
    if (host->settings->registry_servers.count > 0 &&
        settings_check_published(host->settings, host->presence.rdma.size > 0, err))
        return err->status;

    daemon->allowance = allowance_measure(host, is_open(daemon, &verbs_service));
    allowance_apply(&daemon->allowance, host->server, host->settings->sessions_max);
    for (size_t i = 0; services[i]; i++) {
        if (daemon->states[i] && services[i]->commit && services[i]->commit(daemon->states[i], err))
            return err->status;
    }
    if (server_start(host->server, err))
        return err->status;
    host->running = true;
    for (size_t i = 0; services[i]; i++) {
        enum status status = daemon->states[i] && services[i]->start
                                 ? services[i]->start(daemon->states[i], err)
                                 : STATUS_OK;
        if (status != STATUS_OK)
            return status;
    }
    return STATUS_OK;
}

/* Returns whether all went well. */
static bool stop(struct daemon *daemon)
{
    struct service_host *host = &daemon->host;
    bool clean = true;
    struct error err;

    supervisor_stopping();
    for (size_t i = SERVICE_COUNT; i-- > 0;) {
        if (daemon->states[i] && services[i]->stop)
            services[i]->stop(daemon->states[i]);
    }
    server_end_sessions(host->server);
    server_stop(host->server);
    host->running = false;
    for (size_t i = SERVICE_COUNT; i-- > 0;) {
        if (daemon->states[i] && services[i]->close &&
            services[i]->close(daemon->states[i], &err)) {
            log_error("%s", err.text);
            clean = false;
        }
    }
    close_host(host);
    return clean && !host->gave_up;
}

static void reload(struct daemon *daemon)
{
    const struct settings *settings = &daemon->reloader.in_force;
    struct error err;

    if (reloader_run(&daemon->reloader, daemon->host.server, &err)) {
        log_error("not reloaded, so the old settings stay: %s", err.text);
        return;
    }
    allowance_apply(&daemon->allowance, daemon->host.server, settings->sessions_max);
    for (size_t i = 0; services[i]; i++) {
        if (daemon->states[i] && services[i]->reload)
            services[i]->reload(daemon->states[i], settings);
    }
    log_set_level(settings->log_level);
    log_set_format(settings->log_format);
    log_info("reloaded the settings");
}

static void check_workers(struct daemon *daemon)
{
    uint64_t now_ns = clock_now_ns();

    if (server_made_progress(daemon->host.server)) {
        daemon->progress_ns = now_ns;
        supervisor_alive();
    }
    bool stalled = now_ns - daemon->progress_ns > STALL_NS;
    if (atomic_exchange(&daemon->host.stalled, stalled) == stalled)
        return;
    if (stalled)
        log_error("a worker has made no progress for %d s", (int)(STALL_NS / NS_PER_S));
    else
        log_info("every worker makes progress again");
}

/* Checking the workers wakes them, so it is done only where someone reads the result. */
static bool checks_workers(const struct daemon *daemon)
{
    return supervisor_watchdog_ns() > 0 || daemon->host.settings->metrics_listen.count > 0;
}

static void check_health(struct daemon *daemon)
{
    if (checks_workers(daemon))
        check_workers(daemon);
    supervisor_check_readiness();
    for (size_t i = 0; services[i]; i++) {
        if (daemon->states[i] && services[i]->check)
            services[i]->check(daemon->states[i]);
    }
}

static uint64_t next_check_ns(const struct daemon *daemon)
{
    uint64_t watchdog_ns = supervisor_watchdog_ns();
    bool wanted = checks_workers(daemon);

    if (watchdog_ns > 0)
        return clock_now_ns() + MIN(watchdog_ns / 4, HEALTH_INTERVAL_NS);
    for (size_t i = 0; services[i]; i++)
        wanted |= daemon->states[i] && services[i]->check;
    return wanted ? clock_now_ns() + HEALTH_INTERVAL_NS : NEVER;
}

static void hand_over(struct daemon *daemon)
{
    supervisor_stopping();
    for (size_t i = 0; services[i]; i++) {
        if (daemon->states[i] && services[i]->hand_over)
            services[i]->hand_over(daemon->states[i]);
    }
}

static void serve(struct daemon *daemon)
{
    static const char status[] = "ready to serve";
    uint64_t due_ns = next_check_ns(daemon);

    daemon->progress_ns = clock_now_ns();
    supervisor_ready(status);
    log_info(status);
    while (!daemon->host.gave_up && !daemon->host.is_done) {
        int number = process_wait_signal(due_ns);
        if (number == 0) {
            check_health(daemon);
            due_ns = next_check_ns(daemon);
        } else if (number == SIGHUP) {
            supervisor_reloading();
            reload(daemon);
            supervisor_ready(status);
        } else {
            log_info("stopping on %s", number == SIGINT ? "SIGINT" : "SIGTERM");
            hand_over(daemon);
            return;
        }
    }
}

static enum status open_host(struct service_host *host, const struct settings *settings)
{
    struct error err;

    *host = (struct service_host){
        .settings = settings,
        .limits = cgroup_read_limits(""),
        .presence = {.lock = PTHREAD_MUTEX_INITIALIZER, .members = settings->cluster_members}};
    process_prepare();
    log_set_level(settings->log_level);
    log_set_format(settings->log_format);
    enum status status = open_server(host, &err);
    if (status != STATUS_OK)
        log_error("%s", err.text);
    return status;
}

int daemon_run(const struct settings *settings, const struct settings_source *source)
{
    static struct daemon daemon;
    struct error err;

    daemon.reloader.source = source;
    daemon.reloader.in_force = *settings;
    if (open_host(&daemon.host, settings))
        return EXIT_FAILURE;

    enum status status = start(&daemon, &err);
    bool failed = status != STATUS_OK && status != STATUS_CANCELLED;
    if (status == STATUS_OK)
        serve(&daemon);
    else if (failed)
        log_error("%s", err.text);
    if (!stop(&daemon) || failed)
        return EXIT_FAILURE;
    log_info("stopped");
    return EXIT_SUCCESS;
}

int daemon_salvage(const struct settings *settings)
{
    struct service_host host;
    struct error err;

    if (open_host(&host, settings))
        return EXIT_FAILURE;

    enum status status = open_disk(&host, &err);
    for (size_t i = 0; services[i] && status == STATUS_OK; i++) {
        if (services[i]->salvage)
            status = services[i]->salvage(&host, &err);
    }
    if (status != STATUS_OK)
        log_error("%s", status == STATUS_CANCELLED ? "stopped before the end" : err.text);
    close_host(&host);
    return status == STATUS_OK ? EXIT_SUCCESS : EXIT_FAILURE;
}
