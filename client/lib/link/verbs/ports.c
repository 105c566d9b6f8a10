#include "client/lib/link/verbs/ports_private.h"

#include <ifaddrs.h>
#include <netdb.h>

#include "proto/link/verbs/gid.h"

enum { IPV4_MAPPED_BITS = 96 };

static uint8_t prefix_bits_of(const struct ifaddrs *addresses, const uint8_t gid[16])
{
    uint8_t bytes[16];

    for (const struct ifaddrs *at = addresses; at; at = at->ifa_next) {
        if (!gid_from_address(at->ifa_addr, bytes) || memcmp(bytes, gid, sizeof bytes) != 0 ||
            !gid_from_address(at->ifa_netmask, bytes))
            continue;
        bool four = at->ifa_addr->sa_family == AF_INET;
        int bits = four ? IPV4_MAPPED_BITS : 0;
        for (size_t i = four ? IPV4_MAPPED_BITS / 8 : 0; i < sizeof bytes; i++)
            bits += __builtin_popcount(bytes[i]);
        return (uint8_t)bits;
    }
    return 0;
}

static enum status read_local(struct local_port *local, struct error *problem)
{
    struct ifaddrs *addresses;
    struct port port;

    local->changes = local->device->port_changes;
    enum status status =
        port_inspect(local->device->context, local->number, &(struct port_wish){0}, &port, problem);
    local->usable = status == STATUS_OK;
    local->ethernet = port.ethernet;
    local->gid_count =
        local->usable ? gid_list(&port, local->gids, port.ethernet ? PAIRS_MOST_ADDRESSES : 1) : 0;
    if (local->ethernet && getifaddrs(&addresses) == 0) {
        for (uint32_t i = 0; i < local->gid_count; i++)
            local->prefix_bits[i] = prefix_bits_of(addresses, local->gids[i]);
        freeifaddrs(addresses);
    }
    return status;
}

static void add_local(struct pairs *pairs, struct host_device *device, uint8_t number,
                      struct error *problem)
{
    struct local_port *local = &pairs->locals[pairs->local_count++];

    host_device_retain(device);
    *local = (struct local_port){.device = device, .number = number};
    read_local(local, problem);
}

enum status local_ports_survey(struct pairs *pairs, const char *devices, struct error *problem,
                               struct error *err)
{
    struct device_names names;

    if (!secret_random(&pairs->seed, sizeof pairs->seed))
        return FAIL(err, STATUS_SYSTEM, "the kernel gives no random bytes: %m");
    if (port_list_devices(devices, &names, err) != STATUS_OK)
        return err->status;
    for (uint32_t i = 0; i < names.count && pairs->local_count < PAIRS_MOST_LOCAL; i++) {
        struct ibv_device_attr attr = {0};
        struct host_device *device;

        if (host_device_open(names.items[i], &device, problem) != STATUS_OK)
            continue;
        ibv_query_device(device->context, &attr);
        for (unsigned n = 1; n <= attr.phys_port_cnt && pairs->local_count < PAIRS_MOST_LOCAL; n++)
            add_local(pairs, device, (uint8_t)n, problem);
        host_device_release(device);
    }
    return STATUS_OK;
}

void local_ports_release(struct pairs *pairs)
{
    while (pairs->local_count > 0)
        host_device_release(pairs->locals[--pairs->local_count].device);
}

void local_ports_hand_over(struct pairs *from, struct pairs *to)
{
    memcpy(to->locals, from->locals, sizeof to->locals);
    to->local_count = from->local_count;
    to->seed = from->seed;
    from->local_count = 0;
}

uint8_t local_ports_include(struct pairs *pairs, struct host_device *device, uint8_t number)
{
    struct error ignored;

    for (uint32_t i = 0; i < pairs->local_count; i++) {
        if (pairs->locals[i].device == device && pairs->locals[i].number == number)
            return (uint8_t)i;
    }
    if (pairs->local_count == PAIRS_MOST_LOCAL)
        host_device_release(pairs->locals[--pairs->local_count].device);
    add_local(pairs, device, number, &ignored);
    return (uint8_t)(pairs->local_count - 1);
}

bool local_ports_refresh(struct pairs *pairs)
{
    struct error ignored;
    bool changed = false;

    for (struct local_port *at = pairs->locals; at < pairs->locals + pairs->local_count; at++) {
        bool failed = at->device->failed;

        if (failed ? !at->usable : at->changes == at->device->port_changes)
            continue;
        changed = true;
        at->usable = !failed && read_local(at, &ignored) == STATUS_OK;
    }
    return changed;
}

static void find_source(struct remote_port *remote)
{
    struct sockaddr_storage peer = gid_to_address(remote->offered.place.gid);
    struct sockaddr_storage source;
    struct endpoint endpoint = {.port = WIRE_DEFAULT_PORT};

    if (remote->offered.place.gid_type != IBV_GID_TYPE_IB &&
        getnameinfo((struct sockaddr *)&peer, sockaddr_size(&peer), endpoint.host,
                    sizeof endpoint.host, NULL, 0, NI_NUMERICHOST) == 0 &&
        endpoint_source(&endpoint, &source))
        gid_from_address((struct sockaddr *)&source, remote->source);
}

void remote_ports_take(struct pairs *pairs, const struct offered_ports *offered)
{
    pairs->remote_mask = 0;
    for (const struct offered_port *at = offered->items; at < offered->items + offered->count;
         at++) {
        pairs->remote_mask |= 1U << at->index;
        pairs->remotes[at->index] = (struct remote_port){.offered = *at};
        find_source(&pairs->remotes[at->index]);
    }
}

enum status port_pair_begin(struct port_pair *ports, struct host_device *device, uint8_t number,
                            const struct sockaddr_storage *local, struct error *err)
{
    ports->device = device;
    return port_inspect(device->context, number, &(struct port_wish){.address = local},
                        &ports->port, err);
}

enum status port_pair_finish(struct port_pair *ports, const struct place *server,
                             const struct fabric *fabric, struct error *err)
{
    struct port *port = &ports->port;
    struct sockaddr_storage local = gid_to_address(port->place.gid);
    struct port_wish wish = {.address = &local,
                             .roce_v1 = server->gid_type == IBV_GID_TYPE_ROCE_V1};
    uint16_t pkey = fabric->pkey;
    uint16_t index;

    if (server->gid_type != port->place.gid_type &&
        port_inspect(port->context, port->number, &wish, port, err) != STATUS_OK)
        return err->status;
    if (server->gid_type != port->place.gid_type)
        return FAIL(err, STATUS_UNSUPPORTED,
                    "the server's GID is of a kind that %s lacks; choose another with its "
                    "rdma.gid_index",
                    port_device(port));
    if (port_find_pkey(port, &pkey, &index, err) != STATUS_OK)
        return err->status;
    ports->server = *server;
    ports->path = port_path(port, server, fabric, index);
    return STATUS_OK;
}

enum status port_pair_resolve(struct port_pair *ports, const struct pairs *pairs,
                              struct pair_index index, struct error *err)
{
    const struct local_port *local = &pairs->locals[index.local];
    const struct offered_port *remote = &pairs->remotes[index.remote].offered;
    struct sockaddr_storage source =
        gid_to_address(local->gids[pairs->of[index.local][index.remote].gid]);

    ports->index = index;
    if (port_pair_begin(ports, local->device, local->number, &source, err) != STATUS_OK)
        return err->status;
    return port_pair_finish(ports, &remote->place, &remote->fabric, err);
}
