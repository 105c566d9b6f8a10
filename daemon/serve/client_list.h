/* Who is connected: the answer to OP_SESSIONS. */
#pragma once

#include "proto/wire/inquiry.h"

struct lane_private;
struct user;

/* One reply's rows. Each client has a serial number, from 1, and they are added in that order. */
struct client_list {
    const struct user *asker;
    uint64_t last; /* the serial number of the last row so far */
    struct encoder *rows;
    bool is_full;
};

/* Whether a client of this user belongs in the reply. If so, add it. */
bool client_list_wants(const struct client_list *list, uint64_t serial, const struct user *user);
void client_list_add(struct client_list *list, uint64_t serial, const struct session_row *row);

/* What a front leaves at a worker, to add the connections that live there. */
struct client_lister {
    void (*add_all)(struct client_lister *lister, struct client_list *list);
};

enum status client_list_answer(struct lane_private *lane, const struct wire_op *op,
                               struct encoder *payload, struct wire_reply *reply);
