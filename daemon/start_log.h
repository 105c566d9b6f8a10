/* The first lines of the log: what kvd is about to serve, and warnings about its settings. */
#pragma once

#include "daemon/serve/service.h"

/* The main thread calls this once the server is open. */
void start_log_write(const struct service_host *host);
