/* Addresses as users type them. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/socket.h>

#include "proto/base/error.h"
#include "proto/base/limits.h"

enum transport {
    TRANSPORT_ANY,
    TRANSPORT_SHM,
    TRANSPORT_RDMA,
    TRANSPORT_TCP,
    TRANSPORT_LOCAL,
    TRANSPORT_TLS
};

const char *transport_name(enum transport transport);

enum { HOST_SIZE = 256, ADDRESS_MAX_REGISTRIES = 8, ENDPOINT_MAX_RESOLVED = 8 };
enum { ADDRESS_MAX_HOSTS = 64 };
enum { ENDPOINT_TEXT_SIZE = HOST_SIZE + 8, REGISTRY_DEFAULT_PORT = 11211 };

#define ADDRESS_SERVICE_SOCKET "/run/kvd/kvd.sock"

struct endpoint {
    char host[HOST_SIZE];
    uint16_t port;
};

enum { QP_BYTES_MOST = 1024 };

/* How queue pairs are reached, in the verbs link's own encoding. */
struct qp_bytes {
    uint16_t size; /* 0 without RDMA */
    uint8_t data[QP_BYTES_MOST];
};

struct address {
    enum transport transport; /* TRANSPORT_ANY: RDMA where both ends have it, else TCP */
    char path[WIRE_ADDRESS_SIZE];
    uint32_t host_count;           /* 0 for a socket's path or a registry */
    struct endpoint endpoint;      /* the first host */
    char hosts[WIRE_ADDRESS_SIZE]; /* all of them, as typed; see address_host() */
    char cluster[WIRE_NAME_SIZE];  /* not empty for registry:// alone */
    uint32_t registry_count;
    struct endpoint registries[ADDRESS_MAX_REGISTRIES];
};

enum status address_parse(const char *text, struct address *address, struct error *err);

/* One of the hosts that an address lists. The index is below host_count. */
struct endpoint address_host(const struct address *address, uint32_t index);

/* The socket of a kvd that this user starts with no settings. */
void address_user_socket(char path[WIRE_ADDRESS_SIZE]);

/* Whether anything listens on a Unix socket. */
bool address_is_listening(const char *path);

/* The address that a client uses when given none. The result may point into buffer. */
const char *address_default(char buffer[WIRE_ADDRESS_SIZE]);

/* HOST, HOST:PORT, [IPV6]:PORT or a bare IPv6 address. A default_port of 0 demands a port. */
enum status endpoint_parse(const char *text, uint16_t default_port, struct endpoint *endpoint,
                           struct error *err);
bool endpoint_equal(const struct endpoint *a, const struct endpoint *b);
char *endpoint_format(char out[ENDPOINT_TEXT_SIZE], const struct endpoint *endpoint);

struct resolved {
    uint32_t count;
    struct sockaddr_storage addresses[ENDPOINT_MAX_RESOLVED];
};

/* May block for as long as the resolver takes. */
enum status endpoint_resolve(const struct endpoint *endpoint, struct resolved *resolved,
                             struct error *err);

/* Our own address on the route to an endpoint, or false. Resolves, and sends it nothing. */
bool endpoint_source(const struct endpoint *endpoint, struct sockaddr_storage *source);

socklen_t sockaddr_size(const struct sockaddr_storage *address);
bool sockaddr_is_loopback(const struct sockaddr_storage *address);
bool sockaddr_is_wildcard(const struct sockaddr_storage *address);
char *sockaddr_format(char out[ENDPOINT_TEXT_SIZE], const struct sockaddr_storage *address);
