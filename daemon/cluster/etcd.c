#include "daemon/cluster/etcd.h"

#include <jansson.h>
#include <sodium.h>
#include <stdlib.h>

#include "proto/base/text.h"

enum { KEY_SIZE = WIRE_NAME_SIZE + 16, BASE64 = sodium_base64_VARIANT_ORIGINAL };

/* gRPC's codes. */
enum { CODE_INVALID = 3, CODE_DENIED = 7, CODE_FULL = 8, CODE_NOT_NOW = 9, CODE_BAD_TOKEN = 16 };

struct etcd {
    const struct settings *settings;
    struct http *http;
    uint32_t server; /* the one to try first */
    char token[HTTP_TOKEN_SIZE];
    uint8_t *value;
    char key[KEY_SIZE];
    char map_name[KEY_SIZE + URL_TEXT_SIZE + 32];
};

/* One call's dealings with one server. */
struct attempt {
    struct etcd *etcd;
    const struct cancel *cancel;
    char url[URL_TEXT_SIZE];
    struct error *why;

    /* Of the last request. */
    bool was_resent;  /* libcurl sent it again, after a connection ended with no answer */
    bool may_land;    /* it may have taken effect, or may yet */
    bool wants_login; /* a new token may help */
};

enum status etcd_open(const struct settings *settings, struct etcd **opened, struct error *err)
{
    struct etcd *etcd = calloc(1, sizeof *etcd);
    char url[URL_TEXT_SIZE];

    if (!etcd)
        return FAIL(err, STATUS_NO_MEMORY, "no memory for etcd's client; free some");
    if (http_open(settings, &etcd->http, err) != STATUS_OK) {
        free(etcd);
        return err->status;
    }
    etcd->settings = settings;
    snprintf(etcd->key, sizeof etcd->key, "/kvd/%s/map", settings->cluster_name);
    snprintf(etcd->map_name, sizeof etcd->map_name, "%s in etcd at %s", etcd->key,
             url_format(url, &settings->cluster_etcd.items[0]));
    *opened = etcd;
    return STATUS_OK;
}

void etcd_close(struct etcd *etcd)
{
    http_close(etcd->http);
    free(etcd->value);
    free(etcd);
}

const char *etcd_map_name(const struct etcd *etcd)
{
    return etcd->map_name;
}

/* NULL if there is no memory, which json_pack() then passes on. */
static json_t *base64_of(struct bytes bytes)
{
    size_t size = sodium_base64_encoded_len(bytes.size, BASE64);
    char *text = malloc(size);
    json_t *string =
        text ? json_string(sodium_bin2base64(text, size, bytes.data, bytes.size, BASE64)) : NULL;

    free(text);
    return string;
}

static json_t *key_of(const struct etcd *etcd)
{
    return base64_of(bytes_of(etcd->key, strlen(etcd->key)));
}

static json_t *read_request(const struct etcd *etcd)
{
    return json_pack("{s:o}", "key", key_of(etcd));
}

/* etcd ignores a field that it does not know, so a slip here would make the swap unconditional. */
static json_t *swap_request(const struct etcd *etcd, const struct etcd_call *call)
{
    json_t *condition = call->expected.size > 0
                            ? json_pack("{s:o,s:s,s:s,s:o}", "key", key_of(etcd), "result", "EQUAL",
                                        "target", "VALUE", "value", base64_of(call->expected))
                            : json_pack("{s:o,s:s,s:s,s:s}", "key", key_of(etcd), "result", "EQUAL",
                                        "target", "CREATE", "create_revision", "0");

    return json_pack("{s:[o],s:[{s:{s:o,s:o}}],s:[{s:o}]}", "compare", condition, "success",
                     "request_put", "key", key_of(etcd), "value", base64_of(call->wanted),
                     "failure", "request_range", read_request(etcd));
}

static enum status not_etcd(struct attempt *attempt, const char *what)
{
    return FAIL(attempt->why, STATUS_PROTOCOL,
                "it answers with %s; check that cluster.etcd names the client port of etcd 3.4 or "
                "later, with enable-grpc-gateway on",
                what);
}

