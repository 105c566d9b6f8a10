/*
 * A port of a device, in one partition, as the server holds it open.
 *
 * Threads: the link's main loop, except where noted.
 */
#pragma once

#include "daemon/link/verbs/ports.h"

struct mover;
struct replier;

/* The context of a CQ on nic->events, and of a queue pair whose failure ends something. */
struct nic_user {
    /* Its CQ has fired, and must be armed again. */
    void (*completed)(struct nic_user *user);
    /* Its queue pair, or the whole NIC, has failed. May be NULL. */
    void (*broke)(struct nic_user *user, const char *why);
    /* A worker's reply queue pair has a new number. May be NULL. */
    void (*renamed)(struct nic_user *user);
    struct list listed;
};

/* What the path from a NIC to a client is made from. */
struct path_ends {
    struct place peer;
    struct fabric fabric;
    struct sockaddr_storage local; /* the address that the client came to, if there is one */
    uint16_t path_mtu;             /* or 0 if only the two ends' are known */
};

struct nic {
    /* Fixed, so any thread may read them while it is a user. */
    struct server_link *server_link;
    struct server_port *port;
    struct ibv_context *context;
    struct ibv_pd *pd; /* of the store and the datagrams: nothing in it is open to a peer */
    struct ibv_comp_channel *events;
    uint16_t pkey;
    uint16_t pkey_index;
    uint8_t request_kinds;

    /* Made by the helpers at first need, under the lock. They last as long as the NIC. */
    pthread_mutex_t lock;
    struct replier **repliers; /* by worker */
    struct mover *mover;

    struct list listed;
    struct list users;
    bool failed;
    struct watch events_watch;
    struct watch async_watch;
    struct job fail_job;
    struct job renamed_job;
};

/* Finds or opens one that has not failed. A pkey of 0 leaves it to the settings or the port. */
enum status nic_get(struct server_link *server_link, const char *device, uint8_t number,
                    uint16_t pkey, struct nic **nic, struct error *err);

/* A user keeps the NIC open. It leaves with list_remove(&user->listed). */
void nic_join(struct nic *nic, struct nic_user *user);

/* From any thread that works for a user: the device no longer does as it is told. */
void nic_fail_soon(struct nic *nic);

/* From the same threads: has the users' renamed() called. */
void nic_note_renamed(struct nic *nic);

/* On a helper. */
enum status nic_find_path(const struct nic *nic, const struct path_ends *ends, struct port *port,
                          struct path *path, struct error *err);

/* Closes the NICs that have no users: those that failed, or with `all`, every one. */
void nic_close_unused(struct server_link *server_link, bool all);

/* The settings' traffic class and service level, or else those given, and the NIC's partition. */
struct fabric nic_fabric(const struct nic *nic, uint8_t traffic_class, uint8_t service_level);
