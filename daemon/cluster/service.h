/*
 * The agent as a service: gives agent.h a thread, and two more for etcd and for the disk, so that
 * neither holds up a heartbeat or the other. Its start returns once this node is in the map.
 */
#pragma once

#include "daemon/serve/service.h"

extern const struct service agent_service;
