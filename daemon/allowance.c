#include "daemon/allowance.h"

#include <inttypes.h>

#include "daemon/base/log.h"
#include "daemon/base/process.h"
#include "daemon/front/metrics/metrics.h"
#include "daemon/link/listener.h"
#include "daemon/tier/tier.h"

/* The descriptors that each part may open while kvd runs. All are generous. */
enum {
    /* A reload's files and name lookups, the supervisor's socket, new rings, and a GPU's driver. */
    BASE_DESCRIPTORS = 64,
    STORAGE_DESCRIPTORS = 16,       /* the directory, its manifest and its reserve */
    STORAGE_WORKER_DESCRIPTORS = 6, /* a writer's loop, two journals, a snapshot and a reader */
    TIER_DESCRIPTORS = 2 * TIER_MOST_FILES, /* each file, with O_DIRECT and without */
    REGISTRY_SERVER_DESCRIPTORS = 4,
    ETCD_DESCRIPTORS = 16, /* connections, the resolver's, and the note */
    /* The agent and each worker have a session with each member. A front has as many again. */
    PEER_DESCRIPTORS = 2,
    METRICS_SITE_DESCRIPTORS = METRICS_MAX_CONNECTIONS + 4,
    RDMA_DESCRIPTORS = 32,      /* a device is opened when its first client comes, */
    RDMA_WORKER_DESCRIPTORS = 4 /* and has a completion channel at each worker */
};

/* Of the clients' descriptors, one share is for handshakes, and another for what is on its way. */
enum { TRANSIENT_SHARE = 16, MOST_TRANSIENT = 256 };

/* Libraries, stacks, the allocator's arenas and large blocks, and drivers. */
enum { BASE_MAPPINGS = 4096, WORKER_MAPPINGS = 32 };

struct allowance allowance_measure(const struct service_host *host, bool with_rdma)
{
    const struct settings *settings = host->settings;
    uint64_t workers = host->server->config.workers;
    uint64_t members =
        settings_are_managed(settings) ? WIRE_MAX_MEMBERS : settings->cluster_members.count;
    uint64_t listeners =
        1 + settings->listen.resolved.count + settings->memcached_listen.resolved.count;
    uint64_t later = BASE_DESCRIPTORS + listeners * LISTENER_MOST_REFUSED +
                     (uint64_t)settings->registry_servers.count * REGISTRY_SERVER_DESCRIPTORS +
                     (uint64_t)settings->metrics_listen.resolved.count * METRICS_SITE_DESCRIPTORS;

    if (settings->storage_dir[0] != '\0')
        later += STORAGE_DESCRIPTORS + workers * STORAGE_WORKER_DESCRIPTORS;
    if (settings->disk_dir[0] != '\0')
        later += TIER_DESCRIPTORS;
    if (settings_are_managed(settings))
        later += ETCD_DESCRIPTORS + (workers + 1) * WIRE_MAX_MEMBERS * PEER_DESCRIPTORS;
    if (settings->memcached_listen.count > 0 && members > 1)
        later += (workers + 1) * members * PEER_DESCRIPTORS;
    if (with_rdma)
        later += RDMA_DESCRIPTORS + workers * RDMA_WORKER_DESCRIPTORS;
    return (struct allowance){process_count_descriptors(), later};
}

static void divide_descriptors(const struct allowance *allowance, struct process_bounds *bounds)
{
    uint64_t limit = process_descriptor_limit();
    uint64_t unused = limit - MIN(limit, allowance->open_descriptors);
    /* Under a very low limit, kvd does without its margin rather than without clients. */
    uint64_t kept = MIN(allowance->later_descriptors, unused - unused / 4);
    uint64_t transient = MIN((unused - kept) / TRANSIENT_SHARE + 1, MOST_TRANSIENT);

    /* Half is for buffers, and half for sockets that are about to close or to displace another. */
    process_keep_descriptors(kept, transient / 2);
    bounds->sockets = MAX(unused - kept, transient + 2) - transient;
    bounds->socket_sessions = MAX(bounds->sockets, transient + 1) - transient;
    if (kept < allowance->later_descriptors)
        log_warning("kvd itself may need %" PRIu64 " open files, which leaves too few for "
                    "clients; " PROCESS_DESCRIPTOR_REMEDY,
                    allowance->open_descriptors + allowance->later_descriptors);
}

void allowance_apply(const struct allowance *allowance, struct server *server,
                     uint32_t max_sessions)
{
    uint64_t mappings = process_mapping_limit();
    uint64_t kept = BASE_MAPPINGS + (uint64_t)server->config.workers * WORKER_MAPPINGS;
    struct process_bounds bounds = {.mappings = mappings - MIN(kept, mappings / 2)};

    divide_descriptors(allowance, &bounds);
    server_set_process_bounds(server, &bounds);
    if (bounds.socket_sessions < max_sessions)
        log_warning("the limit of %" PRIu64 " open files allows %" PRIu64 " clients, which is "
                    "fewer than sessions.max; " PROCESS_DESCRIPTOR_REMEDY,
                    process_descriptor_limit(), bounds.socket_sessions);
    if (bounds.mappings < max_sessions)
        log_warning("vm.max_map_count allows %" PRIu64 " clients on shared memory, which is fewer "
                    "than sessions.max; raise it with sysctl",
                    bounds.mappings);
}
