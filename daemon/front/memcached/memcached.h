/* memcached's two protocols on memcached.listen, over the same store as every other client. */
#pragma once

#include "daemon/serve/service.h"

extern const struct service memcached_service;

/* The engine behind the state that the service's open() has made. */
struct front *memcached_front(void *state);
