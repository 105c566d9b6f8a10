#include "client/kvbench/progress.h"

#include <unistd.h>

#include "client/kvbench/figure.h"

#define CLEAR_LINE "\r\033[K"

struct progress progress_begin(const struct plan *plan)
{
    uint64_t now_ns = clock_now_ns();

    return (struct progress){&plan->options, plan->phase, plan->keys, isatty(STDERR_FILENO),
                             now_ns,         now_ns,      0};
}

/* The percentage done, or a negative number where the end is not known. */
static double percent_done(const struct progress *p, uint64_t ops, uint64_t now_ns)
{
    const struct options *o = p->options;

    if (p->phase != PHASE_MEASURE)
        return 100 * (double)ops / (double)MAX(p->keys, 1);
    if (o->duration_ms != NEVER)
        return 100 * (double)(now_ns - p->began_ns) / (double)(o->duration_ms * NS_PER_MS + 1);
    return o->ops != NEVER ? 100 * (double)ops / (double)o->ops : -1;
}

void progress_show(struct progress *p, uint64_t ops)
{
    static const char *const verbs[] = {"storing", "measuring", "deleting"};
    uint64_t now_ns = clock_now_ns();
    double percent = percent_done(p, ops, now_ns);
    char share[UNITS_TEXT_SIZE] = "";

    if (p->options->quiet || (!p->terminal && now_ns - p->shown_ns < NS_PER_S))
        return;
    if (percent >= 0)
        snprintf(share, sizeof share, " %3.0f%%", MIN(percent, 100));
    fprintf(stderr, "%s%s%s  %s operations, %s a second%s", p->terminal ? CLEAR_LINE : "",
            verbs[p->phase], share, COUNT_TEXT(ops),
            RATE_TEXT((double)(ops - p->shown_ops) * NS_PER_S / (double)(now_ns - p->shown_ns)),
            p->terminal ? "" : "\n");
    p->shown_ns = now_ns;
    p->shown_ops = ops;
}

void progress_end(const struct progress *p, const struct result *result)
{
    if (p->options->quiet)
        return;
    if (p->terminal)
        fputs(CLEAR_LINE, stderr);
    if (p->phase == PHASE_LOAD && !p->options->sweep)
        fprintf(stderr, "stored %s keys in %s\n", COUNT_TEXT(result->requests - result->errors),
                TIME_TEXT(result->elapsed_ns));
    if (p->phase == PHASE_DELETE && !p->options->sweep && result->errors == 0)
        fprintf(stderr, "deleted the keys in %s\n", TIME_TEXT(result->elapsed_ns));
}
