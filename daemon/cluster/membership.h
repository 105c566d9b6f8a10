/*
 * Holds storage.dir to the cluster that it belongs to. As a service it opens before the data is
 * loaded, and refuses a directory that must stay untouched. It closes after the data is saved, and
 * then notes that the run ended cleanly.
 */
#pragma once

#include "daemon/cluster/etcd.h"
#include "daemon/serve/service.h"

/* What it hands to the agent's service, through service_host. It frees all of this. */
struct membership {
    struct service_host *host;
    struct etcd *etcd;
    struct bytes note;      /* as the start found it, or empty */
    struct bytes last_note; /* set by the agent's service as it closes */
};

extern const struct service membership_service;

/* Fails if storage.dir belongs to a managed cluster, and the settings name none. Takes no lock. */
enum status membership_check(const struct settings *settings, struct error *err);

/* What a start that waits has said so far. Zero it. */
struct waiting {
    uint64_t told_ns;
    uint64_t logged_ns;
};

/* Tells the log and the supervisor now and then, and pauses. False if kvd is to stop instead. */
bool membership_wait(struct waiting *waiting, const char *cause, uint64_t pause_ns);
