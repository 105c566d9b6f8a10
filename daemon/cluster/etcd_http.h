/* One POST at a time to an etcd server, over a connection that is kept. Threads: one at a time. */
#pragma once

#include "daemon/settings/settings.h"

enum {
    /* A call gets the least at first, and more while etcd is slow. Half of it is for connecting. */
    HTTP_LEAST_CALL_MS = 2000,
    HTTP_MOST_CALL_MS = 16000,
    HTTP_MOST_REPLY = 4 << 20, /* any value that etcd takes by default fits, in base64 */
    HTTP_TOKEN_SIZE = 4096
};

/* Asked many times a second while a call waits. */
struct cancel {
    bool (*wanted)(const struct cancel *cancel);
};

struct http_reply {
    /* How often the request began to leave. libcurl repeats one whose kept connection was dead. */
    uint32_t sends;
    long status;
    struct bytes body; /* lasts until the next call */
};

struct http;

/* Takes the TLS files from settings. */
enum status http_open(const struct settings *settings, struct http **opened, struct error *err);
void http_close(struct http *http);

/*
 * token may be "". Sets reply->sends even if it fails: with STATUS_DENIED for a fault in the TLS
 * settings of either end, and STATUS_UNAVAILABLE where trying again may help.
 */
enum status http_post(struct http *http, const char *url, const char *token, const char *body,
                      const struct cancel *cancel, struct http_reply *reply, struct error *err);
