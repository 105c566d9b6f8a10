#include "daemon/serve/users.h"

#include <stdlib.h>

#include "daemon/base/log.h"
#include "daemon/serve/admission.h"
#include "daemon/serve/server_private.h"
#include "daemon/serve/session_private.h"

static struct user *user_at(struct list *node)
{
    return CONTAINER_OF(node, struct user, listed);
}

static struct user *create(const struct server *server, const char *name)
{
    size_t size = sizeof(struct user) + server->config.workers * sizeof(struct user_tally);
    struct user *user = aligned_alloc(CACHE_LINE, size);

    if (user) {
        memset(user, 0, size);
        memcpy(user->name, name, strlen(name) + 1);
        user->references = 1;
    }
    return user;
}

void user_release(struct user *user)
{
    if (user && atomic_fetch_sub(&user->references, 1) == 1) {
        explicit_bzero(&user->secrets, sizeof user->secrets);
        free(user);
    }
}

enum status users_open(struct server *server, struct error *err)
{
    struct user *administrator = create(server, "");

    if (!administrator)
        return FAIL(err, STATUS_NO_MEMORY, "out of memory for the server");
    list_append(&server_private(server)->users, &administrator->listed);
    return STATUS_OK;
}

void users_close(struct server *server)
{
    LIST_EACH (node, &server_private(server)->users)
        user_release(user_at(node));
}

/* With the lock held. */
static struct user *find(struct server_private *own, const char *name)
{
    LIST_EACH (node, &own->users) {
        if (strcmp(user_at(node)->name, name) == 0)
            return user_at(node);
    }
    return NULL;
}

struct user *users_find(struct server *server, const char *name, struct secret_pair *secrets)
{
    struct server_private *own = server_private(server);

    pthread_mutex_lock(&own->users_lock);
    struct user *user = find(own, name);
    if (user)
        user->references++;
    if (secrets)
        *secrets = user ? user->secrets : (struct secret_pair){0};
    pthread_mutex_unlock(&own->users_lock);
    return user;
}

/* With the lock held. */
static bool update(struct server *server, const struct listed_user *listed)
{
    struct user *user = find(server_private(server), listed->name);

    if (!user && (user = create(server, listed->name)))
        list_append(&server_private(server)->users, &user->listed);
    if (!user)
        return false;

    struct rule *unused = &user->rules[user->rule == user->rules];
    *unused = listed->rule;
    user->rule = unused;
    user->secrets = listed->secrets;
    return true;
}

static void end_if_removed(struct session *session, void *unused)
{
    (void)unused;
    if (session->own->user->is_removed)
        session_end_soon(session);
}

static void do_nothing(void *unused)
{
    (void)unused;
}

static void warn_of_shared_secrets(const struct user_list *list)
{
    for (const struct listed_user *at = list->items; at < list->items + list->count; at++) {
        for (const struct listed_user *other = list->items; other < at; other++)
            if (secret_equal(&at->secrets.first, &other->secrets.first))
                log_warning("the users \"%s\" and \"%s\" have the same secret, so each can act as "
                            "the other; give each its own",
                            other->name, at->name);
    }
}

enum status users_set(struct server *server, const struct user_list *list, struct error *err)
{
    struct server_private *own = server_private(server);
    bool has_all = true;

    warn_of_shared_secrets(list);
    pthread_mutex_lock(&own->users_lock);
    LIST_EACH (node, &own->users) {
        struct user *user = user_at(node);

        if (user->name[0] && !user_list_find(list, user->name)) {
            log_info("the user \"%s\" is removed, and its sessions end", user->name);
            user->is_removed = true;
            list_remove(node);
            user_release(user);
        }
    }
    for (uint32_t i = 0; i < list->count; i++)
        has_all &= update(server, &list->items[i]);
    pthread_mutex_unlock(&own->users_lock);

    admission_visit(server, end_if_removed, NULL);
    /* After this no worker reads the old rules, which the next call overwrites. */
    for (uint32_t i = 0; i < server->config.workers && list->count > 0; i++)
        loop_call(&server->workers[i]->loop, do_nothing, NULL);
    return has_all ? STATUS_OK : FAIL(err, STATUS_NO_MEMORY, "out of memory for new users");
}

size_t users_read_totals(struct server *server, struct user_totals totals[USERS_MOST + 1])
{
    struct server_private *own = server_private(server);
    struct user_totals *next = totals;

    pthread_mutex_lock(&own->users_lock);
    LIST_EACH (node, &own->users) {
        const struct user *user = user_at(node);

        *next = (struct user_totals){0};
        memcpy(next->name, user->name, sizeof next->name);
        for (uint32_t i = 0; i < server->config.workers; i++) {
            next->ops += counter_read(&user->tallies[i].ops);
            next->denials += counter_read(&user->tallies[i].denials);
        }
        next++;
    }
    pthread_mutex_unlock(&own->users_lock);
    return (size_t)(next - totals);
}
