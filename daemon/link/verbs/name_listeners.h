/*
 * Meets clients by name. A name listener is a UD queue pair whose address is in the node's record
 * in the registry. A client publishes a record of its own queue pairs, and sends a listener a
 * request to meet, with the id of that record. A thread that may block then reads the record.
 *
 * Threads: the link's main loop, except where noted.
 */
#pragma once

#include "daemon/link/verbs/server_link.h"

/* Sets server_link->listeners, with one for each of its ports, and the host's presence. */
enum status name_listeners_open(struct server_link *server_link, struct error *err);

/* On the main thread. */
enum status name_listeners_start(struct name_listeners *listeners, struct error *err);

/* After ports_refresh(): brings the listeners and the presence up to date. False: call again. */
bool name_listeners_refresh(struct name_listeners *listeners);

/* Each takes NULL too. */
void name_listeners_stop(struct name_listeners *listeners);
bool name_listeners_are_idle(const struct name_listeners *listeners);

/*
 * On the main thread. The listeners must be idle, no connection may be left, and the link's main
 * loop must have stopped.
 */
void name_listeners_close(struct name_listeners *listeners);
