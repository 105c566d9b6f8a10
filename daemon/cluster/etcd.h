/*
 * The map's key in etcd, through its JSON gateway. Calls block, as etcd_http.h says, and go
 * to the server that answered last, then to the others.
 *
 * Threads: one at a time.
 */
#pragma once

#include "daemon/cluster/agent.h"
#include "daemon/cluster/etcd_http.h"

struct etcd;

/* settings must outlive it. Connects to nothing yet. */
enum status etcd_open(const struct settings *settings, struct etcd **opened, struct error *err);
void etcd_close(struct etcd *etcd);

/* For messages: which key of which etcd. */
const char *etcd_map_name(const struct etcd *etcd);

/*
 * Sets *value with ETCD_READ, which lasts until the next call, and *why with the two failures. Its
 * status is STATUS_DENIED where only other settings or permissions can help.
 */
enum etcd_outcome etcd_run(struct etcd *etcd, const struct etcd_call *call,
                           const struct cancel *cancel, struct bytes *value, struct error *why);
