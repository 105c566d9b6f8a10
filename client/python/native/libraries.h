/*
 * The system's libraries that only some links need. The package is not linked with them, and loads
 * each when libkvd first calls it. So it works on a host that lacks them, and importing it does
 * not load a C++ runtime that another package, such as torch, needs a newer version of.
 *
 * Threads: any.
 */
#pragma once

enum library { LIBRARY_VERBS, LIBRARY_RDMACM, LIBRARY_MEMCACHED, LIBRARY_SSL, LIBRARY_COUNT };

/* A function of the library, which is kept in *cache. Else NULL, with ELIBACC in errno. */
void *library_function(enum library library, const char *name, void *_Atomic *cache);

/* How often that has failed so far, and the cause and remedy of the last failure. */
unsigned library_failures(void);
const char *library_last_failure(void);
