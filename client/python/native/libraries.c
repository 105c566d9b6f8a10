#include "libraries.h"

#include <dlfcn.h>
#include <errno.h>
#include <stdatomic.h>
#include <stddef.h>

#define LIBRARY(file, packages)                                                                    \
    {                                                                                              \
        file, file " is missing or too old; install it (on Debian and Ubuntu, " packages ")"       \
    }

static const struct {
    const char *file;
    const char *failure;
} libraries[LIBRARY_COUNT] = {[LIBRARY_VERBS] =
                                  LIBRARY("libibverbs.so.1", "libibverbs1 and ibverbs-providers"),
                              [LIBRARY_RDMACM] = LIBRARY("librdmacm.so.1", "librdmacm1"),
                              [LIBRARY_MEMCACHED] = LIBRARY("libmemcached.so.11", "libmemcached11"),
                              [LIBRARY_SSL] = LIBRARY("libssl.so.3", "libssl3")};

static atomic_uint failures;
static _Atomic enum library last_failed;

/* Threads that race here get the same answer from the loader, so it needs no lock. */
void *library_function(enum library library, const char *name, void *_Atomic *cache)
{
    void *function = atomic_load(cache);

    if (function)
        return function;

    int errno_before = errno;
    void *loaded = dlopen(libraries[library].file, RTLD_NOW | RTLD_LOCAL);
    /*
     * A definition that was preloaded goes first, as it would if we were linked. Not so for
     * OpenSSL, of which the interpreter may have parts of another version.
     */
    if (loaded && (library == LIBRARY_SSL || !(function = dlsym(RTLD_DEFAULT, name))))
        function = dlsym(loaded, name);
    if (!function) {
        atomic_store(&last_failed, library);
        atomic_fetch_add(&failures, 1);
    }
    atomic_store(cache, function);
    errno = function ? errno_before : ELIBACC;
    return function;
}

unsigned library_failures(void)
{
    return atomic_load(&failures);
}

const char *library_last_failure(void)
{
    return libraries[atomic_load(&last_failed)].failure;
}
