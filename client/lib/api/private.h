/* What the calls of kvd.h share. */
#pragma once

#include "client/lib/router/router.h"
#include "proto/base/codec.h"

struct kvd_client {
    struct router *router;
    struct error explanation; /* kvd_op_error()'s */
};

/* Where the calling thread's kvd_last_error() comes from. */
struct error *handle_last_error(void);

/* Records a failure of a public call, and yields its kvd_status. */
#define REFUSE(code, ...) ((kvd_status)FAIL(handle_last_error(), code, __VA_ARGS__))

/* Copies as much of a structure that starts with its size as both sides know. */
void handle_copy_sized(void *to, size_t to_size, const void *from, size_t from_size);

/* The same for a caller's options, which may be NULL. Refuses those that it would have to drop. */
enum status handle_take_options(void *to, size_t to_size, const void *given, struct error *err);

/* The next of a reply's keys, each after a u16 size. One above the limit sets in->failed. */
struct bytes handle_decode_key(struct decoder *in);

/* Refuses a handle that is NULL, or an index that is not a node's. */
kvd_status handle_check_node(const kvd_client *client, size_t node);

/*
 * Runs a call at a node, and records a failure for kvd_last_error(). It checks the index each time,
 * since the call before it may have found that the cluster has fewer members.
 */
kvd_status handle_call(kvd_client *client, size_t node, struct call *call);
