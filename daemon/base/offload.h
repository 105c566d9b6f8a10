/* Work that may block: one loop has another do it, and is told when it is done. */
#pragma once

#include "daemon/base/loop.h"

struct offload {
    void (*work)(struct offload *offload); /* runs on the other loop */
    /* Runs on the first loop afterwards. It may free the offload, or start it again. */
    void (*done)(struct offload *offload);
    struct loop *home;
    struct job job;
};

void offload_start(struct offload *offload, struct loop *home, struct loop *away,
                   void (*work)(struct offload *offload), void (*done)(struct offload *offload));
