/*
 * A protocol that kvbench can drive. Each call does what its namesake in kvd.h does, so that
 * one loop measures every server. Threads: a handle belongs to one thread at a time.
 */
#pragma once

#include "client/kvbench/options.h"
#include "kvd.h"

struct driver {
    enum status (*connect)(const struct options *options, void **handle, struct error *err);
    void (*close)(void *handle);
    const char *(*transport)(void *handle);

    /* Memory for values, which close() frees. NULL where the protocol has no such thing. */
    enum status (*buffer_alloc)(void *handle, const struct options *options, size_t size,
                                void **buffer, struct error *err);

    void (*submit)(void *handle, kvd_op *const *ops, size_t count);
    void (*flush)(void *handle);
    size_t (*poll)(void *handle, kvd_op **done, size_t capacity, bool wait);

    /* A descriptor that becomes readable when poll() has work, or -1 if it may have some now. */
    int (*arm)(void *handle);

    const char *(*op_error)(void *handle, const kvd_op *op);
    void (*stats)(void *handle, kvd_counter_fn *visit, void *context);
};

extern const struct driver native_driver;
extern const struct driver text_driver; /* for an address that dialect_of() knows */
