#include "daemon/front/memcached/binary/binary.h"

#include "daemon/front/memcached/binary/private.h"
#include "daemon/front/memcached/commands/counts.h"
#include "daemon/front/memcached/commands/flush.h"
#include "daemon/front/memcached/commands/plan.h"
#include "daemon/front/memcached/commands/stats.h"

static void start_custom(struct front_slow *slow)
{
    if (mc_request_of(slow->request)->verb == MC_FLUSH)
        mc_flush_start(slow);
    else
        mc_stats_start(slow, mc_binary_write_stat);
}

const struct front_protocol mc_binary_protocol = {.parse = mc_binary_parse,
                                                  .refuse_value = mc_binary_refuse_value,
                                                  .plan_first = mc_plan_first,
                                                  .plan_rest = mc_plan_rest,
                                                  .answer = mc_binary_answer,
                                                  .count = mc_count,
                                                  .start_custom = start_custom};
