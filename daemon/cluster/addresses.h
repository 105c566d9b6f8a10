/* From the addresses that a node has bound to those that clients can dial. */
#pragma once

#include <ifaddrs.h>

#include "daemon/settings/settings.h"
#include "proto/registry/registry.h"

/*
 * Sets the record's addresses, best first, as many as fit. A wildcard stands for the addresses of
 * its family on interfaces that are up, and for loopback only if there is no other.
 * `preferred` goes first among those: hosts that reach the registry likely reach the interface
 * that leads to it, and not a bridge for containers. Its family may be AF_UNSPEC.
 */
void addresses_expand(const struct socket_addresses *bound, const struct ifaddrs *interfaces,
                      const struct sockaddr_storage *preferred, struct node_record *record);

/*
 * The same with this host's interfaces, unless `advertise` is set. It prefers the route to
 * `server`, and keeps that in *preferred, which starts zeroed. May block for as long as the
 * resolver takes.
 */
void addresses_find(const struct settings *settings, const struct socket_addresses *bound,
                    const struct endpoint *server, struct sockaddr_storage *preferred,
                    struct node_record *record);
