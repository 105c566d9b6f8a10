/*
 * Divides the descriptors and mappings that the kernel allows the process between kvd and its
 * clients, so that clients are refused before kvd itself runs short. The main thread calls these.
 */
#pragma once

#include "daemon/serve/service.h"

struct allowance {
    uint64_t open_descriptors;  /* kvd's own, once every service is open */
    uint64_t later_descriptors; /* the most that it opens beside those */
};

/* After the services have opened, and before any client is accepted. */
struct allowance allowance_measure(const struct service_host *host, bool with_rdma);

/* Reads the limits as they are now, bounds the clients by them, and warns of any that bites. */
void allowance_apply(const struct allowance *allowance, struct server *server,
                     uint32_t max_sessions);
