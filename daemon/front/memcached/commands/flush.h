/* flush_all. It visits each worker, and there deletes all keys or schedules their deletion. */
#pragma once

#include "daemon/front/engine/slow.h"

void mc_flush_start(struct front_slow *slow);
