/*
 * The service for RDMA clients. It meets them through librdmacm on the `listen` addresses, or by
 * name through the registry.
 */
#pragma once

#include "daemon/serve/service.h"

extern const struct service verbs_service;
