/* The stats command. It visits each worker, so the counts need no atomics and are up to date. */
#pragma once

#include "daemon/front/engine/slow.h"
#include "daemon/front/memcached/commands/request.h"

/* Writes one figure, in at most FRONT_MAX_ANSWER bytes beyond its name and value. Returns the end.
 */
typedef uint8_t *mc_stat_writer(uint8_t *out, const struct mc_request *request, const char *name,
                                const char *value);

/* Sets the request's mode to the report with this name. Returns false if there is none. */
bool mc_choose_report(struct mc_request *request, struct bytes name);

/* The protocol's answer() writes what ends the report. */
void mc_stats_start(struct front_slow *slow, mc_stat_writer *write);
