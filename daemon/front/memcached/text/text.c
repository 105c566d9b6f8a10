/* Joins the parser and the answers to the engine. A get becomes one request for each key. */
#include "daemon/front/memcached/text/text.h"

#include "daemon/front/memcached/commands/flush.h"
#include "daemon/front/memcached/commands/state.h"
#include "daemon/front/memcached/commands/stats.h"
#include "daemon/front/memcached/commands/words.h"
#include "daemon/front/memcached/text/answer.h"
#include "daemon/front/memcached/text/listing.h"
#include "daemon/front/memcached/text/parse.h"

struct text_parser {
    size_t searched;       /* input that is known to hold no line end */
    struct mc_request get; /* a get that has keys left over, if its key is not empty */
};

_Static_assert(sizeof(struct text_parser) <= FRONT_PARSER_SIZE, "the engine has room for it");

static inline void take_next_key(struct mc_request *get, struct mc_request *request)
{
    memcpy(request, get, offsetof(struct mc_request, vivify));
    request->head.key = mc_next_word(&get->head.key);
    if (get->head.key.size == 0) {
        request->options &= (uint16_t)~MC_MORE_KEYS;
        request->head.traits &= (uint8_t)~FRONT_PARTIAL;
    }
}

static struct front_parsed end_connection(struct front_parser *parser, const char *fault)
{
    parser->fault = fault;
    return (struct front_parsed){FRONT_ENDS, 0};
}

static struct front_parsed parse(struct front_parser *parser, struct bytes input,
                                 struct front_request *head)
{
    struct text_parser *text = (void *)parser->state;
    struct mc_request *request = (struct mc_request *)head;

    if (text->get.head.key.size > 0) {
        take_next_key(&text->get, request);
        return (struct front_parsed){FRONT_PARSED, 0};
    }
    if (input.size == 0)
        return (struct front_parsed){FRONT_NEEDS_MORE, 0};

    struct mc_worker *worker = mc_worker_of(parser->context);
    struct mc_parsed parsed = mc_parse(input, text->searched, worker->max_value, request);

    text->searched = 0;
    switch (parsed.verdict) {
    case MC_SHORT_LINE:
        text->searched = input.size;
        return (struct front_parsed){FRONT_NEEDS_MORE, 0};
    case MC_SHORT_VALUE:
        return (struct front_parsed){FRONT_NEEDS_VALUE, parsed.size};
    case MC_LONG_LINE:
        return end_connection(parser, "its command line is too long");
    case MC_HTTP:
        return end_connection(parser, "it speaks HTTP");
    case MC_OVERSIZE:
        worker->counts.store_too_large++;
        break;
    default:
        break;
    }
    if (request->verb == MC_QUIT)
        return end_connection(parser, NULL);

    mc_classify(request);
    if (front_has(head, FRONT_PARTIAL)) {
        text->get = *request;
        take_next_key(&text->get, request);
    } else if (request->verb == MC_LIST) {
        head->traits |= FRONT_PARTIAL; /* tools read on until END, whatever else comes */
    }
    return (struct front_parsed){FRONT_PARSED, parsed.size};
}

static void refuse_value(struct front_context *context, struct front_request *head)
{
    struct mc_request *request = (struct mc_request *)head;

    mc_worker_of(context)->counts.store_no_memory++;
    mc_refuse_value(request, "SERVER_ERROR out of memory storing object");
    mc_classify(request);
}

static uint8_t *write_stat(uint8_t *out, const struct mc_request *request, const char *name,
                           const char *value)
{
    char *end = stpcpy(stpcpy(stpcpy(stpcpy((char *)out, "STAT "), name), " "), value);

    (void)request;
    return mempcpy(end, "\r\n", 2);
}

static void start_custom(struct front_slow *slow)
{
    enum mc_verb verb = mc_request_of(slow->request)->verb;

    if (verb == MC_FLUSH)
        mc_flush_start(slow);
    else if (verb == MC_LIST)
        mc_listing_start(slow);
    else
        mc_stats_start(slow, write_stat);
}

const struct front_protocol mc_text_protocol = {.parse = parse,
                                                .refuse_value = refuse_value,
                                                .decode_key = mc_decode_key,
                                                .plan_first = mc_plan_first,
                                                .plan_rest = mc_plan_rest,
                                                .answer = mc_write_answer,
                                                .count = mc_count,
                                                .start_custom = start_custom};
