#include "proto/link/address.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "proto/base/text.h"
#include "proto/placement/placement.h"

#define FORMS                                                                                      \
    "a socket's path, rdma://HOST[:PORT], tcp://HOST[:PORT], tls://HOST[:PORT], "                  \
    "HOST[:PORT] or registry://HOST[:PORT]/CLUSTER"

const char *transport_name(enum transport transport)
{
    static const char *const names[] = {"any", "shm", "rdma", "tcp", "local", "tls"};

    return names[transport];
}

static bool parse_transport(const char *name, enum transport *transport)
{
    static const enum transport named[] = {TRANSPORT_RDMA, TRANSPORT_TCP, TRANSPORT_TLS};

    for (size_t i = 0; i < COUNT_OF(named); i++) {
        *transport = named[i];
        if (strcasecmp(name, transport_name(named[i])) == 0)
            return true;
    }
    return false;
}

static bool parse_port(const char *text, uint16_t *port)
{
    size_t digits = strspn(text, "0123456789");
    unsigned long n = strtoul(text, NULL, 10);

    *port = (uint16_t)n;
    return digits > 0 && text[digits] == '\0' && n >= 1 && n <= UINT16_MAX;
}

enum status endpoint_parse(const char *text, uint16_t default_port, struct endpoint *endpoint,
                           struct error *err)
{
    static const char allowed[] =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789.-_:%";
    const char *host = text;
    const char *colon = strchr(text, ':');
    size_t size = strlen(text);

    if (text[0] == '[') {
        const char *close = strchr(++host, ']');
        if (!close || (close[1] != '\0' && close[1] != ':'))
            return FAIL(err, STATUS_INVALID, "\"%s\" is not an address; write IPv6 as [::1]:PORT",
                        ESCAPED(text));
        size = (size_t)(close - host);
        colon = close[1] ? close + 1 : NULL;
    } else if (colon && strchr(colon + 1, ':')) {
        colon = NULL;
    } else if (colon) {
        size = (size_t)(colon - text);
    }

    if (size == 0 || size >= HOST_SIZE || strspn(host, allowed) < size)
        return FAIL(err, STATUS_INVALID,
                    "\"%s\" does not name a host; write HOST:PORT, such as 127.0.0.1:%d",
                    ESCAPED(text), default_port ? default_port : WIRE_DEFAULT_PORT);
    memcpy(endpoint->host, host, size);
    endpoint->host[size] = '\0';
    endpoint->port = default_port;
    if (colon ? !parse_port(colon + 1, &endpoint->port) : default_port == 0)
        return FAIL(err, STATUS_INVALID, "\"%s\" needs a port from 1 to 65535; write HOST:PORT",
                    ESCAPED(text));
    return STATUS_OK;
}

bool endpoint_equal(const struct endpoint *a, const struct endpoint *b)
{
    return a->port == b->port && strcmp(a->host, b->host) == 0;
}

char *endpoint_format(char out[ENDPOINT_TEXT_SIZE], const struct endpoint *endpoint)
{
    snprintf(out, ENDPOINT_TEXT_SIZE, strchr(endpoint->host, ':') ? "[%s]:%u" : "%s:%u",
             endpoint->host, endpoint->port);
    return out;
}

/* HOST[:PORT][,HOST[:PORT]].../CLUSTER[?transport=NAME], which it cuts into parts. */
static enum status parse_registry(char *text, struct address *address, struct error *err)
{
    char *query = text;
    char *cluster = strsep(&query, "?");
    char *servers = strsep(&cluster, "/");

    if (!cluster || !placement_name_is_valid(cluster))
        return FAIL(err, STATUS_INVALID,
                    "a registry address ends with the cluster's name, as in "
                    "registry://HOST[:PORT]/default");
    snprintf(address->cluster, sizeof address->cluster, "%s", cluster);

    size_t name_size = strlen("transport=");
    if (query && (strncasecmp(query, "transport=", name_size) != 0 ||
                  !parse_transport(query + name_size, &address->transport)))
        return FAIL(err, STATUS_INVALID,
                    "\"?%s\" is unknown; use ?transport=rdma, ?transport=tcp or ?transport=tls",
                    ESCAPED(query));

    while (servers) {
        if (address->registry_count == ADDRESS_MAX_REGISTRIES)
            return FAIL(err, STATUS_INVALID, "name at most %d registry servers",
                        ADDRESS_MAX_REGISTRIES);
        enum status status = endpoint_parse(strsep(&servers, ","), REGISTRY_DEFAULT_PORT,
                                            &address->registries[address->registry_count++], err);
        if (status != STATUS_OK)
            return status;
    }
    return STATUS_OK;
}

