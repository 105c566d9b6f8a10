/* The state of a worker's bulk path, and what its files offer each other. */
#pragma once

#include "daemon/bulk/bulk.h"
#include "daemon/bulk/move.h"

struct bulk {
    struct bulk_config config;
    struct list holders;     /* each lane's struct holds, the least lately checked first */
    struct list copies;      /* the moves that copy.c has yet to start all of */
    struct list gpu_batches; /* one for each GPU that has been used */
};
