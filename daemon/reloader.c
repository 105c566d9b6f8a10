#include "daemon/reloader.h"

#include <sys/stat.h>

#include "daemon/base/log.h"
#include "daemon/serve/users.h"
#include "proto/base/text.h"

static void log_change(const char *name, const char *value, bool live)
{
    if (live)
        log_info("%s is now %s", name, value);
    else
        log_warning("%s cannot be reloaded; restart kvd for it to become \"%s\"", name,
                    ESCAPED(value));
}

static enum status read_again(struct reloader *reloader, struct error *err)
{
    const char *file = reloader->source->file;
    struct stat info;

    /* A pipe would hang, or seem to be an empty file. */
    if (file && stat(file, &info) == 0 && !S_ISREG(info.st_mode))
        return FAIL(err, STATUS_INVALID, "%s is not a regular file", ESCAPED(file));
    if (settings_load(&reloader->reloaded, reloader->source, err))
        return err->status;
    if (reloader->in_force.disk_dir[0] && reloader->reloaded.when_full != WHEN_FULL_EVICT)
        return FAIL(
            err, STATUS_INVALID,
            "the disk tier that is running needs when_full = \"evict\"; restart kvd instead");
    return STATUS_OK;
}

static enum status prepare_reload(struct reloader *reloader, struct error *err)
{
    if (read_again(reloader, err))
        return err->status;
    reloader->next = reloader->in_force;
    settings_take_live(&reloader->next, &reloader->reloaded);
    return settings_check_reloaded(&reloader->next, reloader->in_force.secrets.first.present, err);
}

static void change_access(struct server *server, const struct settings *old,
                          const struct settings *fresh)
{
    struct error err;

    keyring_replace(&server->keyring, fresh->secrets);
    if (memcmp(&old->secrets, &fresh->secrets, sizeof old->secrets) != 0)
        log_info("the secrets have changed, and new sessions need %s",
                 fresh->secrets.second.present ? "one of the two" : "that of auth.secret_file");
    if (users_set(server, &fresh->users, &err) != STATUS_OK)
        log_error("%s; reload again", err.text);
}

enum status reloader_run(struct reloader *reloader, struct server *server, struct error *err)
{
    struct settings *settings = &reloader->in_force;

    if (prepare_reload(reloader, err))
        return err->status;
    settings_compare(settings, &reloader->reloaded, log_change);
    change_access(server, settings, &reloader->next);
    *settings = reloader->next;

    server_set_evict(server, settings->when_full == WHEN_FULL_EVICT);
    server_set_session_limits(server, settings->sessions_max, settings->sessions_memory);
    return STATUS_OK;
}
