/* The counters in Prometheus's text format. */
#pragma once

#include <stdio.h>

#include "daemon/serve/users.h"
#include "proto/placement/placement.h"

#define EXPOSITION_TYPE "text/plain; version=0.0.4; charset=utf-8"

struct exposition {
    const struct counters *counters;
    const char *cluster; /* valid names, which need no escaping */
    const char *node;
    bool stalled;
    struct members members;
    uint64_t silent_members; /* a bit for each */
    size_t user_count;
    struct user_totals users[USERS_MOST + 1];
};

void exposition_write(const struct exposition *exposition, FILE *out);
