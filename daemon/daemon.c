#include "daemon/daemon.h"

#include <signal.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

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
#include "daemon/serve/service.h"
#include "daemon/serve/users.h"
#include "daemon/tier/service.h"
#include "proto/base/clock.h"
#include "proto/base/text.h"
#include "proto/base/units.h"
#include "proto/base/version.h"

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

/* What a cgroup should allow beside `memory`: a tenth of its limit, and at least 64 MiB. */
enum { SPARE_MEMORY_SHARE = 10, LEAST_SPARE_MEMORY = 64 << 20 };

#define HEALTH_INTERVAL_NS NS_PER_S
#define STALL_NS (5 * NS_PER_S)

struct daemon {
    struct service_host host;
    const struct settings_source *source;
    void *states[COUNT_OF(services)];
    struct settings in_force; /* as at the start, but for what reloads have changed */
    struct settings reloaded;
    struct settings next; /* what would be in force after the reload */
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

static bool file_sets_nothing(const struct settings *settings)
{
    for (size_t i = 0; i < SETTING_COUNT; i++) {
        if (settings->origins[i] > 0)
            return false;
    }
    return settings->file != NULL;
}

static void warn_of_limits(const struct service_host *host)
{
    const struct cgroup_limits *limits = &host->limits;
    const struct server_config *config = &host->server->config;
    uint64_t machine = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
    uint64_t spare = MAX(limits->memory / SPARE_MEMORY_SHARE, (uint64_t)LEAST_SPARE_MEMORY);
    char size[UNITS_TEXT_SIZE];
    char spare_size[UNITS_TEXT_SIZE];

    if (limits->memory > 0 && limits->memory < machine && config->memory + spare > limits->memory)
        log_warning("memory does not leave %s for clients and buffers within the %s that kvd's "
                    "cgroup allows; lower it or raise that limit, or the kernel may end kvd as it "
                    "fills",
                    units_format_bytes(spare_size, spare),
                    units_format_bytes(size, limits->memory));
    else if (config->memory > machine)
        log_warning("memory is more than the %s that this machine has; lower it, or the kernel "
                    "may end kvd as it fills",
                    units_format_bytes(size, machine));
    if (limits->millicpus > 0 && (uint64_t)config->workers * MILLICPUS_PER_CPU > limits->millicpus)
        log_warning("each busy worker takes a whole CPU, and kvd's cgroup allows %g, so the kernel "
                    "will pause kvd under load; raise that limit%s",
                    (double)limits->millicpus / MILLICPUS_PER_CPU,
                    config->workers > 1 ? ", or lower workers" : "");
}

static void log_start(const struct service_host *host)
{
    const struct settings *settings = host->settings;
    uint32_t workers = host->server->config.workers;
    char size[UNITS_TEXT_SIZE];

    log_info("kvd %s, pid %d: %s of memory, %u worker%s, %s when full", KVD_VERSION, getpid(),
             units_format_bytes(size, settings->memory), workers, workers == 1 ? "" : "s",
             settings->when_full == WHEN_FULL_EVICT ? "evicts keys" : "rejects writes");
    if (file_sets_nothing(settings))
        log_warning("%s sets nothing, so the defaults apply", ESCAPED(settings->file));
    warn_of_limits(host);
    if (settings->storage_dir[0] == '\0' && settings->storage_sync != STORAGE_SYNC_SECOND)
        log_warning("storage.sync does nothing without storage.dir");
    if (settings->storage_dir[0] == '\0' && settings->disk_dir[0] &&
        !settings_are_managed(settings))
        log_info("only large values survive a restart, and only a clean one; set storage.dir to "
                 "keep the rest");
    else if (settings->storage_dir[0] == '\0')
        log_info("nothing survives a restart%s; set storage.dir to keep the data",
                 settings_are_managed(settings) ? " but for its copies on other nodes" : "");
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

    log_start(host);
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

static void log_change(const char *name, const char *value, bool live)
{
    if (live)
        log_info("%s is now %s", name, value);
    else
        log_warning("%s cannot be reloaded; restart kvd for it to become \"%s\"", name,
                    ESCAPED(value));
}

static enum status read_again(struct daemon *daemon, struct error *err)
{
    const char *file = daemon->source->file;
    struct stat info;

    /* A pipe would hang, or seem to be an empty file. */
    if (file && stat(file, &info) == 0 && !S_ISREG(info.st_mode))
        return FAIL(err, STATUS_INVALID, "%s is not a regular file", ESCAPED(file));
    if (settings_load(&daemon->reloaded, daemon->source, err))
        return err->status;
    if (daemon->in_force.disk_dir[0] && daemon->reloaded.when_full != WHEN_FULL_EVICT)
        return FAIL(
            err, STATUS_INVALID,
            "the disk tier that is running needs when_full = \"evict\"; restart kvd instead");
    return STATUS_OK;
}

static enum status prepare_reload(struct daemon *daemon, struct error *err)
{
    if (read_again(daemon, err))
        return err->status;
    daemon->next = daemon->in_force;
    settings_take_live(&daemon->next, &daemon->reloaded);
    return settings_check_reloaded(&daemon->next, daemon->in_force.secrets.first.present, err);
}

static void change_access(struct server *server, const struct settings *old,
                          const struct settings *fresh)
{
    struct error err;

    keyring_replace(&server->keyring, fresh->secrets);
    if (memcmp(&old->secrets, &fresh->secrets, sizeof old->secrets) != 0)
        log_info("the secrets have changed, and new sessions need %s",
                 fresh->secrets.second.present ? "one of the two" : "that of auth.secret_file");
    if (users_set(server, &fresh->users, &err) != STATUS_OK)
        log_error("%s; reload again", err.text);
}

static void reload(struct daemon *daemon)
{
    struct settings *settings = &daemon->in_force;
    struct error err;

    if (prepare_reload(daemon, &err)) {
        log_error("not reloaded, so the old settings stay: %s", err.text);
        return;
    }
    settings_compare(settings, &daemon->reloaded, log_change);
    change_access(daemon->host.server, settings, &daemon->next);
    *settings = daemon->next;

    server_set_evict(daemon->host.server, settings->when_full == WHEN_FULL_EVICT);
    server_set_session_limits(daemon->host.server, settings->sessions_max,
                              settings->sessions_memory);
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
    return supervisor_watchdog_ns() > 0 || daemon->in_force.metrics_listen.count > 0;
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

    daemon.source = source;
    daemon.in_force = *settings;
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
