#include "daemon/settings/access.h"

#include "daemon/settings/syntax.h"
#include "daemon/settings/table.h"
#include "proto/base/text.h"

#define MAKE_ONE "set auth.secret_file too (`kvctl secret FILE` makes one)"

static bool holds(const struct secret_pair *secrets, const struct secret *secret)
{
    return secret->present &&
           (secret_equal(secret, &secrets->first) || secret_equal(secret, &secrets->second));
}

static enum status check_users(const struct settings *settings, struct error *err)
{
    const struct user_list *users = &settings->users;

    if (settings->auth_allow_anonymous)
        return REFUSE(settings, auth_users_file, err,
                      "with auth.allow_anonymous, a user could do everything by giving no name; "
                      "set only one of them");
    for (const struct listed_user *at = users->items; at < users->items + users->count; at++) {
        if (holds(&settings->secrets, &at->secrets.first) ||
            holds(&settings->secrets, &at->secrets.second)) {
            error_set(err, STATUS_INVALID,
                      "the user \"%s\" has the cluster's own secret, and so every right; give it "
                      "another (`kvctl secret FILE` makes one)",
                      at->name);
            return syntax_blame(settings->auth_users_file, at->line, err);
        }
    }
    if (settings->memcached_listen.count > 0 && !settings->memcached_user[0])
        return REFUSE(settings, memcached_listen, err,
                      "this protocol has no login, so it would bypass the users' rules; set "
                      "memcached.user to the user whose rules it follows, and restart kvd");
    return STATUS_OK;
}

static enum status check_access(const struct settings *settings, struct error *err)
{
    bool has_secret = settings->secrets.first.present;

    if (!has_secret && settings->secrets.second.present)
        return REFUSE(settings, auth_second_secret_file, err,
                      "there is no first secret; " MAKE_ONE);
    if (!has_secret && settings->tls_required)
        return REFUSE(settings, tls_required, err, "TLS needs a secret; " MAKE_ONE);
    if (!has_secret && settings->auth_users_file[0])
        return REFUSE(settings, auth_users_file, err,
                      "without a secret for the administrator, anyone could be it; " MAKE_ONE);
    if (settings->memcached_user[0] && !user_list_find(&settings->users, settings->memcached_user))
        return REFUSE(settings, memcached_user, err,
                      "there is no user \"%s\"; list it in auth.users_file",
                      settings->memcached_user);
    return settings->auth_users_file[0] ? check_users(settings, err) : STATUS_OK;
}

enum status access_finish(struct settings *settings, struct error *err)
{
    if (settings->auth_secret_file[0] &&
        secret_from_file(&settings->secrets.first, settings->auth_secret_file, err))
        return setting_blame(settings, SETTING_auth_secret_file, err);
    if (settings->auth_second_secret_file[0] &&
        secret_from_file(&settings->secrets.second, settings->auth_second_secret_file, err))
        return setting_blame(settings, SETTING_auth_second_secret_file, err);
    if (settings->auth_users_file[0] &&
        user_list_load(&settings->users, settings->auth_users_file, err))
        return err->status;
    return check_access(settings, err);
}

enum status settings_check_reloaded(const struct settings *settings, bool had_secret,
                                    struct error *err)
{
    if (settings->secrets.first.present != had_secret)
        return FAIL(err, STATUS_INVALID,
                    "a reload can change the secret, but cannot %s; restart kvd for that",
                    had_secret ? "remove it" : "add the first");
    return check_access(settings, err);
}
