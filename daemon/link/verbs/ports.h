/*
 * The ports that the server may use, and which of them it offers to clients. A port keeps its entry
 * and its threads for as long as kvd runs, through any failure of its device.
 *
 * Threads: the link's main loop, except where noted.
 */
#pragma once

#include "daemon/link/verbs/bulk_thread.h"
#include "daemon/link/verbs/server_link.h"
#include "proto/link/verbs/messages.h"

struct server_port {
    /* Fixed, so any thread may read them. */
    struct bulk_thread bulk;
    char device[DEVICE_NAME_SIZE];
    uint8_t number;
    uint8_t index;
    uint32_t gpu_distance; /* to the GPU of gpu.memory, as pcie_distance() gives it */

    bool has_opened;
    bool offered; /* it is up, and `listen` allows it. The rest counts only then */
    struct place place;
    struct sockaddr_storage local; /* the `listen` address whose GID it has, if any */
    const char *gid_reason;
};

/* Finds or adds a port. */
enum status ports_get(struct server_link *server_link, const char *device, uint8_t number,
                      struct server_port **out, struct error *err);

/* Looks at every port again. False if one that has worked cannot be opened: call again later. */
bool ports_refresh(struct server_link *server_link);

/*
 * The ports that a session may use, beginning with the one on which it has met. The others get the
 * traffic class and the service level of its fabric.
 */
void ports_offer(struct server_link *server_link, const struct offered_port *met,
                 struct offered_ports *offered);

/* The index of the port that should take the next session's requests, or else `met`. */
uint8_t ports_take_turn(struct server_link *server_link, uint8_t met);

/* On the main thread, once no NIC is open. */
void ports_close(struct server_link *server_link);
