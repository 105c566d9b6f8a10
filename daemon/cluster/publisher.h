/* Keeps this node's record in the registry, from a thread of its own, since memcached can hang. */
#pragma once

#include "daemon/serve/service.h"

extern const struct service publisher_service;
