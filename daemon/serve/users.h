/*
 * The users that a server knows. A session keeps its user to the end. A rule that changes holds for
 * the open sessions too, and those of a user that is removed are ended.
 */
#pragma once

#include "daemon/base/counters.h"
#include "daemon/settings/users.h"
#include "proto/base/list.h"

struct server;

/* What a user has done at one worker, which alone writes it. */
struct user_tally {
    _Alignas(CACHE_LINE) _Atomic uint64_t ops;
    _Atomic uint64_t denials;
};

struct user {
    char name[WIRE_NAME_SIZE]; /* "" for the administrator */
    /* NULL for the administrator. Only workers read it, and none keeps it beyond a turn. */
    _Atomic(const struct rule *) rule;
    atomic_bool is_removed;

    /* For users.c. */
    atomic_uint references;
    struct list listed;
    struct secret_pair secrets;
    struct rule rules[2];

    struct user_tally tallies[]; /* by worker */
};

/* For server.c: makes the administrator, once the number of workers is known. */
enum status users_open(struct server *server, struct error *err);
void users_close(struct server *server);

/* The main thread, before or while the server runs. Fails only for lack of memory. */
enum status users_set(struct server *server, const struct user_list *list, struct error *err);

/* Any thread. A new reference, or NULL. Unless `secrets` is NULL, it gets the user's own. */
struct user *users_find(struct server *server, const char *name, struct secret_pair *secrets);

/* Any thread. Takes NULL too. */
void user_release(struct user *user);

struct user_totals {
    char name[WIRE_NAME_SIZE];
    uint64_t ops;
    uint64_t denials;
};

/* Any thread. The administrator comes first. Returns their number. */
size_t users_read_totals(struct server *server, struct user_totals totals[USERS_MOST + 1]);
