#include "daemon/base/offload.h"

static void come_home(struct job *job)
{
    struct offload *offload = CONTAINER_OF(job, struct offload, job);

    offload->done(offload);
}

static void do_work(struct job *job)
{
    struct offload *offload = CONTAINER_OF(job, struct offload, job);

    offload->work(offload);
    job->run = come_home;
    loop_post(offload->home, job);
}

void offload_start(struct offload *offload, struct loop *home, struct loop *away,
                   void (*work)(struct offload *offload), void (*done)(struct offload *offload))
{
    offload->work = work;
    offload->done = done;
    offload->home = home;
    offload->job.run = do_work;
    loop_post(away, &offload->job);
}
