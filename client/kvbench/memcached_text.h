/* Operations as commands of memcached's text protocol, and its replies. No I/O. */
#pragma once

#include "kvd.h"
#include "proto/base/bytes.h"
#include "proto/base/error.h"

enum { MEMCACHED_MAX_KEY = 250, MEMCACHED_MAX_LINE = 1024 };

bool memcached_key_fits(const kvd_op *op);

/*
 * Writes at most MEMCACHED_MAX_LINE bytes more than a PUT's value, and returns the end.
 * With meta, a GET is an mg.
 */
uint8_t *memcached_write_command(uint8_t *out, const kvd_op *op, bool meta);

/*
 * Completes op from the reply at the start of input, and sets *used to the reply's size. If the
 * server refused op, err says why. STATUS_AGAIN: the reply is not whole yet.
 * STATUS_PROTOCOL: it is no reply to op, and the connection is of no further use.
 */
enum status memcached_read_reply(struct bytes input, kvd_op *op, size_t *used, struct error *err);
