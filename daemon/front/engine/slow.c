#include "daemon/front/engine/slow_private.h"

uint8_t *front_slow_reserve(struct front_slow *slow, size_t size)
{
    struct front_buffer *out = front_run_of(slow)->out;

    return front_buffer_reserve(out, size) ? front_buffer_room(out) : NULL;
}

void front_slow_commit(struct front_slow *slow, const uint8_t *end)
{
    front_buffer_commit(front_run_of(slow)->out, end);
}

void front_slow_discard(struct front_slow *slow)
{
    struct front_slow_run *run = front_run_of(slow);

    front_buffer_commit(run->out, front_buffer_contents(run->out).data + run->output_before);
}

void front_slow_saw(struct front_slow_run *run, uint64_t mark)
{
    if (mark != 0)
        front_marks_add_foreign(run->marks, run->slow.context->worker, mark, run->output_before);
}

static void arrive(struct job *job)
{
    struct front_slow_run *run = CONTAINER_OF(job, struct front_slow_run, job);

    if (run->slow.context->front->closing)
        return;
    front_read_clock(front_worker_of(run->slow.context));
    run->step(&run->slow);
}

void front_slow_go(struct front_slow *slow, uint32_t worker, front_step *step)
{
    struct front_slow_run *run = front_run_of(slow);
    struct front *front = slow->context->front;

    ASSERT(worker < front->worker_count);
    if (slow->context->worker == worker) {
        step(slow);
        return;
    }
    slow->context = &front->workers[worker].context;
    run->step = step;
    run->job.run = arrive;
    loop_post(&front->workers[worker].host->loop, &run->job);
}

bool front_slow_go_next(struct front_slow *slow, front_step *step)
{
    uint32_t next = slow->context->worker + 1;

    if (next == slow->context->front->worker_count)
        return false;
    front_slow_go(slow, next, step);
    return true;
}

bool front_slow_go_to_next_share(struct front_slow *slow, front_step *step)
{
    return slow->context->worker + 1 < slow->context->front->share_count &&
           front_slow_go_next(slow, step);
}

static void end_clear(struct front_clear *clear)
{
    struct front_slow_run *run = CONTAINER_OF(clear, struct front_slow_run, clear);

    run->slow.status = clear->status;
    run->slow.cause = clear->cause;
    front_slow_saw(run, clear->mark);
    run->step(&run->slow);
}

void front_slow_clear(struct front_slow *slow, front_step *step)
{
    struct front_slow_run *run = front_run_of(slow);

    run->step = step;
    front_clear_start(&run->clear, front_worker_of(slow->context), end_clear);
}

void front_slow_finish(struct front_slow *slow)
{
    struct front_slow_run *run = front_run_of(slow);

    front_slow_go(slow, run->origin->context.worker, run->done);
}

void front_slow_pause(struct front_slow *slow, front_step *step)
{
    struct front_slow_run *run = front_run_of(slow);

    run->after_pause = step;
    run->paused_on = slow->context->worker;
    front_slow_go(slow, run->origin->context.worker, run->done);
}

void front_slow_go_on(struct front_slow_run *run)
{
    front_step *step = run->after_pause;

    ASSERT(front_buffer_size(run->out) == 0);
    run->after_pause = NULL;
    run->output_before = 0;
    front_slow_go(&run->slow, run->paused_on, step);
}

void front_slow_answer(struct front_slow *slow)
{
    uint8_t *out = front_slow_reserve(slow, FRONT_MAX_ANSWER);

    if (!out) {
        front_slow_discard(slow);
        slow->status = STATUS_NO_MEMORY;
        out = front_slow_reserve(slow, FRONT_MAX_ANSWER);
    }
    ASSERT(out); /* The connection made this much room before the request started. */

    struct front_outcome outcome = {.status = slow->status, .cause = slow->cause};
    struct front_answer answer = front_run_of(slow)->protocol->answer(
        out, slow->request, &outcome, bytes_of(NULL, 0), slow->context->unix_ms);
    front_slow_commit(slow, answer.end);
    front_slow_finish(slow);
}

void front_slow_start(struct front_slow_run *run)
{
    run->slow.context = &run->origin->context;
    run->slow.status = STATUS_OK;
    run->slow.cause = NULL;
    run->room_wanted = 0;
    run->deferred = false;
    run->output_before = front_buffer_size(run->out);
    if (run->slow.request->kind == FRONT_CUSTOM)
        run->protocol->start_custom(&run->slow);
    else if (run->origin->routing)
        front_routed_transaction_start(&run->slow);
    else
        front_lane_transaction_start(&run->slow);
}
