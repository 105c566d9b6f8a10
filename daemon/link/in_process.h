/*
 * Lanes whose other end is inside the daemon: a TCP connection's, or a front's. That end writes
 * the request ring and reads the reply ring from the session's owner, as a client would.
 */
#pragma once

#include "daemon/serve/lane.h"
#include "proto/base/clock.h"

/* Such lanes are woken directly, so this is only how long a worker spins after serving one. */
#define IN_PROCESS_PARK_NS (100 * NS_PER_US)

/* A link's open_lane. */
void in_process_open_lane(struct session *session, struct lane *lane);

/* For its destroy. */
void in_process_free_lanes(struct session *session);

/* Tells the worker which reply frames the client is done with. */
void in_process_acknowledge(struct lane *lane, uint32_t ack);
