/* The service that accepts clients on TCP. */
#pragma once

#include "daemon/serve/service.h"

extern const struct service tcp_service;
