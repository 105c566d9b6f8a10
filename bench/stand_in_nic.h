/*
 * A NIC that completes each work request at once, and touches none of its bytes. A program that
 * links this gets these verbs in place of libibverbs's, as far as a rail and its mover use them.
 */
#pragma once

#include <infiniband/verbs.h>

extern struct ibv_context stand_in_nic;
