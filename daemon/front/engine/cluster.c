/* What a member tells a router of its own cluster, in place of a first connection. */
#include <netinet/in.h>
#include <stdio.h>

#include "daemon/front/engine/routing_private.h"
#include "daemon/settings/settings.h"

static void replace_wildcard(struct sockaddr_storage *address)
{
    if (!sockaddr_is_wildcard(address))
        return;
    if (address->ss_family == AF_INET)
        ((struct sockaddr_in *)address)->sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    else
        ((struct sockaddr_in6 *)address)->sin6_addr = in6addr_loopback;
}

/* Only a fixed cluster's member may listen nowhere, and it is then found in the registry. */
static enum status find_own_address(const struct front *front, struct address *address,
                                    struct error *err)
{
    const struct settings *settings = front->config.settings;
    const struct server_config *node = &front->server->config;
    char text[WIRE_ADDRESS_SIZE + WIRE_NAME_SIZE + sizeof "registry:///"];

    if (settings->listen.resolved.count > 0) {
        struct sockaddr_storage own = settings->listen.resolved.items[0];

        replace_wildcard(&own);
        sockaddr_format(text, &own);
    } else {
        snprintf(text, sizeof text, "registry://%s/%s", node->registry, node->cluster);
    }

    enum status status = address_parse(text, address, err);
    /* The router takes this transport to all the members. */
    address->transport = settings->tls_required                       ? TRANSPORT_TLS
                         : settings->rdma_enable == RDMA_ENABLE_FALSE ? TRANSPORT_TCP
                                                                      : TRANSPORT_ANY;
    return status;
}

enum status front_open_router(const struct front *front, struct keyring *keyring,
                              struct router **result, struct error *err)
{
    const struct server_config *node = &front->server->config;
    /* As a member it gets in even where its own clients have filled sessions.max. */
    struct router_config config = {.timeout_ns = KVD_DEFAULT_TIMEOUT_MS * NS_PER_MS,
                                   .credentials = {.keyring = keyring, .is_member = true}};
    struct welcome welcome = {.node = node->node, .members = node->members};
    struct address address;

    snprintf(config.credentials.rdma_device, sizeof config.credentials.rdma_device, "%s",
             front->config.settings->rdma_device);
    memcpy(config.credentials.user, front->user->name, sizeof config.credentials.user);
    memcpy(welcome.cluster, node->cluster, sizeof welcome.cluster);
    memcpy(welcome.registry, node->registry, sizeof welcome.registry);

    enum status status = find_own_address(front, &address, err);
    if (status == STATUS_OK)
        status = router_open_at_member(&config, &address, &welcome, node->managed, result, err);
    return status;
}
