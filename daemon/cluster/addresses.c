#include "daemon/cluster/addresses.h"

#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>

#include "daemon/base/log.h"

_Static_assert((int)SETTING_MAX_ENDPOINTS <= REGISTRY_MAX_ADDRESSES, "a record holds `advertise`");

enum rank { RANK_NAMED, RANK_PREFERRED, RANK_OTHER, RANK_NAMED_LOOPBACK, RANK_LOOPBACK, RANK_NONE };

static bool have_wildcard(const struct socket_addresses *bound)
{
    for (uint32_t i = 0; i < bound->count; i++)
        if (sockaddr_is_wildcard(&bound->items[i]))
            return true;
    return false;
}

static bool host_of(const struct sockaddr_storage *address, char host[HOST_SIZE])
{
    return getnameinfo((const struct sockaddr *)address, sockaddr_size(address), host, HOST_SIZE,
                       NULL, 0, NI_NUMERICHOST) == 0;
}

static void add(struct node_record *record, const struct sockaddr_storage *host,
                const struct sockaddr_storage *bound)
{
    /* The port lies at the same place in both families. */
    struct endpoint endpoint = {.port = ntohs(((const struct sockaddr_in *)bound)->sin_port)};

    if (record->address_count == REGISTRY_MAX_ADDRESSES || !host_of(host, endpoint.host))
        return;
    for (uint32_t i = 0; i < record->address_count; i++)
        if (record->addresses[i].port == endpoint.port &&
            strcmp(record->addresses[i].host, endpoint.host) == 0)
            return;
    record->addresses[record->address_count++] = endpoint;
}

static enum rank rank_of(const struct sockaddr_storage *address,
                         const struct sockaddr_storage *preferred)
{
    char host[HOST_SIZE];
    char preferred_host[HOST_SIZE];

    if (sockaddr_is_loopback(address))
        return RANK_LOOPBACK;
    /* Another host cannot dial it without naming an interface of its own. */
    if (address->ss_family == AF_INET6 &&
        IN6_IS_ADDR_LINKLOCAL(&((const struct sockaddr_in6 *)address)->sin6_addr))
        return RANK_NONE;
    bool same = preferred->ss_family == address->ss_family && host_of(address, host) &&
                host_of(preferred, preferred_host) && strcmp(host, preferred_host) == 0;
    return same ? RANK_PREFERRED : RANK_OTHER;
}

static void add_interfaces(struct node_record *record, const struct sockaddr_storage *wildcard,
                           const struct ifaddrs *interfaces,
                           const struct sockaddr_storage *preferred, enum rank rank)
{
    for (const struct ifaddrs *at = interfaces; at; at = at->ifa_next) {
        struct sockaddr_storage address = {0};

        if (!at->ifa_addr || at->ifa_addr->sa_family != wildcard->ss_family ||
            !(at->ifa_flags & IFF_UP) || !(at->ifa_flags & IFF_RUNNING))
            continue;
        memcpy(&address, at->ifa_addr, sockaddr_size(wildcard));
        if (rank_of(&address, preferred) == rank)
            add(record, &address, wildcard);
    }
}

void addresses_expand(const struct socket_addresses *bound, const struct ifaddrs *interfaces,
                      const struct sockaddr_storage *preferred, struct node_record *record)
{
    record->address_count = 0;
    for (enum rank rank = RANK_NAMED; rank < RANK_NONE; rank++) {
        if (rank == RANK_LOOPBACK && record->address_count > 0)
            break;
        for (uint32_t i = 0; i < bound->count; i++) {
            const struct sockaddr_storage *address = &bound->items[i];

            if (sockaddr_is_wildcard(address))
                add_interfaces(record, address, interfaces, preferred, rank);
            else if (rank == (sockaddr_is_loopback(address) ? RANK_NAMED_LOOPBACK : RANK_NAMED))
                add(record, address, address);
        }
    }
}

void addresses_find(const struct settings *settings, const struct socket_addresses *bound,
                    const struct endpoint *server, struct sockaddr_storage *preferred,
                    struct node_record *record)
{
    struct ifaddrs *interfaces = NULL;

    if (settings->advertise.count > 0) {
        record->address_count = settings->advertise.count;
        memcpy(record->addresses, settings->advertise.items, sizeof settings->advertise.items);
        return;
    }
    if (have_wildcard(bound)) {
        if (getifaddrs(&interfaces) != 0) {
            log_warning("cannot list this host's addresses: %m; allow AF_NETLINK, or name an "
                        "address in listen");
            interfaces = NULL;
        }
        if (preferred->ss_family == AF_UNSPEC)
            endpoint_source(server, preferred);
    }
    addresses_expand(bound, interfaces, preferred, record);
    if (interfaces)
        freeifaddrs(interfaces);
}
