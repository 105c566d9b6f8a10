/* The operations by which an operator asks a node who is connected, and which keys are in use. */
#pragma once

#include "proto/base/codec.h"
#include "proto/wire/op.h"

enum inquiry_op_code {
    /*
     * NUMBER is a cursor, from 0, and the reply's is the next, or 0 at the end. The payload is
     * rows. They are the node's sessions, or with OP_OF_FRONT this worker's memcached connections.
     */
    OP_SESSIONS = 48,
    /*
     * The key is a prefix. The payload is the first keys with that prefix that the worker's clients
     * have used since the lane's last of these, each after a u16 size. The reply's NUMBER counts
     * all their uses. The worker goes on sampling for SAMPLING_MS.
     */
    OP_SAMPLE = 49
};

enum { OP_OF_FRONT = OP_LAST, SAMPLING_MS = 2000 };

struct session_row {
    char address[WIRE_ADDRESS_SIZE];
    char link[16];
    char user[WIRE_NAME_SIZE];
    bool is_member;
    uint64_t age_ms;
    uint64_t ops;
    uint64_t bytes_in;
    uint64_t bytes_out;
};

/* Appends all of the row, or nothing. */
bool session_row_encode(struct encoder *out, const struct session_row *row);
void session_row_decode(struct decoder *in, struct session_row *row);
