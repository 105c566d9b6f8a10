#include "daemon/settings/users.h"

#include <stdlib.h>

#include "daemon/settings/kinds.h"
#include "daemon/settings/syntax.h"
#include "proto/base/text.h"

#define EXAMPLE "users = ( { name = \"web\"; secret_file = \"web.secret\"; prefix = \"web:\"; } );"

struct reader {
    struct user_list *list;
    enum status (*read_secret)(struct secret *secret, const char *path, struct error *err);
    const config_setting_t *at; /* what a failure is about */
    struct error *err;
};

#define REFUSE(reader, ...) FAIL((reader)->err, STATUS_INVALID, __VA_ARGS__)

const struct listed_user *user_list_find(const struct user_list *list, const char *name)
{
    for (uint32_t i = 0; i < list->count; i++) {
        if (strcmp(list->items[i].name, name) == 0)
            return &list->items[i];
    }
    return NULL;
}

static enum status read_name(struct reader *reader, const char *text, struct listed_user *user)
{
    const struct listed_user *twin = user_list_find(reader->list, text);

    if (!placement_name_is_valid(text))
        return REFUSE(reader,
                      "\"%s\" cannot name a user; use 1 to %d letters, digits, '.', '_' or '-'",
                      ESCAPED(text), WIRE_NAME_SIZE - 1);
    if (twin)
        return REFUSE(reader, "the user \"%s\" is on line %d already; keep one", text, twin->line);
    memcpy(user->name, text, strlen(text) + 1);
    return STATUS_OK;
}

static enum status read_prefix(struct reader *reader, const char *text, struct rule *rule)
{
    size_t size = strlen(text);

    if (size > USER_MAX_PREFIX)
        return REFUSE(reader, "a prefix has at most %d bytes, and this has %zu", USER_MAX_PREFIX,
                      size);
    rule->prefix_size = (uint32_t)size;
    memcpy(rule->prefix, text, size);
    return STATUS_OK;
}

static enum status read_field(struct reader *reader, const char *name, const char *text,
                              struct listed_user *user)
{
    if (!text)
        return REFUSE(reader, "%s takes one value, not a list or a group", name);
    if (strcmp(name, "name") == 0)
        return read_name(reader, text, user);
    if (strcmp(name, "prefix") == 0)
        return read_prefix(reader, text, &user->rule);
    if (strcmp(name, "secret_file") == 0)
        return reader->read_secret(&user->secrets.first, text, reader->err);
    if (strcmp(name, "second_secret_file") == 0)
        return text[0] ? reader->read_secret(&user->secrets.second, text, reader->err) : STATUS_OK;
    if (strcmp(name, "read_only") != 0)
        return REFUSE(reader,
                      "unknown field \"%s\"; a user has name, secret_file, second_secret_file, "
                      "prefix and read_only",
                      name);
    if (flag_kind.parse("", text, &user->rule.read_only, reader->err) == STATUS_OK)
        return STATUS_OK;
    error_prefix(reader->err, "read_only");
    return reader->err->status;
}

static enum status read_user(struct reader *reader, const config_setting_t *group)
{
    struct user_list *list = reader->list;
    struct listed_user *user = &list->items[list->count];

    reader->at = group;
    if (list->count == USERS_MOST)
        return REFUSE(reader, "there are more than %d users; list fewer", USERS_MOST);
    if (!config_setting_is_group(group))
        return REFUSE(reader, "each user is a group between { and }, as in " EXAMPLE);
    user->line = (int)config_setting_source_line(group);
    for (int i = 0; i < config_setting_length(group); i++) {
        char name[SYNTAX_NAME_SIZE];

        reader->at = config_setting_get_elem(group, (unsigned)i);
        if (read_field(reader, syntax_name(name, "", reader->at),
                       config_setting_get_string(reader->at), user))
            return reader->err->status;
    }
    reader->at = group;
    if (!user->name[0] || !user->secrets.first.present)
        return REFUSE(reader, "this user has no %s; write it as in " EXAMPLE,
                      user->name[0] ? "secret_file" : "name");
    list->count++;
    return STATUS_OK;
}

/* A file that was saved only in part must not pass for one with no users. */
static enum status read_root(struct reader *reader, const config_setting_t *root)
{
    const config_setting_t *users = config_setting_get_member(root, "users");
    char name[SYNTAX_NAME_SIZE];

    for (int i = 0; i < config_setting_length(root); i++) {
        reader->at = config_setting_get_elem(root, (unsigned)i);
        if (reader->at != users)
            return REFUSE(reader, "unknown setting \"%s\"; this file has only " EXAMPLE,
                          syntax_name(name, "", reader->at));
    }
    if (!users)
        return REFUSE(reader, "the list of users is missing; for none, write users = ();");
    if (!config_setting_is_list(users) && !config_setting_is_array(users))
        return REFUSE(reader, "users takes a list between ( and ), as in " EXAMPLE);
    for (int i = 0; i < config_setting_length(users); i++) {
        if (read_user(reader, config_setting_get_elem(users, (unsigned)i)))
            return reader->err->status;
    }
    return STATUS_OK;
}

enum status user_list_parse(struct user_list *list, const char *path, struct bytes text,
                            enum status (*read_secret)(struct secret *, const char *,
                                                       struct error *),
                            struct error *err)
{
    struct reader reader = {.list = list, .read_secret = read_secret, .err = err};
    config_t config;

    memset(list, 0, sizeof *list);
    if (syntax_parse(&config, path, text, SYNTAX_LISTS_OF_GROUPS, err))
        return err->status;
    enum status status = read_root(&reader, config_root_setting(&config));
    if (status != STATUS_OK)
        syntax_blame(path, reader.at ? (int)config_setting_source_line(reader.at) : 1, err);
    config_destroy(&config);
    return status;
}

enum status user_list_load(struct user_list *list, const char *path, struct error *err)
{
    struct bytes text;

    if (syntax_read_file(path, "users", &text, err))
        return err->status;
    enum status status = user_list_parse(list, path, text, secret_from_file, err);
    free((void *)text.data);
    return status;
}
