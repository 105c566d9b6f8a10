#include "daemon/cluster/etcd_http.h"

#include <curl/curl.h>
#include <stdlib.h>

#include "proto/base/text.h"

enum { CANCEL_CHECK_MS = 50 };

struct http {
    CURLM *multi; /* only so that a call can be given up at once */
    CURL *easy;
    long patience_ms;
    uint32_t sends;
    uint8_t *body;
    size_t body_size;
    char error[CURL_ERROR_SIZE];
};

static size_t take_body(char *data, size_t one, size_t size, void *context)
{
    struct http *http = context;
    uint8_t *grown = size <= HTTP_MOST_REPLY - http->body_size
                         ? realloc(http->body, http->body_size + size + 1)
                         : NULL;

    (void)one;
    if (!grown)
        return 0;
    memcpy(grown + http->body_size, data, size);
    http->body = grown;
    http->body_size += size;
    return size;
}

/* NOLINTNEXTLINE(readability-non-const-parameter): the type is libcurl's */
static int count_send(void *context, char *peer, char *local, int peer_port, int local_port)
{
    (void)peer, (void)local, (void)peer_port, (void)local_port;
    ((struct http *)context)->sends++;
    return CURL_PREREQFUNC_OK;
}

static bool set_file(CURL *easy, CURLoption option, const char *path)
{
    return path[0] == '\0' || curl_easy_setopt(easy, option, path) == CURLE_OK;
}

static bool set_options(struct http *http, const struct settings *settings)
{
    CURL *easy = http->easy;

#if CURL_AT_LEAST_VERSION(7, 87, 0)
    /* Else a call that is given up still waits for the resolver. */
    curl_easy_setopt(easy, CURLOPT_QUICK_EXIT, 1L);
#endif
    /* A cluster's own authority is the only one that may vouch for its etcd. */
    if (settings->cluster_etcd_ca[0])
        curl_easy_setopt(easy, CURLOPT_CAPATH, NULL);
    return !curl_easy_setopt(easy, CURLOPT_PROXY, "") &&
           !curl_easy_setopt(easy, CURLOPT_NOSIGNAL, 1L) &&
           !curl_easy_setopt(easy, CURLOPT_HTTP_VERSION, (long)CURL_HTTP_VERSION_1_1) &&
           !curl_easy_setopt(easy, CURLOPT_ERRORBUFFER, http->error) &&
           !curl_easy_setopt(easy, CURLOPT_WRITEFUNCTION, take_body) &&
           !curl_easy_setopt(easy, CURLOPT_WRITEDATA, http) &&
           !curl_easy_setopt(easy, CURLOPT_PREREQFUNCTION, count_send) &&
           !curl_easy_setopt(easy, CURLOPT_PREREQDATA, http) &&
           /* Else OpenSSL would ask the terminal for the password of an encrypted key. */
           !curl_easy_setopt(easy, CURLOPT_KEYPASSWD, "") &&
           set_file(easy, CURLOPT_CAINFO, settings->cluster_etcd_ca) &&
           set_file(easy, CURLOPT_SSLCERT, settings->cluster_etcd_cert) &&
           set_file(easy, CURLOPT_SSLKEY, settings->cluster_etcd_key);
}

enum status http_open(const struct settings *settings, struct http **opened, struct error *err)
{
    struct http *http = calloc(1, sizeof *http);

    if (!http || curl_global_init(CURL_GLOBAL_DEFAULT) != CURLE_OK) {
        free(http);
        return FAIL(err, STATUS_NO_MEMORY, "no memory to start libcurl; free some");
    }
    http->patience_ms = HTTP_LEAST_CALL_MS;
    http->multi = curl_multi_init();
    http->easy = curl_easy_init();
    if (!http->multi || !http->easy || !set_options(http, settings)) {
        http_close(http);
        return FAIL(err, STATUS_UNSUPPORTED,
                    "cannot set up libcurl; install version 7.80 or later, with TLS");
    }
    *opened = http;
    return STATUS_OK;
}

void http_close(struct http *http)
{
    curl_easy_cleanup(http->easy);
    curl_multi_cleanup(http->multi);
    curl_global_cleanup();
    free(http->body);
    free(http);
}

static CURLcode perform(struct http *http, const struct cancel *cancel)
{
    CURLcode result = CURLE_ABORTED_BY_CALLBACK;
    CURLMcode trouble = curl_multi_add_handle(http->multi, http->easy);
    int count;

    while (trouble == CURLM_OK && !cancel->wanted(cancel)) {
        trouble = curl_multi_perform(http->multi, &count);

        const CURLMsg *done = curl_multi_info_read(http->multi, &count);
        if (done) {
            result = done->data.result;
            break;
        }
        if (trouble == CURLM_OK)
            trouble = curl_multi_poll(http->multi, NULL, 0, CANCEL_CHECK_MS, NULL);
    }
    curl_multi_remove_handle(http->multi, http->easy);
    return trouble == CURLM_OK ? result : CURLE_OUT_OF_MEMORY;
}

