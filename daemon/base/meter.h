/* The bytes that pass between one client and one worker, which alone counts them. */
#pragma once

#include "daemon/base/counters.h"

struct meter {
    _Atomic uint64_t bytes_in;
    _Atomic uint64_t bytes_out;
    struct counters *network; /* the worker's, or NULL if the bytes cross no network */
};

static inline void meter_in(struct meter *meter, uint64_t size)
{
    counter_add(&meter->bytes_in, size);
    if (meter->network)
        counter_add(&meter->network->network_bytes_in, size);
}

static inline void meter_out(struct meter *meter, uint64_t size)
{
    counter_add(&meter->bytes_out, size);
    if (meter->network)
        counter_add(&meter->network->network_bytes_out, size);
}
