/*
 * Assertions, for invariants that the daemon's own code keeps. Nothing that a client, a peer or a
 * file provides may be able to break one: check such input, and return a status. libkvd never
 * aborts, so proto/ and client/ have no assertions.
 */
#pragma once

#include "proto/base/bytes.h"

/* Logs the broken invariant and aborts, since going on could damage data. */
_Noreturn void assert_failed(const char *file, int line, const char *condition);

/* Always on. For checks that cost nothing beside the work around them. */
#define ASSERT(condition)                                                                          \
    (LIKELY(condition) ? (void)0 : assert_failed(__FILE__, __LINE__, #condition))

/* On only in the sanitizers' builds and the simulator. For slow checks, and the hot path. */
#ifdef KVD_CHECKED
#define ASSERT_CHECKED(condition) ASSERT(condition)
#else
#define ASSERT_CHECKED(condition) ((void)sizeof(!(condition)))
#endif