/* HOST[:PORT][,HOST[:PORT]]..., which it cuts into parts. */
static enum status parse_hosts(char *text, struct address *address, struct error *err)
{
    struct endpoint other;

    snprintf(address->hosts, sizeof address->hosts, "%s", text);
    while (text) {
        if (address->host_count == ADDRESS_MAX_HOSTS)
            return FAIL(err, STATUS_INVALID, "name at most %d hosts", ADDRESS_MAX_HOSTS);
        const char *host = strsep(&text, ",");
        if (address->host_count > 0 && strstr(host, "://"))
            return FAIL(err, STATUS_INVALID,
                        "only the first host of a list takes a kind; write tcp://a,b,c");
        enum status status = endpoint_parse(
            host, WIRE_DEFAULT_PORT, address->host_count++ == 0 ? &address->endpoint : &other, err);
        if (status != STATUS_OK)
            return status;
    }
    return STATUS_OK;
}

struct endpoint address_host(const struct address *address, uint32_t index)
{
    char copy[WIRE_ADDRESS_SIZE];
    char *rest = memcpy(copy, address->hosts, sizeof copy);
    struct endpoint endpoint = address->endpoint;
    struct error ignored; /* address_parse() has checked them all */

    for (uint32_t i = 0; i < index; i++)
        strsep(&rest, ",");
    if (index > 0 && rest)
        endpoint_parse(strsep(&rest, ","), WIRE_DEFAULT_PORT, &endpoint, &ignored);
    return endpoint;
}

enum status address_parse(const char *text, struct address *address, struct error *err)
{
    char copy[WIRE_ADDRESS_SIZE];
    size_t size = strlen(text);

    memset(address, 0, sizeof *address);
    if (size == 0 || size >= sizeof copy)
        return FAIL(err, STATUS_INVALID, "the address is %s; use " FORMS,
                    size ? "too long" : "empty");
    memcpy(copy, text, size + 1);

    char *rest = strstr(copy, "://");
    if (!rest && strchr(text, '/')) {
        if (size >= sizeof((struct sockaddr_un){0}).sun_path)
            return FAIL(err, STATUS_INVALID,
                        "the socket's path has %zu bytes, and Linux allows 107; use a shorter one",
                        size);
        address->transport = TRANSPORT_SHM;
        memcpy(address->path, text, size + 1);
        return STATUS_OK;
    }
    if (!rest)
        return parse_hosts(copy, address, err);

    *rest = '\0';
    rest += strlen("://");
    if (copy[size - 1] == '/' && rest < copy + size)
        copy[size - 1] = '\0';
    if (strcasecmp(copy, "registry") == 0)
        return parse_registry(rest, address, err);
    if (!parse_transport(copy, &address->transport))
        return FAIL(err, STATUS_INVALID, "\"%s://\" is not a kind of address; use " FORMS,
                    ESCAPED(copy));
    return parse_hosts(rest, address, err);
}

void address_user_socket(char path[WIRE_ADDRESS_SIZE])
{
    const char *runtime = secure_getenv("XDG_RUNTIME_DIR");
    struct stat info;

    /* After su or sudo the variable may still name another user's directory. */
    if (runtime && runtime[0] == '/' && stat(runtime, &info) == 0 && info.st_uid == geteuid())
        snprintf(path, WIRE_ADDRESS_SIZE, "%s/kvd.sock", runtime);
    else
        snprintf(path, WIRE_ADDRESS_SIZE, "/tmp/kvd-%u.sock", geteuid());
}

bool address_is_listening(const char *path)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);

    snprintf(address.sun_path, sizeof address.sun_path, "%s", path);
    bool listening = fd >= 0 && (connect(fd, (struct sockaddr *)&address, sizeof address) == 0 ||
                                 errno == EPROTOTYPE || errno == EAGAIN);
    if (fd >= 0)
        close(fd);
    return listening;
}

const char *address_default(char buffer[WIRE_ADDRESS_SIZE])
{
    const char *chosen = secure_getenv("KVD_SERVER");
    struct stat info;

    if (chosen && chosen[0])
        return chosen;
    /* Anyone can make a file in /tmp, and one that a killed kvd left must not hide the service. */
    address_user_socket(buffer);
    if (lstat(buffer, &info) != 0 || !S_ISSOCK(info.st_mode) || info.st_uid != geteuid())
        return ADDRESS_SERVICE_SOCKET;
    if (access(ADDRESS_SERVICE_SOCKET, F_OK) == 0 && !address_is_listening(buffer))
        return ADDRESS_SERVICE_SOCKET;
    return buffer;
}
