/* Another server's text protocol: operations as its commands, and its replies. No I/O. */
#pragma once

#include "kvd.h"
#include "proto/base/bytes.h"
#include "proto/base/error.h"

enum { DIALECT_MAX_LINE = 1024 };

struct dialect {
    const char *name; /* which is also its scheme in an address */
    uint16_t port;
    const char *key_rule; /* what key_fits() asks */
    bool (*key_fits)(const kvd_op *op);

    /*
     * Writes at most DIALECT_MAX_LINE bytes more than a PUT's value, and returns the end.
     * With meta, memcached's GET is an mg.
     */
    uint8_t *(*write_command)(uint8_t *out, const kvd_op *op, bool meta);

    /*
     * Completes op from the reply at the start of input, and sets *used to the reply's size. If the
     * server refused op, err says why. STATUS_AGAIN: the reply is not whole yet.
     * STATUS_PROTOCOL: it is no reply to op, and the connection is of no further use.
     */
    enum status (*read_reply)(struct bytes input, kvd_op *op, size_t *used, struct error *err);
};

extern const struct dialect memcached_dialect;
extern const struct dialect valkey_dialect;

/* NULL for an address of kvd's own, or none. */
const struct dialect *dialect_of(const char *address);
