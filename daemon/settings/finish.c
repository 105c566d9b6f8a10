/* What the settings mean on this machine, and the rules between them. */
#include <grp.h>
#include <stdlib.h>
#include <strings.h>
#include <unistd.h>

#include "daemon/settings/access.h"
#include "daemon/settings/managed.h"
#include "daemon/settings/table.h"
#include "daemon/store/pool.h"
#include "proto/base/text.h"

#define NETWORK_REMEDY                                                                             \
    "set auth.secret_file (`kvctl secret FILE` makes one), or auth.allow_anonymous = true"

enum { GROUP_BUFFER_SIZE = 1 << 20 };

static void name_after_host(char node[WIRE_NAME_SIZE])
{
    if (gethostname(node, WIRE_NAME_SIZE) != 0 || !placement_name_is_valid(node))
        snprintf(node, WIRE_NAME_SIZE, "localhost");
}

static enum status do_without_socket(struct settings *settings, struct error *err)
{
    memcpy(settings->socket, SETTING_NO_SOCKET, sizeof SETTING_NO_SOCKET);
    if (settings->listen.count > 0 || settings->memcached_listen.count > 0 ||
        settings->registry_servers.count > 0)
        return STATUS_OK;
    return REFUSE(settings, socket, err, "with none, no client could reach this node; set listen");
}

static enum status finish_socket(struct settings *settings, struct error *err)
{
    const char *name = settings->socket_group;

    if (strcasecmp(settings->socket, SETTING_NO_SOCKET) == 0)
        return do_without_socket(settings, err);
    if (settings->socket[0] == '\0')
        address_user_socket(settings->socket);
    if (*name == '\0')
        return STATUS_OK;

    struct group group;
    struct group *found = NULL;
    char *buffer = malloc(GROUP_BUFFER_SIZE);
    if (buffer)
        getgrnam_r(name, &group, buffer, GROUP_BUFFER_SIZE, &found);
    free(buffer);
    if (!found)
        return REFUSE(settings, socket_group, err,
                      "there is no group \"%s\"; `getent group` lists them", ESCAPED(name));
    settings->socket_gid = group.gr_gid;
    return STATUS_OK;
}

static enum status check_cpus(struct settings *settings, struct error *err)
{
    size_t present = (size_t)MAX(sysconf(_SC_NPROCESSORS_CONF), 1);

    for (size_t cpu = present; cpu < CPU_SETSIZE; cpu++) {
        if (CPU_ISSET(cpu, &settings->cpus))
            return REFUSE(settings, cpus, err, "there is no CPU %zu; this machine has 0-%zu", cpu,
                          present - 1);
    }
    return STATUS_OK;
}

static enum status add_address(struct socket_addresses *list,
                               const struct sockaddr_storage *address, struct error *err)
{
    for (uint32_t i = 0; i < list->count; i++) {
        if (memcmp(&list->items[i], address, sockaddr_size(address)) == 0)
            return STATUS_OK;
    }
    if (list->count == SETTING_MAX_ADDRESSES)
        return FAIL(err, STATUS_INVALID, "the names stand for more than %d addresses; list fewer",
                    SETTING_MAX_ADDRESSES);
    list->items[list->count++] = *address;
    return STATUS_OK;
}

static enum status resolve_list(struct endpoints *list, struct error *err)
{
    struct resolved resolved;

    for (uint32_t i = 0; i < list->count; i++) {
        if (endpoint_resolve(&list->items[i], &resolved, err))
            return err->status;
        for (uint32_t j = 0; j < resolved.count; j++) {
            if (add_address(&list->resolved, &resolved.addresses[j], err))
                return err->status;
        }
    }
    return STATUS_OK;
}

static enum status resolve_all(struct settings *settings, struct error *err)
{
    if (resolve_list(&settings->listen, err))
        return setting_blame(settings, SETTING_listen, err);
    if (resolve_list(&settings->memcached_listen, err))
        return setting_blame(settings, SETTING_memcached_listen, err);
    if (resolve_list(&settings->metrics_listen, err))
        return setting_blame(settings, SETTING_metrics_listen, err);
    return STATUS_OK;
}

/* The first address that other hosts could reach, as text, or NULL. */
static const char *beyond_loopback(const struct endpoints *list, char out[ENDPOINT_TEXT_SIZE])
{
    for (uint32_t i = 0; i < list->resolved.count; i++) {
        if (!sockaddr_is_loopback(&list->resolved.items[i]))
            return sockaddr_format(out, &list->resolved.items[i]);
    }
    return NULL;
}

static enum status check_exposure(struct settings *settings, struct error *err)
{
    char address[ENDPOINT_TEXT_SIZE];

