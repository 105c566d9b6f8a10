/*
 * One port of an RDMA device, and the way from it to a peer.
 *
 * Threads: any. Every call but port_path() asks the kernel.
 */
#pragma once

#include <infiniband/verbs.h>

#include "proto/link/verbs/device.h"

enum { SUBNET_PREFIX_SIZE = 8 }; /* the first bytes of a GID */

/* Where a port is on the fabric. Each end tells the other its own. */
struct place {
    uint8_t gid[16];
    uint8_t gid_type; /* an enum ibv_gid_type, so IBV_GID_TYPE_IB on InfiniBand */
    uint16_t lid;
    uint16_t mtu; /* in bytes */
};

static inline bool place_equal(const struct place *a, const struct place *b)
{
    return memcmp(a->gid, b->gid, sizeof a->gid) == 0 && a->gid_type == b->gid_type &&
           a->lid == b->lid && a->mtu == b->mtu;
}

/* What every packet of a session carries. The server decides. */
struct fabric {
    uint8_t traffic_class;
    uint8_t service_level;
    uint16_t pkey;
};

struct port {
    struct ibv_context *context; /* borrowed */
    uint8_t number;
    enum ibv_port_state state;
    bool ethernet;
    bool needs_grh;
    uint16_t pkeys;

    uint32_t max_queue; /* the most entries of a work queue, and of a CQ */
    uint32_t max_message;
    uint8_t max_reads_out;
    uint8_t max_reads_in;

    struct place place;
    uint32_t gid_index;
    uint32_t interface;  /* the index of the GID's network interface, or 0 */
    bool gid_is_address; /* the GID is the address that was wished for */
    const char *gid_reason;
};

struct path {
    struct ibv_ah_attr address;
    uint16_t mtu;
    uint16_t pkey_index;
};

static inline const char *port_device(const struct port *port)
{
    return port->context->device->name;
}

/* Records errno as the reason why `what` ("create a queue pair") failed, with the remedy. */
enum status verbs_fail(struct error *err, const char *what);

struct device_names {
    uint32_t count;
    char items[DEVICE_MAX_PORTS][DEVICE_NAME_SIZE];
};

/* This host's devices that a wish's list names. Fails if it names one that is not there. */
enum status port_list_devices(const char *list, struct device_names *names, struct error *err);

/* A context of the caller's own, with a non-blocking async_fd. End it with ibv_close_device(). */
enum status port_open_device(const char *name, struct ibv_context **context, struct error *err);

/*
 * Reads a port's state and limits, and chooses its GID. Of the wish, only the GID's part counts.
 * STATUS_UNAVAILABLE means that the port is down or has no GID, and leaves the rest filled in.
 */
enum status port_inspect(struct ibv_context *context, uint8_t number, const struct port_wish *wish,
                         struct port *port, struct error *err);

/* Whether the device makes queue pairs of this type. */
bool port_has_type(struct ibv_pd *pd, enum ibv_qp_type type);

/* Finds a partition in the port's table. A *pkey of 0 becomes the port's default one. */
enum status port_find_pkey(const struct port *port, uint16_t *pkey, uint16_t *index,
                           struct error *err);

struct path port_path(const struct port *port, const struct place *peer,
                      const struct fabric *fabric, uint16_t pkey_index);

/*
 * Calls visit() for each port that the wish allows, until it returns false. The context is the
 * callee's only for the call; it is NULL, and number 0, for a device that cannot be opened.
 * problem says why a port cannot be used. Fails if the wish allows no port at all.
 */
typedef bool port_visitor(void *state, const char *device, const struct port *port,
                          const struct error *problem);
enum status port_visit_all(const struct port_wish *wish, port_visitor *visit, void *state,
                           struct error *err);
