/*
 * Reads a connection's control channels, and moves it to its spare way when the first one fails.
 *
 * Threads: the link's main loop.
 */
#pragma once

#include "daemon/link/verbs/connection.h"

/* For way_create(). */
extern const struct nic_user control_user;

/* Takes what a way's channel has. The session may end during the call. */
void control_poll(struct way *way);

/* Probes both ways. */
void control_keep_alive(struct connection *connection, uint64_t now_ns);

void control_drop_spare(struct connection *connection);
