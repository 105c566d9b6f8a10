/* /metrics, /healthz and /readyz over HTTP, on threads of their own. */
#pragma once

#include "daemon/serve/service.h"

enum { METRICS_MAX_CONNECTIONS = 64 }; /* for each address */

extern const struct service metrics_service;
