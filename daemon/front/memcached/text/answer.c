#include "daemon/front/memcached/text/answer.h"

#include "daemon/front/memcached/commands/words.h"

static inline uint8_t *put_bytes(uint8_t *out, struct bytes bytes)
{
    copy_small(out, bytes.data, bytes.size);
    return out + bytes.size;
}

static inline uint8_t *put_text(uint8_t *out, const char *text)
{
    return mempcpy(out, text, strlen(text));
}

static inline uint8_t *put_line(uint8_t *out, const char *text)
{
    return put_text(put_text(out, text), "\r\n");
}

static inline uint8_t *put_number(uint8_t *out, const char *before, uint64_t number)
{
    return mc_write_number(put_text(out, before), number);
}

static uint8_t *put_ttl(uint8_t *out, const char *before, uint64_t expires_at_ms, uint64_t now_ms)
{
    if (expires_at_ms == 0)
        return put_text(put_text(out, before), "-1");
    return put_number(out, before, mc_seconds_left(expires_at_ms, now_ms));
}

/* Ends a line, and adds the value that it announced. */
static inline struct front_answer put_value(uint8_t *out, size_t size, struct bytes value)
{
    out = put_text(out, "\r\n");
    if (value.data)
        copy_small(out, value.data, size);
    return (struct front_answer){put_text(out + size, "\r\n"), out};
}

static uint8_t *put_failure(uint8_t *out, const struct mc_request *request,
                            const struct front_outcome *outcome)
{
    enum status status = outcome->status;

    /* libmemcached aborts its program if a listing ends with SERVER_ERROR. */
    if (request->verb == MC_LIST)
        return put_line(put_text(out, "ERROR the listing is incomplete: "),
                        mc_failure_text(outcome));
    if (status == STATUS_NOT_A_NUMBER)
        return put_line(out, "CLIENT_ERROR cannot increment or decrement non-numeric value");
    if (status == STATUS_TOO_LARGE)
        return put_line(out, "SERVER_ERROR object too large for cache");
    if (status == STATUS_NO_MEMORY && request->verb == MC_GET)
        return put_line(out, "SERVER_ERROR out of memory writing get response");
    if (status == STATUS_NO_MEMORY && request->verb == MC_STATS)
        return put_line(out, "SERVER_ERROR out of memory writing stats");
    if (status == STATUS_FULL || status == STATUS_NO_MEMORY)
        return put_line(out, "SERVER_ERROR out of memory storing object");
    return put_line(put_text(out, "SERVER_ERROR "), mc_failure_text(outcome));
}

static struct front_answer put_get(uint8_t *out, const struct mc_request *request,
                                   const struct front_outcome *outcome, struct bytes value)
{
    struct front_answer answer = {out, NULL};

    if (outcome->status == STATUS_OK) {
        out = put_bytes(put_text(out, "VALUE "), request->head.key);
        out = put_number(put_number(out, " ", outcome->flags), " ", outcome->size);
        if (mc_has(request, MC_WITH_CAS))
            out = put_number(out, " ", outcome->version);
        answer = put_value(out, outcome->size, value);
    }
    if (!mc_has(request, MC_MORE_KEYS))
        answer.end = put_line(answer.end, "END");
    return answer;
}

/* A missing key fails a store's condition, unless that condition was its version. */
static bool is_not_stored(const struct mc_request *request, enum status status)
{
    return status == STATUS_EXISTS || (status == STATUS_NOT_FOUND && request->verb == MC_STORE &&
                                       (mc_extends(request) || !mc_has(request, MC_IF_CAS)));
}

static uint8_t *put_classic(uint8_t *out, const struct mc_request *request, enum status status,
                            struct bytes value)
{
    if (status == STATUS_OK) {
        switch (request->verb) {
        case MC_STORE:
            return put_line(out, "STORED");
        case MC_DELETE:
            return put_line(out, "DELETED");
        case MC_TOUCH:
            return put_line(out, "TOUCHED");
        case MC_STATS:
        case MC_LIST:
            return put_line(out, request->mode == MC_STATS_RESET ? "RESET" : "END");
        case MC_ARITHMETIC:
            return put_line(put_bytes(out, value), "");
        default:
            return put_line(out, "OK");
        }
    }
    if (is_not_stored(request, status))
        return put_line(out, "NOT_STORED");
    return put_line(out, status == STATUS_NOT_FOUND ? "NOT_FOUND" : "EXISTS");
}

