/* A simulated application, as clients.c, requests.c and ballast.c share it. */
#pragma once

#include "tests/sim/sim.h"

enum { REQUESTS = SIM_KEYS, BUFFER_SIZE = 320 << 10, CROWD_PUTS = 6 };

struct request {
    kvd_op op;
    struct event *event; /* NULL while it is free */
    kvd_piece pieces[3];
    uint8_t *memory;
};

/* Puts of ballast that together need more memory than a node has. Their ops have no context. */
struct crowd {
    kvd_op ops[CROWD_PUTS];
    uint32_t keys[CROWD_PUTS];
    uint32_t pending;
};

struct client {
    struct caller caller;
    kvd_client *handle;
    uint32_t index;
    uint32_t seed_node;
    uint32_t handles; /* how many it has had */
    enum wire_kind wire_kind;
    struct request requests[REQUESTS];
    struct crowd crowd;
    const struct event *last_read[SIM_KEYS];
};

/* clients.c */
extern struct client clients[SIM_CLIENTS];
extern bool all_must_work; /* while it is set, an operation that fails also fails the seed */

bool client_connect(struct client *client); /* unless it has a handle already */
void client_poll(struct client *client, int wait_ms);

/* An operation on such a key would only wait, and then fail. */
bool client_key_is_dead(struct bytes key);

/* requests.c */
uint32_t requests_choose_largest(void); /* returns the size of this seed's largest value */
void requests_prepare(struct client *client, struct request *request, uint32_t key,
                      enum action action);
void requests_take_result(struct client *client, struct request *request);

/* A free request's buffer is marked, so that a late write into it shows. */
void requests_release(struct request *request);
void requests_check_untouched(const struct request *request);

/* ballast.c */
void ballast_take_result(struct client *client, const kvd_op *op);
