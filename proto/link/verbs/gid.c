#include "proto/link/verbs/gid.h"

#include <arpa/inet.h>
#include <errno.h>
#include <stdlib.h>

#include "proto/base/bytes.h"

/* The kernel takes a buffer's size in 16 bits, and fills it with the entries in use alone. */
enum { MAX_ENTRIES = UINT16_MAX / sizeof(struct ibv_gid_entry), IPV4_AT = 12 };

/* In order of weight. */
enum merit { ROUTABLE = 1, IPV4 = 2, WISHED_VERSION = 4, WISHED_ADDRESS = 8 };

static struct in6_addr as_ipv6(const uint8_t gid[16])
{
    struct in6_addr address;

    memcpy(&address, gid, sizeof address);
    return address;
}

struct sockaddr_storage gid_to_address(const uint8_t gid[16])
{
    struct sockaddr_storage storage = {0};
    struct sockaddr_in6 six = {.sin6_family = AF_INET6, .sin6_addr = as_ipv6(gid)};
    struct sockaddr_in four = {.sin_family = AF_INET};

    memcpy(&four.sin_addr, gid + IPV4_AT, sizeof four.sin_addr);
    if (IN6_IS_ADDR_V4MAPPED(&six.sin6_addr))
        memcpy(&storage, &four, sizeof four);
    else
        memcpy(&storage, &six, sizeof six);
    return storage;
}

bool gid_from_address(const struct sockaddr *address, uint8_t gid[16])
{
    static const uint8_t mapped[IPV4_AT] = {[10] = 0xff, 0xff};
    const uint8_t *bytes = (const uint8_t *)address;

    if (!address || (address->sa_family != AF_INET && address->sa_family != AF_INET6))
        return false;
    if (address->sa_family == AF_INET6) {
        memcpy(gid, bytes + offsetof(struct sockaddr_in6, sin6_addr), sizeof(struct in6_addr));
    } else {
        memcpy(gid, mapped, sizeof mapped);
        memcpy(gid + IPV4_AT, bytes + offsetof(struct sockaddr_in, sin_addr), sizeof(in_addr_t));
    }
    return true;
}

char *gid_format(char out[DEVICE_TEXT_SIZE], const uint8_t gid[16])
{
    inet_ntop(AF_INET6, gid, out, DEVICE_TEXT_SIZE);
    return out;
}

static bool is_address(const struct in6_addr *gid, const struct sockaddr_storage *address)
{
    uint8_t wished[sizeof *gid];

    return gid_from_address((const struct sockaddr *)address, wished) &&
           memcmp(gid, wished, sizeof wished) == 0;
}

static int merit_of(const struct ibv_gid_entry *entry, const struct port_wish *wish)
{
    struct in6_addr gid = as_ipv6(entry->gid.raw);

    if (entry->gid_type == IBV_GID_TYPE_IB)
        return 0;
    return (wish->address && is_address(&gid, wish->address) ? WISHED_ADDRESS : 0) |
           ((entry->gid_type == IBV_GID_TYPE_ROCE_V1) == wish->roce_v1 ? WISHED_VERSION : 0) |
           (IN6_IS_ADDR_V4MAPPED(&gid) ? IPV4 : 0) | (IN6_IS_ADDR_LINKLOCAL(&gid) ? 0 : ROUTABLE);
}

static const char *reason_for(const struct port *port, const struct port_wish *wish, int merit)
{
    if (wish->has_gid_index)
        return "the entry that rdma.gid_index names";
    if (!port->ethernet)
        return "the port's first entry; InfiniBand addresses by LID";
    if (port->place.gid_type == IBV_GID_TYPE_ROCE_V1)
        return "a RoCE v1 entry, which cannot cross a router; there is no fitting v2 entry";
    if (merit & WISHED_ADDRESS)
        return "the RoCE v2 entry for the address";
    if (merit & IPV4)
        return "the first RoCE v2 entry with an IPv4 address";
    if (merit & ROUTABLE)
        return "the first RoCE v2 entry with a routable IPv6 address";
    return "a link-local RoCE v2 entry; the interface has no other address";
}

static enum status none_fits(const struct port *port, const struct port_wish *wish,
                             struct error *err)
{
    if (wish->has_gid_index)
        return FAIL(err, STATUS_UNAVAILABLE,
                    "%s port %u has no GID at index %u; leave rdma.gid_index out, or pick one that "
                    "`ibv_devinfo -v` lists",
                    port_device(port), port->number, wish->gid_index);
    return FAIL(err, STATUS_UNAVAILABLE,
                "%s port %u has no GID; give its interface an address with `ip address add`",
                port_device(port), port->number);
}

enum status gid_choose(struct port *port, uint32_t table_size, const struct port_wish *wish,
                       struct error *err)
{
    size_t capacity = MIN(MAX(table_size, 1U), (uint32_t)MAX_ENTRIES);
    struct ibv_gid_entry *table = calloc(capacity, sizeof *table);
    int best = -1;

    if (!table)
        return FAIL(err, STATUS_NO_MEMORY, "out of memory for a GID table");
    ssize_t count = ibv_query_gid_table(port->context, table, capacity, 0);

    for (ssize_t i = 0; i < count; i++) {
        const struct ibv_gid_entry *entry = &table[i];
        int merit = merit_of(entry, wish);

        if (entry->port_num != port->number || merit <= best ||
            (wish->has_gid_index && entry->gid_index != wish->gid_index))
            continue;
        best = merit;
        memcpy(port->place.gid, entry->gid.raw, sizeof port->place.gid);
        port->place.gid_type = (uint8_t)entry->gid_type;
        port->gid_index = entry->gid_index;
        port->interface = entry->ndev_ifindex;
        port->gid_is_address = merit & WISHED_ADDRESS;
        port->gid_reason = reason_for(port, wish, merit);
    }
    free(table);
    if (count < 0) {
        errno = (int)-count;
        return verbs_fail(err, "read the GID table");
    }
    return best < 0 ? none_fits(port, wish, err) : STATUS_OK;
}

uint32_t gid_list(const struct port *port, uint8_t (*gids)[16], uint32_t most)
{
    struct ibv_gid_entry *table = calloc(MAX_ENTRIES, sizeof *table);
    ssize_t entries = table ? ibv_query_gid_table(port->context, table, MAX_ENTRIES, 0) : 0;
    uint32_t count = 0;

    for (ssize_t i = 0; i < entries && count < most; i++) {
        bool skip = table[i].port_num != port->number;

        for (uint32_t earlier = 0; earlier < count; earlier++)
            skip |= memcmp(gids[earlier], table[i].gid.raw, sizeof *gids) == 0;
        if (!skip)
            memcpy(gids[count++], table[i].gid.raw, sizeof *gids);
    }
    free(table);
    return count;
}
