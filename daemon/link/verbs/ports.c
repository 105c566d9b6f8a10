#include "daemon/link/verbs/ports.h"

#include <stdio.h>
#include <stdlib.h>

#include "daemon/link/verbs/nic.h"
#include "proto/memory/pcie.h"

/* Each port that a session uses may need reply queues for all workers, and a staging buffer. */
enum { MEMLOCK_A_PORT = 4 << 20 };

enum status ports_get(struct server_link *server_link, const char *device, uint8_t number,
                      struct server_port **out, struct error *err)
{
    for (uint32_t i = 0; i < server_link->port_count; i++) {
        *out = server_link->ports[i];
        if ((*out)->number == number && strcmp((*out)->device, device) == 0)
            return STATUS_OK;
    }
    if (server_link->port_count == DEVICE_MAX_PORTS)
        return FAIL(err, STATUS_LIMIT, "kvd uses at most %d RDMA ports; list those in rdma.device",
                    DEVICE_MAX_PORTS);

    struct server_port *port = aligned_alloc(CACHE_LINE, sizeof *port);
    if (!port)
        return FAIL(err, STATUS_NO_MEMORY, "out of memory for an RDMA port");
    struct pcie_place place = pcie_find_nic(PCIE_SYSFS, device);
    struct gpu *gpu = server_link->server->device_memory.gpu;
    *port = (struct server_port){.number = number,
                                 .index = (uint8_t)server_link->port_count,
                                 .gpu_distance = pcie_distance_to_gpu(&place, gpu)};
    snprintf(port->device, sizeof port->device, "%s", device);
    if (bulk_thread_start(&port->bulk, place.numa_node, err) != STATUS_OK) {
        free(port);
        return err->status;
    }
    server_link->ports[server_link->port_count++] = port;
    server_link->ports_changed = true;
    *out = port;
    return STATUS_OK;
}

/*
 * Returns whether the port may be offered. If `listen` names particular addresses, an Ethernet port
 * that has none of them is not, since that would open the node to another network.
 */
static bool inspect(struct server_port *entry, const struct nic *nic, struct port *port)
{
    const struct server_link *server_link = nic->server_link;
    const struct socket_addresses *listen = &server_link->settings->listen.resolved;
    struct port_wish wish = server_link->wish;
    bool anywhere = listen->count == 0 || wish.device || wish.has_gid_index;
    struct error err;

    for (uint32_t i = 0; i < listen->count; i++) {
        entry->local = listen->items[i];
        wish.address = &entry->local;
        anywhere |= sockaddr_is_wildcard(wish.address);
        if (port_inspect(nic->context, entry->number, &wish, port, &err) == STATUS_OK &&
            port->gid_is_address)
            return true;
    }
    entry->local.ss_family = AF_UNSPEC;
    return port_inspect(nic->context, entry->number, &server_link->wish, port, &err) == STATUS_OK &&
           (anywhere || !port->ethernet);
}

bool ports_refresh(struct server_link *server_link)
{
    bool whole = true;

    for (uint32_t i = 0; i < server_link->port_count; i++) {
        struct server_port *entry = server_link->ports[i];
        struct port port = {0};
        struct nic *nic;
        struct error err;
        bool opened =
            nic_get(server_link, entry->device, entry->number, 0, &nic, &err) == STATUS_OK;

        whole &= opened || !entry->has_opened;
        entry->has_opened |= opened;
        entry->offered = opened && inspect(entry, nic, &port);
        entry->place = port.place;
        entry->gid_reason = port.gid_reason;
    }
    return whole;
}

static void mark_near_gpu(const struct server_link *server_link, struct offered_ports *offered)
{
    uint32_t distances[VERBS_MOST_OFFERED];

    for (uint32_t i = 0; i < offered->count; i++)
        distances[i] = server_link->ports[offered->items[i].index]->gpu_distance;
    EACH_BIT (i, pcie_choose(distances, (1U << offered->count) - 1,
                             (enum gpu_direct)server_link->settings->gpu_direct))
        offered->items[i].near_gpu = true;
}

void ports_offer(struct server_link *server_link, const struct offered_port *met,
                 struct offered_ports *offered)
{
    size_t most = MIN(device_memlock_limit() / MEMLOCK_A_PORT, (size_t)VERBS_MOST_OFFERED);

    *offered = (struct offered_ports){.met_on = met->index, .count = 1, .items = {*met}};
    for (uint8_t i = 0; i < server_link->port_count && offered->count < most; i++) {
        const struct server_port *port = server_link->ports[i];
        struct nic *nic;
        struct error err;

        if (i != met->index && port->offered &&
            nic_get(server_link, port->device, port->number, 0, &nic, &err) == STATUS_OK)
            offered->items[offered->count++] = (struct offered_port){
                .index = i,
                .place = port->place,
                .fabric = nic_fabric(nic, met->fabric.traffic_class, met->fabric.service_level)};
    }
    mark_near_gpu(server_link, offered);
}

/* Under a memlock limit, reply queues on more ports would take what sessions need. */
uint8_t ports_take_turn(struct server_link *server_link, uint8_t met)
{
    for (uint32_t i = 0; i < server_link->port_count && device_memlock_limit() == SIZE_MAX; i++) {
        const struct server_port *port =
            server_link->ports[server_link->next_port++ % server_link->port_count];
        if (port->offered)
            return port->index;
    }
    return met;
}

void ports_close(struct server_link *server_link)
{
    for (uint32_t i = 0; i < server_link->port_count; i++) {
        bulk_thread_stop(&server_link->ports[i]->bulk);
        free(server_link->ports[i]);
    }
}
