/* The operations that name no one key. Each fills in *reply, whose payload goes into `payload`. */
#pragma once

#include "daemon/serve/lane_private.h"
#include "proto/base/codec.h"
#include "proto/wire/op.h"

enum status listing_scan(struct lane_private *lane, const struct wire_op *op,
                         struct encoder *payload, struct wire_reply *reply);
enum status listing_clear(struct lane_private *lane, const struct wire_op *op,
                          struct encoder *payload, struct wire_reply *reply);
enum status listing_stats(struct lane_private *lane, const struct wire_op *op,
                          struct encoder *payload, struct wire_reply *reply);
