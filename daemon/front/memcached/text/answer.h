/* The bytes that answer a request of the text protocol. No I/O, threads or clock. */
#pragma once

#include "daemon/front/memcached/commands/plan.h"

/* The protocol's answer(). */
struct front_answer mc_write_answer(uint8_t *out, const struct front_request *head,
                                    const struct front_outcome *outcome, struct bytes value,
                                    uint64_t now_ms);
