/* Two more ways to get a handle than kvd.h has, for simulators and for kvd itself. */
#pragma once

#include "client/lib/dial/environment.h"
#include "client/lib/include/kvd.h"

/* kvd_connect() in an environment. NULL is the real one. */
kvd_status environment_connect(struct environment *environment, const char *text,
                               const kvd_options *options, kvd_client **result);

struct router;

/* A handle that owns the router. NULL if there is no memory, and the router is then closed. */
kvd_client *handle_of_router(struct router *router);