static enum status explain(const struct http *http, CURLcode result, struct error *err)
{
    const char *cause = ESCAPED(http->error[0] ? http->error : curl_easy_strerror(result));

    /* In TLS 1.3 a server refuses a certificate after the handshake, so only the text tells. */
    if (strstr(cause, "alert") && (strstr(cause, "certificate") || strstr(cause, "unknown ca")))
        return FAIL(err, STATUS_DENIED,
                    "it refuses this node's certificate (%s); set cluster.etcd_cert and "
                    "cluster.etcd_key to one that etcd trusts",
                    cause);
    switch (result) {
    case CURLE_ABORTED_BY_CALLBACK:
        return FAIL(err, STATUS_CANCELLED, "the call was given up, since kvd is stopping");
    case CURLE_PEER_FAILED_VERIFICATION:
    case CURLE_SSL_CACERT_BADFILE:
        return FAIL(err, STATUS_DENIED,
                    "its certificate cannot be verified (%s); set cluster.etcd_ca to the authority "
                    "that signed it, and use a host name that it lists",
                    cause);
    case CURLE_SSL_CERTPROBLEM:
    case CURLE_BAD_FUNCTION_ARGUMENT:
        return FAIL(err, STATUS_DENIED,
                    "this node's certificate is unusable (%s); cluster.etcd_cert and "
                    "cluster.etcd_key must be a pair of PEM files, with no password",
                    cause);
    case CURLE_WRITE_ERROR:
        return FAIL(err, STATUS_PROTOCOL,
                    "its reply has more than %d MiB; check that cluster.etcd names an etcd",
                    HTTP_MOST_REPLY >> 20);
    case CURLE_SSL_CONNECT_ERROR:
    case CURLE_GOT_NOTHING:
    case CURLE_RECV_ERROR:
    case CURLE_UNSUPPORTED_PROTOCOL:
        return FAIL(err, STATUS_UNAVAILABLE,
                    "it broke off (%s); check that etcd runs, and whether it takes http:// or "
                    "https://",
                    cause);
    default:
        return FAIL(err, STATUS_UNAVAILABLE,
                    "it does not answer (%s); start etcd, or correct cluster.etcd", cause);
    }
}

/* With a fixed timeout, an etcd that is merely slow would never get a call through. */
static void adapt_patience(struct http *http, CURLcode result)
{
    long wanted_ms = http->patience_ms;
    curl_off_t taken_us = 0;

    if (result == CURLE_OPERATION_TIMEDOUT)
        wanted_ms *= 2;
    else if (result == CURLE_OK && !curl_easy_getinfo(http->easy, CURLINFO_TOTAL_TIME_T, &taken_us))
        wanted_ms = MAX(wanted_ms / 2, 4 * taken_us / 1000);
    http->patience_ms = MIN(MAX(wanted_ms, (long)HTTP_LEAST_CALL_MS), (long)HTTP_MOST_CALL_MS);
}

enum status http_post(struct http *http, const char *url, const char *token, const char *body,
                      const struct cancel *cancel, struct http_reply *reply, struct error *err)
{
    /* libcurl leaves out a header that has no value. hasleader spares a wait for a quorum. */
    char authorization[HTTP_TOKEN_SIZE + sizeof "Authorization: "];
    struct curl_slist headers[] = {
        {authorization, &headers[1]},
        {(char[]){"Content-Type: application/json"}, &headers[2]},
        {(char[]){"Grpc-Metadata-hasleader: true"}, &headers[3]},
        {(char[]){"Expect:"}, NULL},
    };
    CURLcode result = CURLE_OUT_OF_MEMORY;

    snprintf(authorization, sizeof authorization, "Authorization: %s", token);
    http->sends = 0;
    http->body_size = 0;
    http->error[0] = '\0';
    if (!curl_easy_setopt(http->easy, CURLOPT_URL, url) &&
        !curl_easy_setopt(http->easy, CURLOPT_CONNECTTIMEOUT_MS, http->patience_ms / 2) &&
        !curl_easy_setopt(http->easy, CURLOPT_TIMEOUT_MS, http->patience_ms) &&
        !curl_easy_setopt(http->easy, CURLOPT_HTTPHEADER, headers) &&
        !curl_easy_setopt(http->easy, CURLOPT_POSTFIELDS, body))
        result = perform(http, cancel);
    adapt_patience(http, result);

    *reply =
        (struct http_reply){.sends = http->sends, .body = bytes_of(http->body, http->body_size)};
    curl_easy_getinfo(http->easy, CURLINFO_RESPONSE_CODE, &reply->status);
    return result == CURLE_OK ? STATUS_OK : explain(http, result, err);
}
