/*
 * What this host's RDMA devices can do for kvd, in words. It needs no verbs header.
 *
 * Threads: any. Nothing here prints, and the survey may take milliseconds for each port.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/socket.h>

#include "proto/base/error.h"

enum { DEVICE_NAME_SIZE = 64, DEVICE_TEXT_SIZE = 96, DEVICE_MAX_PORTS = 32 };

/* What the user asked for. Zeroed, it leaves every choice to kvd. */
struct port_wish {
    const char *device; /* one name, or several with commas between them; or NULL */
    uint8_t port;       /* or 0 */
    bool has_gid_index;
    uint32_t gid_index;
    bool roce_v1;                           /* the peer speaks that version */
    const struct sockaddr_storage *address; /* a local address whose GID is preferred, or NULL */
};

/* Whether a list such as a wish's names the device. NULL names them all. */
bool device_is_listed(const char *list, const char *device);

struct port_report {
    char device[DEVICE_NAME_SIZE];
    uint8_t port;         /* 0 if the device cannot be opened; then only `problem` follows */
    struct error problem; /* STATUS_OK if kvd can use the port; else the cause and the remedy */

    bool active;
    const char *state;      /* "active", "down", ... */
    const char *link_layer; /* "InfiniBand" or "Ethernet" */
    uint32_t mtu;           /* the active one, in bytes */
    uint16_t lid;
    bool has_rc, has_uc, has_ud;

    /* gid is "" if there is none to use. */
    uint32_t gid_index;
    char gid[DEVICE_TEXT_SIZE];
    char interface[DEVICE_TEXT_SIZE]; /* the GID's network interface, or "" */
    const char *gid_reason;           /* "the RoCE v2 entry for the address", ... */
};

/*
 * Whether the verbs library can be started. STATUS_UNSUPPORTED says what the host lacks. Call it
 * before any other use of libibverbs or librdmacm: it makes fork() safe, and keeps them quiet.
 */
enum status device_check_host(struct error *err);

/* Reports on each port that the wish allows. Fails, with the remedy, if there is none. */
enum status device_survey(const struct port_wish *wish,
                          struct port_report reports[DEVICE_MAX_PORTS], size_t *count,
                          struct error *err);

/* The bytes that this process may register, or SIZE_MAX. */
size_t device_memlock_limit(void);

/* A power of two, halved from `most` down to `least` until it is at most 1/share of that limit. */
uint32_t device_affordable_bytes(uint32_t most, uint32_t least, size_t share);