/* Returns whether the server has certainly not applied the request. */
static bool explain_refusal(struct attempt *attempt, json_int_t code, const char *message)
{
    const struct settings *settings = attempt->etcd->settings;
    const char *said = ESCAPED(message);
    struct error *why = attempt->why;

    attempt->wants_login = code == CODE_BAD_TOKEN || strstr(message, "auth store is old") ||
                           strstr(message, "user name is empty");
    if (attempt->wants_login)
        error_set(why, settings->cluster_etcd_user[0] ? STATUS_UNAVAILABLE : STATUS_DENIED,
                  "it wants a login (%s); check cluster.etcd_user and cluster.etcd_password_file",
                  said);
    else if (strstr(message, "authentication failed"))
        error_set(why, STATUS_DENIED,
                  "it refuses the user \"%s\" (%s); correct cluster.etcd_user or "
                  "cluster.etcd_password_file",
                  ESCAPED(settings->cluster_etcd_user), said);
    else if (strstr(message, "authentication is not enabled"))
        error_set(why, STATUS_UNSUPPORTED, "it has no users");
    else if (code == CODE_DENIED)
        error_set(why, STATUS_DENIED,
                  "it denies access to %s (%s); give the user a role with readwrite on that key",
                  attempt->etcd->key, said);
    else if (code == CODE_FULL && strstr(message, "space"))
        error_set(why, STATUS_FULL,
                  "its quota is full (%s); run etcdctl compact, defrag and alarm disarm, and give "
                  "etcd --auto-compaction-retention=1h",
                  said);
    else if (strstr(message, "authentication handshake failed"))
        error_set(why, STATUS_UNAVAILABLE,
                  "its gateway cannot reach it (%s); etcd's own certificate needs the usage "
                  "clientAuth too",
                  said);
    else
        error_set(why, STATUS_UNAVAILABLE,
                  "it failed the call (%s); check that most of etcd's members run, and their logs",
                  said);
    return attempt->wants_login || code == CODE_INVALID || code == CODE_DENIED ||
           code == CODE_FULL || code == CODE_NOT_NOW ||
           strcmp(message, "etcdserver: no leader") == 0;
}

static enum status explain_failure(struct attempt *attempt, const struct http_reply *reply,
                                   json_t *answer)
{
    static const char common_name[] = "CommonName";
    json_int_t code;
    const char *message;
    char what[64];
    bool refused = reply->status >= 400 && reply->status < 408;

    if (json_unpack(answer, "{s:I,s:s}", "code", &code, "message", &message) == 0) {
        refused = explain_refusal(attempt, code, message);
    } else if (refused && reply->body.size > 0 &&
               memmem(reply->body.data, reply->body.size, common_name, sizeof common_name - 1)) {
        error_set(attempt->why, STATUS_DENIED,
                  "with users, its gateway takes no certificate that has a Common Name; give "
                  "cluster.etcd_cert one without, and set cluster.etcd_user");
    } else {
        snprintf(what, sizeof what, "HTTP status %ld and no reply of etcd's", reply->status);
        not_etcd(attempt, what);
    }
    attempt->may_land = !refused || attempt->was_resent;
    return attempt->why->status;
}

/* Takes over `request`. The caller frees *answer. */
static enum status post(struct attempt *attempt, const char *path, json_t *request, json_t **answer)
{
    char *body = request ? json_dumps(request, JSON_COMPACT) : NULL;
    char url[URL_TEXT_SIZE + 32];
    struct http_reply reply;

    json_decref(request);
    *answer = NULL;
    attempt->may_land = attempt->wants_login = false;
    if (!body)
        return FAIL(attempt->why, STATUS_NO_MEMORY,
                    "cannot make the request; free some memory, and write etcd's user and password "
                    "in UTF-8");
    snprintf(url, sizeof url, "%s/v3/%s", attempt->url, path);

    enum status status = http_post(attempt->etcd->http, url, attempt->etcd->token, body,
                                   attempt->cancel, &reply, attempt->why);
    free(body);
    attempt->may_land = reply.sends > 0;
    attempt->was_resent = reply.sends > 1;
    if (status != STATUS_OK) {
        /*
         * A token names a place in etcd's log, and etcd holds a call until it has reached that
         * place. After a restore its log is shorter, so every call with this token would time out.
         */
        attempt->etcd->token[0] = '\0';
        return status;
    }

    /* etcd omits empty fields, so without this any server's "{}" would say that there is no map. */
    json_t *parsed = json_loadb((const char *)reply.body.data, reply.body.size, 0, NULL);
    if (reply.status == 200 && json_is_object(json_object_get(parsed, "header"))) {
        *answer = parsed;
        return STATUS_OK;
    }
    status = explain_failure(attempt, &reply, parsed);
    json_decref(parsed);
    return status;
}

static enum status log_in(struct attempt *attempt)
{
    struct etcd *etcd = attempt->etcd;
    json_t *answer;

    etcd->token[0] = '\0';

    enum status status = post(attempt, "auth/authenticate",
                              json_pack("{s:s,s:s}", "name", etcd->settings->cluster_etcd_user,
                                        "password", etcd->settings->etcd_password),
                              &answer);
    const char *token = json_string_value(json_object_get(answer, "token"));

    attempt->may_land = false;
    if (token && strlen(token) < sizeof etcd->token && !strpbrk(token, "\r\n"))
        snprintf(etcd->token, sizeof etcd->token, "%s", token);
    else if (status == STATUS_OK)
        status = not_etcd(attempt, "no usable token");
    json_decref(answer);
    /* An etcd whose users were switched off takes calls that have no token. */
    return status == STATUS_UNSUPPORTED ? STATUS_OK : status;
}