/* What a flag returns about a value that was found. */
static uint8_t *put_value_flag(uint8_t *out, char letter, const struct mc_request *request,
                               const struct front_outcome *outcome, uint64_t now_ms)
{
    if (letter == 'c')
        return put_number(out, " c", outcome->version);
    if (letter == 't')
        return put_ttl(out, " t", mc_expiry_at(request, outcome, 't', now_ms), now_ms);
    if (request->verb != MC_GET)
        return out;
    switch (letter) {
    case 'f':
        return put_number(out, " f", outcome->flags);
    case 'h':
        return put_text(out, outcome->marks & MC_MARK_HIT ? " h1" : " h0");
    case 'l':
        return put_text(out, " l0"); /* the store keeps no time of last access */
    case 's':
        return put_number(out, " s", outcome->size);
    default:
        return out;
    }
}

static uint8_t *put_flags(uint8_t *out, const struct mc_request *request,
                          const struct front_outcome *outcome, uint64_t now_ms)
{
    bool ok = outcome->status == STATUS_OK;

    for (const char *letter = request->letters; *letter; letter++) {
        if (*letter == 'O') {
            out = put_bytes(put_text(out, " O"), request->opaque);
        } else if (*letter == 'k') {
            out = put_bytes(put_text(out, " k"), request->head.key);
            out = put_text(out, mc_has(request, MC_BASE64) ? " b" : "");
        } else if (request->verb == MC_STORE && *letter == 'c') {
            out = put_number(out, " c", ok ? outcome->version : 0);
        } else if (ok && (request->verb == MC_GET || request->verb == MC_ARITHMETIC)) {
            out = put_value_flag(out, *letter, request, outcome, now_ms);
        }
    }
    if (ok && request->verb == MC_GET) {
        if (outcome->marks & MC_MARK_WON)
            out = put_text(out, " Z");
        if (outcome->marks & MC_MARK_STALE)
            out = put_text(out, " X");
        if (outcome->notes & MC_NOTE_WON)
            out = put_text(out, " W");
    }
    return out;
}

static bool is_kept_quiet(const struct mc_request *request, const struct front_outcome *outcome)
{
    if (!mc_has(request, MC_QUIET))
        return false;
    if (request->verb == MC_GET)
        return outcome->status == STATUS_NOT_FOUND;
    return outcome->status == STATUS_OK && !outcome->created;
}

static const char *meta_code(const struct mc_request *request, enum status status)
{
    if (status == STATUS_OK)
        return "HD";
    if (mc_reads(request))
        return "EN";
    if (is_not_stored(request, status))
        return "NS";
    return status == STATUS_NOT_FOUND ? "NF" : "EX";
}

static struct front_answer put_meta(uint8_t *out, const struct mc_request *request,
                                    const struct front_outcome *outcome, struct bytes value,
                                    uint64_t now_ms)
{
    bool ok = outcome->status == STATUS_OK;

    if (is_kept_quiet(request, outcome))
        return (struct front_answer){out, NULL};
    if (ok && mc_has(request, MC_WITH_VALUE)) {
        out = put_flags(put_number(out, "VA ", outcome->size), request, outcome, now_ms);
        return put_value(out, outcome->size, value);
    }
    if (ok && request->verb == MC_DEBUG) {
        out = put_bytes(put_text(out, "ME "), request->head.key);
        out = put_ttl(out, " exp=", outcome->expires_at_ms, now_ms);
        out = put_number(put_number(out, " cas=", outcome->version), " size=", outcome->size);
    } else {
        out = put_text(out, meta_code(request, outcome->status));
        out = put_flags(out, request, outcome, now_ms);
    }
    return (struct front_answer){put_line(out, ""), NULL};
}

struct front_answer mc_write_answer(uint8_t *out, const struct front_request *head,
                                    const struct front_outcome *outcome, struct bytes value,
                                    uint64_t now_ms)
{
    const struct mc_request *request = mc_request_of(head);

    if (mc_has(request, MC_NOREPLY))
        return (struct front_answer){out, NULL};
    if (request->line)
        out = put_line(out, request->line);
    else if (front_is_failure(outcome->status))
        out = put_failure(out, request, outcome);
    else if (mc_has(request, MC_META))
        return put_meta(out, request, outcome, value, now_ms);
    else if (request->verb == MC_GET)
        return put_get(out, request, outcome, value);
    else
        out = put_classic(out, request, outcome->status, value);
    return (struct front_answer){out, NULL};
}
