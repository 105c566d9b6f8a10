/* The service that accepts clients on the Unix socket. */
#pragma once

#include "daemon/serve/service.h"

extern const struct service shm_service;
