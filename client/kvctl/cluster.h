/* What the subcommands of `kvctl cluster` share. Each returns the exit status. */
#pragma once

#include "client/kvctl/members.h"
#include "client/kvctl/request.h"

/* cluster.c: prints the members, as a table or as JSON. */
int cluster_show(const struct request *request, const struct members_view *view);

/* What a command waits for. */
struct goal {
    bool (*is_reached)(const struct members_view *view, const void *context);
    const void *context;
    const char *missed; /* begins the message after a timeout */
};

/* cluster_wait.c. Tells of the progress meanwhile, and fails after --timeout without any. */
int cluster_await(struct request *request, const struct goal *goal);
int cluster_wait(struct request *request);

/* cluster_changes.c */
int cluster_remove(struct request *request);
int cluster_replicas(struct request *request);
int cluster_lease(struct request *request);
