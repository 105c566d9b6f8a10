/* The operations of proto/wire/cluster.h, which only a member of a managed cluster serves. */
#pragma once

#include "daemon/serve/lane_private.h"
#include "proto/base/codec.h"

/*
 * Fills in *reply, whose payload goes into `payload`. Returns STATUS_UNSUPPORTED for any other
 * operation.
 */
enum status managed_run(struct lane_private *lane, const struct wire_op *op,
                        const struct lookup *lookup, struct encoder *payload,
                        struct wire_reply *reply);
