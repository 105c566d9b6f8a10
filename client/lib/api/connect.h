/* The one call beyond kvd.h, for simulators. */
#pragma once

#include "client/lib/dial/environment.h"
#include "client/lib/include/kvd.h"

/* kvd_connect() in an environment. NULL is the real one. */
kvd_status environment_connect(struct environment *environment, const char *text,
                               const kvd_options *options, kvd_client **result);
