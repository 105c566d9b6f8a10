#include "daemon/settings/table.h"

#include "proto/base/text.h"

const struct setting setting_table[SETTING_COUNT] = {
#define AS_ROW(field, name, kind, initial, range, reload, help)                                    \
    {name,                                                                                         \
     offsetof(struct settings, field),                                                             \
     sizeof(kind##_value),                                                                         \
     &kind##_kind,                                                                                 \
     initial,                                                                                      \
     range,                                                                                        \
     SETTING_##reload,                                                                             \
     help},
    SETTINGS(AS_ROW)
#undef AS_ROW
};

const struct setting *setting_in_group(const char *group)
{
    size_t length = strlen(group);

    for (const struct setting *row = setting_table; row < setting_table + SETTING_COUNT; row++) {
        if (strncmp(row->name, group, length) == 0 && row->name[length] == '.')
            return row;
    }
    return NULL;
}

const struct setting *setting_find(const char *name, struct error *err)
{
    for (const struct setting *row = setting_table; row < setting_table + SETTING_COUNT; row++) {
        if (strcmp(row->name, name) == 0)
            return row;
    }

    const struct setting *meant = setting_suggest(name);
    if (meant)
        error_set(err, STATUS_INVALID,
                  "unknown setting \"%s\"; did you mean \"%s\"? kvd --help lists them all",
                  ESCAPED(name), meant->name);
    else
        error_set(err, STATUS_INVALID, "unknown setting \"%s\"; kvd --help lists them all",
                  ESCAPED(name));
    return NULL;
}

enum status setting_blame(const struct settings *settings, enum setting_id id, struct error *err)
{
    int origin = settings->origins[id];
    const char *name = setting_table[id].name;

    if (origin > 0)
        error_prefix(err, "%s:%d: %s", ESCAPED(settings->file), origin, name);
    else
        error_prefix(err, "%s%s", origin == ORIGIN_OPTION ? "-o " : "", name);
    return err->status;
}

enum status setting_assign(struct settings *settings, const struct setting *setting,
                           const char *text, int origin, struct error *err)
{
    enum setting_id id = (enum setting_id)(setting - setting_table);
    void *value = (char *)settings + setting->offset;
    char trimmed[SETTING_TEXT_SIZE];

    settings->origins[id] = origin;
    memset(value, 0, setting->size);
    if (strlen(text) >= sizeof trimmed)
        error_set(err, STATUS_INVALID, "the value has more than %zu bytes", sizeof trimmed - 1);
    else if (setting->kind->parse(setting->range, copy_trimmed(trimmed, text, strlen(text)), value,
                                  err) == STATUS_OK)
        return STATUS_OK;
    return setting_blame(settings, id, err);
}

char *setting_format(const struct settings *settings, const struct setting *setting,
                     char out[SETTING_TEXT_SIZE])
{
    out[0] = '\0';
    setting->kind->format(setting->range, (const char *)settings + setting->offset, out);
    return out;
}

void settings_init(struct settings *settings)
{
    struct error unused;

    memset(settings, 0, sizeof *settings);
    settings->socket_gid = (gid_t)-1;
    for (const struct setting *row = setting_table; row < setting_table + SETTING_COUNT; row++)
        setting_assign(settings, row, row->initial, ORIGIN_DEFAULT, &unused);
}

enum status settings_override(struct settings *settings, const char *option, struct error *err)
{
    const char *equals = strchr(option, '=');
    char name[SETTING_TEXT_SIZE];
    char unquoted[SETTING_TEXT_SIZE];

    if (!equals || equals - option >= SETTING_TEXT_SIZE)
        return FAIL(err, STATUS_INVALID, "-o %s: write it as NAME=VALUE, like -o memory=4G",
                    ESCAPED(option));
    const struct setting *setting =
        setting_find(copy_trimmed(name, option, (size_t)(equals - option)), err);
    if (!setting) {
        error_prefix(err, "-o");
        return err->status;
    }

    /* Quotes that were copied from a file along with the value are not part of it. */
    const char *text = equals + 1;
    size_t length = strlen(text);
    if (length >= 2 && length < sizeof unquoted && text[0] == '"' && text[length - 1] == '"')
        text = copy_trimmed(unquoted, text + 1, length - 2);
    return setting_assign(settings, setting, text, ORIGIN_OPTION, err);
}

void settings_compare(const struct settings *old, const struct settings *fresh,
                      void (*changed)(const char *name, const char *value, bool live))
{
    char before[SETTING_TEXT_SIZE];
    char after[SETTING_TEXT_SIZE];

    for (const struct setting *row = setting_table; row < setting_table + SETTING_COUNT; row++) {
        if (strcmp(setting_format(old, row, before), setting_format(fresh, row, after)) != 0)
            changed(row->name, after, row->reload == SETTING_LIVE);
    }
}

void settings_take_live(struct settings *settings, const struct settings *from)
{
    settings->secrets = from->secrets;
    settings->users = from->users;
    for (const struct setting *row = setting_table; row < setting_table + SETTING_COUNT; row++) {
        if (row->reload == SETTING_LIVE)
            memcpy((char *)settings + row->offset, (const char *)from + row->offset, row->size);
    }
}