    if (!settings_allow_network(settings) && beyond_loopback(&settings->listen, address))
        return REFUSE(settings, listen, err, "%s is beyond loopback; " NETWORK_REMEDY, address);
    if (!settings->memcached_allow_anonymous && !settings->auth_allow_anonymous &&
        beyond_loopback(&settings->memcached_listen, address))
        return REFUSE(settings, memcached_listen, err,
                      "%s is beyond loopback, and this protocol has no authentication; listen on "
                      "127.0.0.1, or set memcached.allow_anonymous = true",
                      address);
    return STATUS_OK;
}

static enum status finish_members(struct settings *settings, struct error *err)
{
    struct members *members = &settings->cluster_members;
    char names[ERROR_TEXT_SIZE / 2];

    if (settings->cluster_name[0] == '\0')
        return REFUSE(settings, cluster_name, err, "a cluster needs a name, such as \"default\"");
    if (settings->cluster_node[0] == '\0')
        name_after_host(settings->cluster_node);
    if (members->count == 0)
        return members_add(members, settings->cluster_node, err);
    if (members_find(members, settings->cluster_node) < 0)
        return REFUSE(settings, cluster_members, err,
                      "this node, \"%s\", is not among %s; add it, or set cluster.node",
                      settings->cluster_node, members_format(names, sizeof names, members));
    return STATUS_OK;
}

static enum status check_advertise(struct settings *settings, struct error *err)
{
    for (uint32_t i = 0; i < settings->advertise.count; i++) {
        const char *host = settings->advertise.items[i].host;

        if (settings->listen.count == 0)
            return REFUSE(settings, advertise, err, "this node listens nowhere; set listen too");
        if (host[strspn(host, "0.:")] == '\0')
            return REFUSE(settings, advertise, err,
                          "other hosts cannot dial the wildcard %s; name an address of this host",
                          host);
    }
    return STATUS_OK;
}

static enum status check_cluster(struct settings *settings, struct error *err)
{
    bool alone = settings->cluster_members.count == 1;
    bool published = settings->registry_servers.count > 0;

    if (!alone && !published)
        return REFUSE(settings, cluster_members, err,
                      "clients find several members through memcached; set registry.servers");
    if (published && settings->rdma_enable != RDMA_ENABLE_AUTO)
        return settings_check_published(settings, settings->rdma_enable == RDMA_ENABLE_TRUE, err);
    return STATUS_OK;
}

enum status settings_check_published(const struct settings *settings, bool with_rdma,
                                     struct error *err)
{
    if (with_rdma && !settings_allow_network(settings))
        return REFUSE(settings, registry_servers, err,
                      "a published RDMA device is open beyond loopback; set rdma.enable = false, "
                      "or " NETWORK_REMEDY);
    if (!with_rdma && settings->listen.count == 0)
        return REFUSE(settings, registry_servers, err,
                      "this node has no RDMA device and no address to publish; set listen");
    return STATUS_OK;
}

static enum status check_memory(struct settings *settings, struct error *err)
{
    uint32_t workers = settings->workers == SETTING_AUTO ? 1 : (uint32_t)settings->workers;

    if (pool_check_size(settings->memory, workers, err))
        return setting_blame(settings, SETTING_memory, err);
    return STATUS_OK;
}

static enum status check_disk(struct settings *settings, struct error *err)
{
    enum { LEAST_DISK_MIB = 16 };

    if (settings->disk_dir[0] == '\0' && settings->disk_size > 0)
        return REFUSE(settings, disk_size, err, "the disk tier has no directory; set disk.dir too");
    if (settings->disk_dir[0] == '\0')
        return STATUS_OK;
    if (settings->when_full != WHEN_FULL_EVICT)
        return REFUSE(settings, disk_dir, err,
                      "the disk tier is for caches; set when_full = \"evict\"");
    if (settings->disk_size >> 20 < LEAST_DISK_MIB)
        return REFUSE(settings, disk_dir, err,
                      "the disk tier needs a size; set disk.size to %dM or more", LEAST_DISK_MIB);
    if (strcmp(settings->disk_dir, settings->storage_dir) == 0)
        return REFUSE(settings, disk_dir, err, "this is storage.dir too; name another directory");
    return STATUS_OK;
}

enum status settings_finish(struct settings *settings, struct error *err)
{
    static enum status (*const steps[])(struct settings *, struct error *) = {
        finish_socket,  check_cpus,     check_memory,    access_finish, resolve_all, check_exposure,
        finish_members, managed_finish, check_advertise, check_cluster, check_disk,
    };

    for (size_t i = 0; i < COUNT_OF(steps); i++) {
        if (steps[i](settings, err))
            return err->status;
    }
    return STATUS_OK;
}
