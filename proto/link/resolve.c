/* The part of address.h that deals in the kernel's addresses, and not in text. */
#include "proto/link/address.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum status endpoint_resolve(const struct endpoint *endpoint, struct resolved *resolved,
                             struct error *err)
{
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    struct addrinfo *found;
    char port[8];

    snprintf(port, sizeof port, "%u", endpoint->port);
    int code = getaddrinfo(endpoint->host, port, &hints, &found);
    if (code != 0)
        return FAIL(err, STATUS_UNAVAILABLE, "cannot resolve %s: %s; check the host's name",
                    endpoint->host, gai_strerror(code));

    memset(resolved, 0, sizeof *resolved);
    for (struct addrinfo *at = found; at && resolved->count < ENDPOINT_MAX_RESOLVED;
         at = at->ai_next) {
        bool repeated = false;
        for (uint32_t i = 0; i < resolved->count; i++)
            repeated |= memcmp(&resolved->addresses[i], at->ai_addr, at->ai_addrlen) == 0;
        if (!repeated)
            memcpy(&resolved->addresses[resolved->count++], at->ai_addr, at->ai_addrlen);
    }
    freeaddrinfo(found);
    return STATUS_OK;
}

bool endpoint_source(const struct endpoint *endpoint, struct sockaddr_storage *source)
{
    struct resolved resolved = {0};
    struct error ignored;
    bool found = false;

    endpoint_resolve(endpoint, &resolved, &ignored);
    for (uint32_t i = 0; i < resolved.count && !found; i++) {
        const struct sockaddr_storage *peer = &resolved.addresses[i];
        int fd = socket(peer->ss_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
        socklen_t size = sizeof *source;

        if (fd < 0)
            continue;
        found = connect(fd, (const struct sockaddr *)peer, sockaddr_size(peer)) == 0 &&
                getsockname(fd, (struct sockaddr *)source, &size) == 0;
        close(fd);
    }
    return found;
}

socklen_t sockaddr_size(const struct sockaddr_storage *address)
{
    return address->ss_family == AF_INET ? sizeof(struct sockaddr_in) : sizeof(struct sockaddr_in6);
}

/* The IPv4 address in host order, whether plain or mapped into IPv6. */
static bool as_ipv4(const struct sockaddr_storage *address, uint32_t *ip)
{
    const struct in6_addr *six = &((const struct sockaddr_in6 *)address)->sin6_addr;

    if (address->ss_family == AF_INET)
        *ip = ntohl(((const struct sockaddr_in *)address)->sin_addr.s_addr);
    else if (IN6_IS_ADDR_V4MAPPED(six))
        *ip = ntohl(six->s6_addr32[3]);
    else
        return false;
    return true;
}

bool sockaddr_is_loopback(const struct sockaddr_storage *address)
{
    uint32_t ip;

    if (as_ipv4(address, &ip))
        return ip >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
    return IN6_IS_ADDR_LOOPBACK(&((const struct sockaddr_in6 *)address)->sin6_addr);
}

bool sockaddr_is_wildcard(const struct sockaddr_storage *address)
{
    uint32_t ip;

    if (as_ipv4(address, &ip))
        return ip == INADDR_ANY;
    return IN6_IS_ADDR_UNSPECIFIED(&((const struct sockaddr_in6 *)address)->sin6_addr);
}

char *sockaddr_format(char out[ENDPOINT_TEXT_SIZE], const struct sockaddr_storage *address)
{
    /* The port lies at the same place in both families. */
    struct endpoint endpoint = {"?", ntohs(((const struct sockaddr_in *)address)->sin_port)};

    getnameinfo((const struct sockaddr *)address, sockaddr_size(address), endpoint.host,
                sizeof endpoint.host, NULL, 0, NI_NUMERICHOST);
    return endpoint_format(out, &endpoint);
}
