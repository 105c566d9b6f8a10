/*
 * stats cachedump and lru_crawler metadump. Both go through each worker's keys while other clients
 * are served, and only as fast as their own client reads.
 */
#pragma once

#include "daemon/front/engine/slow.h"

void mc_listing_start(struct front_slow *slow);
