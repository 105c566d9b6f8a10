#include "daemon/front/memcached/commands/flush.h"

#include "daemon/front/engine/front.h"
#include "daemon/front/memcached/commands/state.h"

static front_step flush_worker;

static void leave_worker(struct front_slow *slow)
{
    if (slow->status != STATUS_OK || !front_slow_go_to_next_share(slow, flush_worker))
        front_slow_answer(slow);
}

/* As in memcached, each flush_all takes the place of one that is not due yet. */
static void flush_worker(struct front_slow *slow)
{
    uint64_t now_ms = slow->context->unix_ms;
    uint64_t due_ms = mc_expiry_ms(mc_request_of(slow->request)->exptime, now_ms);

    if (due_ms <= now_ms) {
        front_cancel_clear(slow->context);
        front_slow_clear(slow, leave_worker);
    } else {
        front_schedule_clear(slow->context, due_ms - now_ms);
        leave_worker(slow);
    }
}

void mc_flush_start(struct front_slow *slow)
{
    mc_worker_of(slow->context)->counts.cmd_flush++;
    front_slow_go(slow, 0, flush_worker);
}
