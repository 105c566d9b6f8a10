#include "daemon/start_log.h"

#include <unistd.h>

#include "daemon/base/log.h"
#include "proto/base/text.h"
#include "proto/base/units.h"
#include "proto/base/version.h"

/* What a cgroup should allow beside `memory`: a tenth of its limit, and at least 64 MiB. */
enum { SPARE_MEMORY_SHARE = 10, LEAST_SPARE_MEMORY = 64 << 20 };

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

void start_log_write(const struct service_host *host)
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
