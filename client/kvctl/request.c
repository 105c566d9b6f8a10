#include "client/kvctl/request.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

#include "client/kvctl/output.h"
#include "proto/base/text.h"
#include "proto/base/units.h"

bool request_parse_time(const char *what, const char *text, uint64_t *ms)
{
    struct error err;

    if (units_parse_time(text, ms, &err) == STATUS_OK)
        return true;
    report("%s: %s", what, err.text);
    return false;
}

static bool is_digits(const char *text)
{
    return text[0] != '\0' && text[strspn(text, "0123456789")] == '\0';
}

bool request_parse_signed(const char *what, const char *text, int64_t *number)
{
    errno = 0;
    *number = strtoll(text, NULL, 10);
    if (errno == 0 && is_digits(text + (text[0] == '-' || text[0] == '+')))
        return true;
    report("%s: \"%s\" is not a whole number from %" PRId64 " to %" PRId64, what, ESCAPED(text),
           INT64_MIN, INT64_MAX);
    return false;
}

static bool parse_version(const char *text, uint64_t *version)
{
    errno = 0;
    *version = strtoull(text, NULL, 10);
    if (errno == 0 && is_digits(text))
        return true;
    report("--if-version: \"%s\" is not a version; give the number that kvctl stat KEY shows",
           ESCAPED(text));
    return false;
}

/* Undoes text_escape(). Returns the length of the escape at `in`, or 0 if it is not one. */
static size_t unescape_one(const char *in, char *out)
{
    static const char letters[] = "\\nrt";
    static const char special[] = "\\\n\r\t";
    const char *named = in[1] ? strchr(letters, in[1]) : NULL;

    if (named) {
        *out = special[named - letters];
        return 2;
    }
    if (in[1] != 'x' || !isxdigit((unsigned char)in[2]) || !isxdigit((unsigned char)in[3]))
        return 0;
    *out = (char)strtoul((char[]){in[2], in[3], '\0'}, NULL, 16);
    return 4;
}

bool request_bytes(struct request *request, int operand, struct bytes *bytes)
{
    if (operand >= request->operand_count) {
        *bytes = bytes_of("", 0);
        return true;
    }
    char *text = request->operands[operand];
    size_t size = 0;
    for (const char *in = text; *in; size++) {
        if (*in != '\\' || !request->options[OPTION_ESCAPED]) {
            text[size] = *in++;
            continue;
        }
        size_t length = unescape_one(in, &text[size]);
        if (length == 0) {
            report(
                "--escaped: a backslash must start \\\\, \\n, \\r, \\t or \\x and two hex digits");
            return false;
        }
        in += length;
    }
    *bytes = bytes_of(text, size);
    return true;
}

bool request_key(struct request *request, int operand, struct bytes *key)
{
    if (!request_bytes(request, operand, key))
        return false;
    if (key->size > 0 && key->size <= KVD_MAX_KEY_SIZE)
        return true;
    report("a key has 1 to %d bytes, and this one has %zu", KVD_MAX_KEY_SIZE, key->size);
    return false;
}

bool request_prefix(struct request *request, struct bytes *prefix)
{
    if (!request_bytes(request, 0, prefix))
        return false;
    if (prefix->size <= KVD_MAX_KEY_SIZE)
        return true;
    report("a prefix has at most %d bytes, and this one has %zu", KVD_MAX_KEY_SIZE, prefix->size);
    return false;
}

bool request_op(struct request *request, int operand, kvd_op_type type, kvd_op *op)
{
    const char *ttl = request->options[OPTION_TTL];
    const char *version = request->options[OPTION_IF_VERSION];
    struct bytes key;

    if (version && request->options[OPTION_IF_ABSENT]) {
        report("--if-absent and --if-version exclude each other; give one");
        return false;
    }
    if (!request_key(request, operand, &key))
        return false;
    *op = (kvd_op){.type = (uint16_t)type, .key = key.data, .key_size = key.size};
    if (version)
        op->flags = KVD_IF_VERSION;
    if (request->options[OPTION_IF_ABSENT])
        op->flags = KVD_IF_ABSENT;
    return (!ttl || request_parse_time("--ttl", ttl, &op->ttl_ms)) &&
           (!version || parse_version(version, &op->if_version));
}

bool request_library_options(const struct request *request, kvd_options *options)
{
    const char *timeout = request->options[OPTION_TIMEOUT];
    const char *server = request->options[OPTION_SERVER];

    *options = (kvd_options){.size = sizeof *options,
                             .secret_file = request->options[OPTION_SECRET_FILE],
                             .user = request->options[OPTION_USER]};
    /* An unset shell variable must not send a command to the default server. */
    if (server && server[0] == '\0') {
        report("the address after -s is empty; give one, or leave -s out for the default");
        return false;
    }
    if (options->user && options->user[0] == '\0') {
        report("the name after --user is empty; give one, or leave --user out");
        return false;
    }
    if (timeout && !request_parse_time("--timeout", timeout, &options->timeout_ms))
        return false;
    if (timeout && options->timeout_ms == 0) {
        report("--timeout: give at least 1ms");
        return false;
    }
    return true;
}

int request_connect(struct request *request)
{
    kvd_options options;

    if (!request_library_options(request, &options))
        return EXIT_USAGE;
    kvd_status status = kvd_connect(request->options[OPTION_SERVER], &options, &request->client);
    if (status == KVD_OK)
        return EXIT_OK;
    report("%s", kvd_last_error());
    return status == KVD_INVALID ? EXIT_USAGE : EXIT_FAILED;
}

int request_outcome(const struct request *request, const kvd_op *op)
{
    kvd_status status = (kvd_status)op->status;
    struct bytes key = bytes_of(op->key, op->key_size);

    if (status == KVD_OK)
        return EXIT_OK;
    if (status != KVD_NOT_FOUND && status != KVD_EXISTS && status != KVD_VERSION_MISMATCH) {
        report("\"%s\": %s", KEY_TEXT(key), kvd_op_error(request->client, op));
        return EXIT_FAILED;
    }
    if (!request->options[OPTION_QUIET])
        report("\"%s\": %s", KEY_TEXT(key), kvd_strerror(status));
    return EXIT_MISS;
}

int request_failed(const char *doing)
{
    report("%s: %s", doing, kvd_last_error());
    return EXIT_FAILED;
}
