#include "daemon/front/memcached/commands/state.h"

void mc_count(struct front_context *context, const struct front_request *head,
              const struct front_outcome *outcome)
{
    struct mc_counts *counts = &mc_worker_of(context)->counts;
    const struct mc_request *request = mc_request_of(head);
    bool hit = outcome->status == STATUS_OK && !outcome->created;
    bool miss = outcome->status == STATUS_NOT_FOUND || outcome->created;

    if (request->line)
        return;
    if (request->verb == MC_TOUCH || (request->verb == MC_GET && mc_has(request, MC_EXPTIME))) {
        counts->cmd_touch++;
        counts->touch_hits += hit;
        counts->touch_misses += miss;
    } else if (request->verb == MC_GET) {
        counts->cmd_get++;
        counts->get_hits += hit;
        counts->get_misses += miss;
    } else if (request->verb == MC_STORE) {
        counts->cmd_set++;
        counts->store_no_memory += outcome->status == STATUS_FULL;
        if (mc_has(request, MC_IF_CAS) && !mc_extends(request)) {
            counts->cas_hits += hit;
            counts->cas_misses += miss;
            counts->cas_badval += outcome->status == STATUS_VERSION_MISMATCH;
        }
    } else if (request->verb == MC_DELETE) {
        counts->delete_hits += hit;
        counts->delete_misses += miss;
    } else if (request->verb == MC_ARITHMETIC) {
        *(request->mode == MC_INCR ? &counts->incr_hits : &counts->decr_hits) += hit;
        *(request->mode == MC_INCR ? &counts->incr_misses : &counts->decr_misses) += miss;
    } else if (request->verb == MC_DEBUG) {
        counts->cmd_meta++;
    }
}