static enum status post_call(struct attempt *attempt, const struct etcd_call *call, json_t **answer)
{
    return call->wanted.size > 0
               ? post(attempt, "kv/txn", swap_request(attempt->etcd, call), answer)
               : post(attempt, "kv/range", read_request(attempt->etcd), answer);
}

static enum status take_value(struct attempt *attempt, const json_t *range, struct bytes *value)
{
    struct etcd *etcd = attempt->etcd;
    const json_t *found = json_object_get(range, "kvs");
    const json_t *text = json_object_get(json_array_get(found, 0), "value");
    size_t length = json_string_length(text);
    size_t size = 0;

    *value = bytes_of(NULL, 0);
    if (!json_is_object(range))
        return not_etcd(attempt, "no result of the read");
    if (!found || (json_is_array(found) && json_array_size(found) == 0))
        return STATUS_OK;
    free(etcd->value);
    etcd->value = calloc(1, length + 1);
    if (!etcd->value)
        return FAIL(attempt->why, STATUS_NO_MEMORY, "no memory for the map; free some");
    if (length > 0 && sodium_base642bin(etcd->value, length, json_string_value(text), length, NULL,
                                        &size, NULL, BASE64) != 0)
        return not_etcd(attempt, "a value that is not base64");
    /* A key with an empty value is a damaged map, and not a missing one. */
    *value = bytes_of(etcd->value, MAX(size, 1U));
    return STATUS_OK;
}

/*
 * For a swap that may have taken effect before etcd was found to hold `value`. It must not pass for
 * one whose condition failed, because the agent then stops obeying its proposal.
 */
static enum etcd_outcome settle_by_value(const struct etcd_call *call, struct bytes value)
{
    return bytes_equal(value, call->wanted) ? ETCD_SWAPPED : ETCD_UNKNOWN;
}

static enum etcd_outcome ask(struct attempt *attempt, const struct etcd_call *call,
                             struct bytes *value)
{
    const struct etcd *etcd = attempt->etcd;
    bool swaps = call->wanted.size > 0;
    json_t *answer;
    enum status status = post_call(attempt, call, &answer);

    /* Tokens lapse, and etcd may have got its users only since the last call. */
    if (attempt->wants_login && etcd->settings->cluster_etcd_user[0] &&
        !(swaps && attempt->may_land) && (status = log_in(attempt)) == STATUS_OK)
        status = post_call(attempt, call, &answer);

    bool swapped = swaps && json_is_true(json_object_get(answer, "succeeded"));
    const json_t *results = json_array_get(json_object_get(answer, "responses"), 0);
    if (status == STATUS_OK && !swapped)
        status =
            take_value(attempt, swaps ? json_object_get(results, "response_range") : answer, value);
    json_decref(answer);
    if (status == STATUS_OK && swaps && !swapped && attempt->was_resent) {
        error_set(attempt->why, STATUS_UNAVAILABLE,
                  "its connection ended during a change; check that etcd keeps running");
        return settle_by_value(call, *value);
    }
    if (status == STATUS_OK)
        return swapped ? ETCD_SWAPPED : ETCD_READ;
    return swaps && attempt->may_land ? ETCD_UNKNOWN : ETCD_NOT_DONE;
}

/* etcd applies the write that fills its quota, but answers it as it does those that it refuses. */
static enum etcd_outcome settle_when_full(const struct attempt *full, const struct etcd_call *call,
                                          struct bytes *value)
{
    struct attempt attempt = *full;
    struct error ignored;

    attempt.why = &ignored;
    if (ask(&attempt, &(struct etcd_call){0}, value) != ETCD_READ)
        return ETCD_UNKNOWN;
    return bytes_equal(*value, call->expected) ? ETCD_NOT_DONE : settle_by_value(call, *value);
}

enum etcd_outcome etcd_run(struct etcd *etcd, const struct etcd_call *call,
                           const struct cancel *cancel, struct bytes *value, struct error *why)
{
    const struct urls *urls = &etcd->settings->cluster_etcd;
    enum etcd_outcome outcome = ETCD_NOT_DONE;

    why->status = STATUS_UNAVAILABLE;
    for (uint32_t tried = 0; tried < urls->count && outcome == ETCD_NOT_DONE; tried++) {
        struct error failure = {0};
        struct attempt attempt = {.etcd = etcd, .cancel = cancel, .why = &failure};

        url_format(attempt.url, &urls->items[etcd->server]);
        outcome = ask(&attempt, call, value);
        if (outcome == ETCD_NOT_DONE && failure.status == STATUS_FULL)
            outcome = settle_when_full(&attempt, call, value);
        if (outcome == ETCD_SWAPPED || outcome == ETCD_READ)
            break;

        /* A server that says what is wrong helps more than one that is down. */
        if (why->status == STATUS_UNAVAILABLE)
            error_set(why, failure.status, "etcd at %s: %s", attempt.url, failure.text);
        etcd->server = (etcd->server + 1) % urls->count;
    }
    return outcome;
}
