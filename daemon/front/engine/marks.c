#include "daemon/front/engine/marks_private.h"

void front_marks_add(struct front_marks *marks, uint32_t owner, uint64_t mark, size_t output_size)
{
    if (!marks->any) {
        marks->any = true;
        marks->watched = WIRE_MAX_WORKERS;
        marks->free_bytes = output_size;
    }
    marks->of_worker[owner] = MAX(marks->of_worker[owner], mark);
}

void front_marks_add_foreign(struct front_marks *marks, uint32_t owner, uint64_t mark,
                             size_t output_size)
{
    front_marks_add(marks, owner, mark, output_size);
    marks->watched = MIN(marks->watched, owner);
}

bool front_marks_watch(struct front_marks *marks, struct front_worker *worker)
{
    for (; marks->watched < worker->context.front->worker_count; marks->watched++) {
        uint64_t mark = marks->of_worker[marks->watched];

        if (mark != 0 && !front_watch(worker, marks->watched, mark))
            return false;
    }
    return true;
}

bool front_marks_settle(struct front_marks *marks, const struct front_worker *worker)
{
    for (uint32_t i = 0; i < worker->context.front->worker_count; i++) {
        if (marks->of_worker[i] != 0 && !front_has_settled(worker, i, marks->of_worker[i]))
            return false;
        marks->of_worker[i] = 0;
    }
    marks->any = false;
    return true;
}
