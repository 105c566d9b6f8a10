/* The counters in Prometheus's text format. */
#pragma once

#include <stdio.h>

#include "daemon/base/counters.h"

#define EXPOSITION_TYPE "text/plain; version=0.0.4; charset=utf-8"

struct exposition {
    const struct counters *counters;
    const char *cluster; /* valid names, which need no escaping */
    const char *node;
    bool stalled;
};

void exposition_write(const struct exposition *exposition, FILE *out);
