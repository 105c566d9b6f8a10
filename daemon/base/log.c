#include "daemon/base/log.h"

#include <errno.h>
#include <jansson.h>
#include <limits.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "proto/base/bytes.h"
#include "proto/base/clock.h"
#include "proto/base/text.h"

enum {
    MESSAGE_SIZE = 1024,
    TEXT_SIZE = 1920, /* JSON may double it, and a line within PIPE_BUF never mixes with another */
    TIME_SIZE = 32,
    BURST = 30, /* messages from one call site in one window */
    WINDOW_S = 10
};

static const struct {
    const char *journal;
    const char *plain;
    const char *name;
} marks[] = {
    [LOG_LEVEL_ERROR] = {"<3>", "error: ", "error"},
    [LOG_LEVEL_WARNING] = {"<4>", "warning: ", "warning"},
    [LOG_LEVEL_INFO] = {"<6>", "", "info"},
    [LOG_LEVEL_DEBUG] = {"<7>", "debug: ", "debug"},
};

static _Atomic enum log_level threshold = LOG_LEVEL_INFO;
static _Atomic enum log_format line_format;
static pthread_mutex_t sites_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_once_t detected = PTHREAD_ONCE_INIT;
static bool to_journal;

void log_set_level(enum log_level level)
{
    atomic_store_explicit(&threshold, level, memory_order_relaxed);
}

void log_set_format(enum log_format format)
{
    atomic_store_explicit(&line_format, format, memory_order_relaxed);
}

/* The variable is inherited even where standard error is redirected, so compare the two. */
static void detect_journal(void)
{
    const char *stream = getenv("JOURNAL_STREAM");
    char ours[48];
    struct stat info;

    if (!stream || fstat(STDERR_FILENO, &info) != 0)
        return;
    snprintf(ours, sizeof ours, "%llu:%llu", (unsigned long long)info.st_dev,
             (unsigned long long)info.st_ino);
    to_journal = strcmp(stream, ours) == 0;
}

/* Whether the site may write now, and how many of its messages were dropped before this one. */
static bool admit(struct log_site *site, unsigned *dropped)
{
    uint64_t now_ns = clock_now_ns();

    pthread_mutex_lock(&sites_lock);
    if (now_ns >= site->window_end_ns) {
        *dropped = site->dropped;
        *site = (struct log_site){.window_end_ns = now_ns + WINDOW_S * NS_PER_S};
    }
    bool admitted = site->written < BURST;
    if (admitted)
        site->written++;
    else
        site->dropped++;
    pthread_mutex_unlock(&sites_lock);
    return admitted;
}

static char *format_time(char out[TIME_SIZE])
{
    uint64_t now_ms = clock_unix_ms();
    time_t seconds = (time_t)(now_ms / 1000);
    struct tm utc;
    size_t used = strftime(out, TIME_SIZE, "%FT%T", gmtime_r(&seconds, &utc));

    snprintf(out + used, TIME_SIZE - used, ".%03uZ", (unsigned)(now_ms % 1000));
    return out;
}

/* Backslashes stay as they are, because most users' text has been escaped once already. */
static size_t put_message(char *out, size_t capacity, const char *message)
{
    size_t used = 0;

    while (*message && used + sizeof "..." < capacity) {
        size_t length = strcspn(message, "\\");
        used += strlen(text_escape(out + used, capacity - used, message, length));
        message += length;
        if (*message && used + 1 < capacity)
            out[used++] = *message++;
    }
    return used;
}

static size_t put_text(char *out, size_t room, enum log_level level, const char *text,
                       unsigned dropped)
{
    char time[TIME_SIZE];
    size_t used = (size_t)(to_journal ? snprintf(out, room, "%s", text)
                                      : snprintf(out, room, "%s %s%s", format_time(time),
                                                 marks[level].plain, text));

    if (dropped > 0)
        used += (size_t)snprintf(out + used, room - used, " (%u like this were left out)", dropped);
    return used;
}

static size_t put_json(char *out, size_t room, enum log_level level, const char *text,
                       unsigned dropped)
{
    char time[TIME_SIZE];
    json_t *entry = json_pack("{ssssssso*}", "time", format_time(time), "level", marks[level].name,
                              "message", text, "left_out", dropped ? json_integer(dropped) : NULL);
    size_t size = json_dumpb(entry, out, room, JSON_COMPACT);

    json_decref(entry);
    return MIN(size, room);
}

static void write_line(enum log_level level, const char *message, unsigned dropped)
{
    bool is_json = atomic_load_explicit(&line_format, memory_order_relaxed) == LOG_FORMAT_JSON;
    char text[TEXT_SIZE];
    char line[PIPE_BUF];

    pthread_once(&detected, detect_journal);
    text[put_message(text, sizeof text - 1, message)] = '\0';
    size_t used = (size_t)snprintf(line, sizeof line, "%s", to_journal ? marks[level].journal : "");
    used +=
        (is_json ? put_json : put_text)(line + used, sizeof line - 1 - used, level, text, dropped);
    line[used++] = '\n';
    while (write(STDERR_FILENO, line, used) < 0 && errno == EINTR)
        continue;
}

void log_write(struct log_site *site, enum log_level level, const char *format, ...)
{
    int saved = errno;
    unsigned dropped = 0;

    if (level <= atomic_load_explicit(&threshold, memory_order_relaxed) && admit(site, &dropped)) {
        char message[MESSAGE_SIZE];
        va_list args;

        errno = saved;
        va_start(args, format);
        vsnprintf(message, sizeof message, format, args);
        va_end(args);
        write_line(level, message, dropped);
    }
    errno = saved;
}
