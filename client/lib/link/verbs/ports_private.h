/* The ports at both ends of a link, as the kernel and the server describe them. */
#pragma once

#include "client/lib/link/verbs/devices_private.h"
#include "client/lib/link/verbs/pairs.h"

/* Two ports, with all that it takes to connect a queue pair between them. */
struct port_pair {
    struct pair_index index;
    struct host_device *device; /* borrowed */
    struct port port;
    struct place server;
    struct path path;
};

/*
 * Opens the devices that a list names, and adds their ports. *problem gets the reason why the last
 * unusable one is so, if there is any. End it with local_ports_release(), even after a failure.
 */
enum status local_ports_survey(struct pairs *pairs, const char *devices, struct error *problem,
                               struct error *err);
void local_ports_release(struct pairs *pairs);

/* Moves the result of a survey to pairs that have had none, so that its devices stay open. */
void local_ports_hand_over(struct pairs *from, struct pairs *to);

/* The index of a local port, which is added if the survey has missed it. */
uint8_t local_ports_include(struct pairs *pairs, struct host_device *device, uint8_t number);

/* Reads again the local ports whose device has told of a change. Returns whether there were any. */
bool local_ports_refresh(struct pairs *pairs);

/* Replaces the remote ports. */
void remote_ports_take(struct pairs *pairs, const struct offered_ports *offered);

/* Fills in the near end. `local` picks the GID, and may be NULL. */
enum status port_pair_begin(struct port_pair *ports, struct host_device *device, uint8_t number,
                            const struct sockaddr_storage *local, struct error *err);

/* Fills in the rest, in the server's partition and its version of RoCE. */
enum status port_pair_finish(struct port_pair *ports, const struct place *server,
                             const struct fabric *fabric, struct error *err);

/* Both, for one of the pairs. */
enum status port_pair_resolve(struct port_pair *ports, const struct pairs *pairs,
                              struct pair_index index, struct error *err);

static inline struct named_pair port_pair_name(const struct port_pair *ports)
{
    return (struct named_pair){ports->index.remote, ports->server, ports->port.place};
}
