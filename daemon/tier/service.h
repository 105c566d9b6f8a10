/* Runs the disk tier on disk.dir, with the threads that read and write its files. */
#pragma once

#include "daemon/serve/service.h"

extern const struct service tier_service;
