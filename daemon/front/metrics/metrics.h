/* /metrics and /healthz over HTTP, on threads of their own. */
#pragma once

#include "daemon/serve/service.h"

extern const struct service metrics_service;
