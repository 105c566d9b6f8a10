/* Persistence as a service: gives storage.h its real disk, clock and threads. */
#pragma once

#include "daemon/serve/service.h"

extern const struct service persist_service;
