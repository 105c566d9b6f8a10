/* A limit on something that all threads draw from, such as sessions.memory. Any thread may call. */
#pragma once

#include "daemon/base/assert.h"
#include "daemon/base/counters.h"

struct budget {
    _Atomic uint64_t *used; /* the gauge that shows it */
    _Atomic uint64_t limit; /* may be lowered below what is used */
};

/* False, and nothing is taken, if the amount does not fit. */
static inline bool budget_take(struct budget *budget, uint64_t amount)
{
    uint64_t before = counter_read(budget->used);

    do {
        if (before + amount > atomic_load(&budget->limit))
            return false;
    } while (!atomic_compare_exchange_weak(budget->used, &before, before + amount));
    return true;
}

/* Takes the amount even if it does not fit. The caller must have a bound of its own. */
static inline void budget_overdraw(struct budget *budget, uint64_t amount)
{
    atomic_fetch_add(budget->used, amount);
}

static inline bool budget_is_spent(const struct budget *budget)
{
    return counter_read(budget->used) >= atomic_load(&budget->limit);
}

static inline void budget_return(struct budget *budget, uint64_t amount)
{
    uint64_t before = atomic_fetch_sub(budget->used, amount);

    ASSERT(before >= amount);
}
