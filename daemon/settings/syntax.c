#include "daemon/settings/syntax.h"

#include <stdlib.h>

#include "proto/base/text.h"

enum { MAX_FILE_SIZE = 1 << 20 };

enum status syntax_blame(const char *path, int line, struct error *err)
{
    error_prefix(err, "%s:%d", ESCAPED(path), line);
    return err->status;
}

static void restore_dots(char *text)
{
    while ((text = strchr(text, PREPARED_DOT)))
        *text = '.';
}

char *syntax_name(char name[SYNTAX_NAME_SIZE], const char *group, const config_setting_t *node)
{
    snprintf(name, SYNTAX_NAME_SIZE, "%s%s%s", group, *group ? "." : "", config_setting_name(node));
    restore_dots(name);
    return name;
}

/* Prepared text has the right shape, so libconfig's complaint is about the name on that line. */
static enum status refuse(const config_t *config, const char *prepared, struct error *err)
{
    const char *name = prepared;
    const char *cause = config_error_text(config);

    for (int line = 1; line < config_error_line(config) && strchr(name, '\n'); line++)
        name = strchr(name, '\n') + 1;
    char shown[SYNTAX_NAME_SIZE];
    text_escape(shown, sizeof shown, name, strcspn(name, "\n"));
    restore_dots(shown);
    return FAIL(err, STATUS_INVALID, "%s in '%s'%s", cause, shown,
                strstr(cause, "duplicate") ? "; give each setting and each group once" : "");
}

enum status syntax_parse(config_t *config, const char *path, struct bytes text, enum syntax syntax,
                         struct error *err)
{
    char *prepared = NULL;
    int line = 1;
    enum status status = STATUS_OK;

    if (settings_prepare(text, syntax, &prepared, &line, err))
        return syntax_blame(path, line, err);
    config_init(config);
    if (!config_read_string(config, prepared)) {
        status = refuse(config, prepared, err);
        syntax_blame(path, config_error_line(config), err);
        config_destroy(config);
    }
    free(prepared);
    return status;
}

enum status syntax_read_file(const char *path, const char *what, struct bytes *text,
                             struct error *err)
{
    uint8_t *data = malloc(MAX_FILE_SIZE + 1);
    FILE *file = data ? fopen(path, "re") : NULL;
    size_t size = file ? fread(data, 1, MAX_FILE_SIZE + 1, file) : 0;
    enum status status = STATUS_OK;

    if (!file || ferror(file))
        status = FAIL(err, STATUS_INVALID, "%s: cannot read the %s: %m", ESCAPED(path), what);
    else if (size > MAX_FILE_SIZE)
        status = FAIL(err, STATUS_INVALID, "%s: over 1 MiB, so this is not a %s file",
                      ESCAPED(path), what);
    if (file)
        fclose(file);
    if (status == STATUS_OK)
        *text = bytes_of(data, size);
    else
        free(data);
    return status;
}
