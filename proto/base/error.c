#include "proto/base/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

const char *status_text(enum status status)
{
    switch (status) {
#define AS_CASE(name, number, text)                                                                \
    case STATUS_##name:                                                                            \
        return text;
        STATUSES(AS_CASE)
#undef AS_CASE
    case STATUS_AGAIN:
    case STATUS_CANCELLED:
        break;
    }
    return "unknown status";
}

void error_set(struct error *err, enum status status, const char *format, ...)
{
    /* An argument may be err's own text. */
    char text[ERROR_TEXT_SIZE] = "";
    int saved = errno;
    va_list args;

    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    memcpy(err->text, text, sizeof text);
    err->status = status;
    errno = saved;
}

void error_prefix(struct error *err, const char *format, ...)
{
    char context[ERROR_TEXT_SIZE];
    va_list args;

    va_start(args, format);
    vsnprintf(context, sizeof context, format, args);
    va_end(args);
    error_set(err, err->status, "%s: %s", context, err->text);
}
